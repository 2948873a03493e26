/** C2SP signed-note, tlog-checkpoint and tlog-proof. keys.ts checks the signatures. */

import { FormatError } from "../errors.ts";
import { limit, text, toHex, utf8 } from "../formats/bytes.ts";
import {
  KEY_ID_SIZE,
  MAX_PATH,
  MAX_SIGNATURES,
  MAX_SIZE,
  PROOF_HEADER,
} from "../generated/tlog.ts";
import { base64, decimal, hash } from "./text.ts";

export interface Note {
  readonly whole: string;
  readonly text: string; // With its final newline.
  readonly signatures: ReadonlyMap<string, Uint8Array>; // By NAME+ID.
}

export interface Checkpoint {
  readonly origin: string;
  readonly size: number;
  readonly root: Uint8Array;
}

export function parseNote(whole: string): Note {
  limit(utf8(whole), MAX_SIZE, "a signed note");
  // eslint-disable-next-line no-control-regex
  if (/[\x00-\x09\x0b-\x1f]/.test(whole)) {
    throw new FormatError("a signed note holds a control character");
  }
  const end = whole.lastIndexOf("\n\n") + 1;
  const lines = whole.slice(end + 1).split("\n");
  if (lines.pop() || lines.length > MAX_SIGNATURES) {
    throw new FormatError(`a signed note must end with up to ${MAX_SIGNATURES} signature lines`);
  }
  const signatures = new Map(lines.map(signature));
  if (signatures.size < lines.length)
    throw new FormatError("a signed note has two lines by one key");
  return { whole, text: whole.slice(0, end), signatures };
}

function signature(line: string): [string, Uint8Array] {
  const [, name = "", encoded = ""] = /^— ([^ ]*) (.*)$/.exec(line) ?? [];
  const value = base64(encoded, "a signature");
  if (value.length <= KEY_ID_SIZE) throw new FormatError("a signature line is malformed");
  const id = toHex(value.subarray(0, KEY_ID_SIZE));
  return [`${keyName(name)}+${id}`, value.subarray(KEY_ID_SIZE)];
}

export function keyName(name: string): string {
  if (!/^[^\s\x85+]+$/.test(name)) {
    throw new FormatError("a key's name must not be empty or hold a space or a plus sign");
  }
  return name;
}

/** Reads the checkpoint in a note, and checks no signature. Extension lines are ignored. */
export function parseCheckpoint(note: Note): Checkpoint {
  const lines = note.text.split("\n").slice(0, -1);
  if (lines.includes("")) throw new FormatError("a checkpoint has an empty line");
  const [origin = "", size = "", root = ""] = lines;
  return {
    origin,
    size: decimal(size, "the checkpoint's size"),
    root: hash(root, "the checkpoint's root"),
  };
}

// Nothing authenticates the extra line, so it is dropped.
const PROOF = new RegExp(`^(?:extra (.*)\n)?index (.*)\n((?:.+\n){0,${MAX_PATH}})\n`);

export function parseProof(data: Uint8Array): { index: number; path: Uint8Array[]; note: Note } {
  const whole = text(data, "the proof");
  const body = whole.slice(PROOF_HEADER.length);
  const match = PROOF.exec(body);
  if (!whole.startsWith(PROOF_HEADER) || !match) {
    throw new FormatError("the proof is not a tlog-proof of version 1");
  }
  const [head, extra = "", index = "", hashes = ""] = match;
  base64(extra, "the proof's extra line");
  const lines = hashes.split("\n").slice(0, -1);
  return {
    index: decimal(index, "the proof's index"),
    path: lines.map((line) => hash(line, "a proof's hash")),
    note: parseNote(body.slice(head.length)),
  };
}
