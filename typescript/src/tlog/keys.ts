/** The keys of logs and witnesses: C2SP signed-note and tlog-cosignature. */

import { ed25519 } from "@noble/curves/ed25519.js";
import { bytesToNumberBE, numberToBytesBE } from "@noble/curves/utils.js";
import { ml_dsa44 } from "@noble/post-quantum/ml-dsa.js";

import { FormatError } from "../errors.ts";
import { concat, digest, parsing, toHex, utf8 } from "../formats/bytes.ts";
import { KEY_ID_SIZE, KeyType, PUBLIC_SIZE } from "../generated/tlog.ts";
import { keyName, type Note, parseCheckpoint } from "./note.ts";
import { base64 } from "./text.ts";

const TIME_SIZE = 8;

export interface Verifier {
  readonly vkey: string;
  readonly name: string;
  readonly line: string; // NAME+ID, which finds its signature in a note.
  readonly kind: number;
  readonly public: Uint8Array;
}

export function parseKey(vkey: string, role: "log" | "witness"): Verifier {
  const [name = "", id, ...rest] = vkey.split("+"); // Base64 holds plus signs too.
  const typed = base64(rest.join("+"), "the key");
  const kind = typed[0] ?? 0;
  if (typed.length - 1 !== (PUBLIC_SIZE as Record<number, number>)[kind]) {
    throw new FormatError("a key has the form NAME+ID+BASE64, and is Ed25519 or ML-DSA-44");
  }
  if (id !== digest(concat(utf8(`${keyName(name)}\n`), typed)).slice(0, 2 * KEY_ID_SIZE)) {
    throw new FormatError("the key's id does not match its name and bytes");
  }
  if (kind === (role === "log" ? KeyType.ED25519_COSIGNATURE : KeyType.ED25519)) {
    throw new FormatError(`this key is not of a type that a ${role} has`);
  }
  return { vkey, name, line: `${name}+${id}`, kind, public: typed.subarray(1) };
}

/** The same for one key under any name. */
export function identity(key: Verifier): string {
  return `${key.kind} ${toHex(key.public)}`;
}

/** Verifies a key's signature and returns its time, which is 0 if it states none. */
export function verifyNote(key: Verifier, note: Note): number {
  const value = note.signatures.get(key.line);
  if (!value) throw new FormatError(`the checkpoint has no signature by ${key.name}`);
  const stamp = value.subarray(0, key.kind === KeyType.ED25519 ? 0 : TIME_SIZE);
  const [signature, time] = [value.subarray(stamp.length), bytesToNumberBE(stamp)];
  const valid = parsing(`the signature by ${key.name}`, () => {
    if (key.kind === KeyType.MLDSA44_COSIGNATURE) {
      return ml_dsa44.verify(signature, subtreeMessage(key, note, stamp), key.public);
    }
    const prefix = stamp.length ? `cosignature/v1\ntime ${time}\n` : "";
    return ed25519.verify(signature, utf8(prefix + note.text), key.public, { zip215: false });
  });
  if (!valid || time >> 63n) throw new FormatError(`the signature by ${key.name} is not valid`);
  return Number(time);
}

function subtreeMessage(key: Verifier, note: Note, stamp: Uint8Array): Uint8Array {
  const { origin, size, root } = parseCheckpoint(note);
  const counted = (name: string) => concat(numberToBytesBE(utf8(name).length, 1), utf8(name));
  const range = numberToBytesBE(size, 16); // It starts at leaf 0.
  return concat(utf8("subtree/v1\n\0"), counted(key.name), stamp, counted(origin), range, root);
}
