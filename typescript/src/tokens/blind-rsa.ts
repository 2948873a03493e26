/**
 * The client's steps of RSABSSA-SHA384-PSS-Deterministic (RFC 9474), for tokens of type 2
 * (RFC 9578). Cloudflare's library needs WebCrypto, and blocks for seconds on one batch.
 */

import { invert, pow } from "@noble/curves/abstract/modular.js";
import { bitLen, bytesToNumberBE, numberToBytesBE } from "@noble/curves/utils.js";
import { sha256, sha384 } from "@noble/hashes/sha2.js";

import { FormatError } from "../errors.ts";
import { concat, fromHex, toHex } from "../formats/bytes.ts";
import type { Pending, TokenKey } from "../generated/records.ts";
import {
  AFTER_N,
  BEFORE_N,
  EXPONENT,
  KEY_BITS,
  SALT_SIZE,
  SIGNATURE_SIZE,
  TOKEN_TYPE,
} from "../generated/tokens.ts";
import { randomBytes } from "../io/random.ts";
import { join } from "../ohttp/buffers.ts";

const HASH_SIZE = 48;
const E = BigInt(EXPONENT);
const toBytes = (number: bigint) => numberToBytesBE(number, SIGNATURE_SIZE);

/** Returns the modulus of a key, which has only one spelling. */
export function modulusOf({ spki }: TokenKey): bigint {
  const hex = toHex(spki);
  const digits = hex.slice(BEFORE_N.length, -AFTER_N.length);
  const n = BigInt(`0x0${digits}`);
  const whole = digits.length === 2 * SIGNATURE_SIZE && hex === BEFORE_N + digits + AFTER_N;
  if (!whole || bitLen(n) !== KEY_BITS || !(n & 1n)) {
    throw new FormatError("the token key is not a 2048-bit RSASSA-PSS key for SHA-384");
  }
  return n;
}

/** Begins a token. Whoever sees the result can link the token to its request. */
export function blindToken(key: TokenKey, challenge: Uint8Array): Pending {
  const n = modulusOf(key);
  let r;
  do r = bytesToNumberBE(randomBytes(SIGNATURE_SIZE));
  while (!r || r >= n);
  return blindTokenWith(key, challenge, randomBytes(32), randomBytes(SALT_SIZE), r);
}

/** Does the same with the given randomness, as test vectors need. */
export function blindTokenWith(
  key: TokenKey,
  challenge: Uint8Array,
  nonce: Uint8Array,
  salt: Uint8Array,
  r: bigint,
): Pending {
  const [n, type, id] = [modulusOf(key), fromHex(TOKEN_TYPE), sha256(key.spki)];
  const input = concat(type, nonce, sha256(challenge), id);
  const m = encodePss(input, salt);
  try {
    invert((m * r) % n, n);
  } catch {
    throw new FormatError("the token key's modulus has a small factor");
  }
  const request = concat(type, id.subarray(-1), toBytes((m * pow(r, E, n)) % n));
  return { input, blind: toBytes(r), request };
}

/** Returns the token. Its signature verifies exactly if the blind one fits the blinded message. */
export function finalizeToken(key: TokenKey, pending: Pending, signature: Uint8Array): Uint8Array {
  const [n, z] = [modulusOf(key), bytesToNumberBE(signature)];
  if (pow(z, E, n) !== bytesToNumberBE(pending.request.subarray(-SIGNATURE_SIZE))) {
    throw new FormatError("the token's signature is wrong");
  }
  return concat(pending.input, toBytes((z * invert(bytesToNumberBE(pending.blind), n)) % n));
}

/** Encodes a message by EMSA-PSS with MGF1 (RFC 8017, section 9.1.1), into 2,047 bits. */
function encodePss(message: Uint8Array, salt: Uint8Array): bigint {
  const hash = sha384(concat(new Uint8Array(8), sha384(message), salt));
  const size = SIGNATURE_SIZE - HASH_SIZE - 1;
  const blocks = Array.from({ length: Math.ceil(size / HASH_SIZE) }, (_, counter) =>
    sha384(concat(hash, numberToBytesBE(counter, 4))),
  );
  // DB is zeros, 0x01 and the salt; as an integer it needs no leading zeros.
  const mask = bytesToNumberBE(join(blocks).subarray(0, size));
  const masked = numberToBytesBE(mask ^ bytesToNumberBE(Uint8Array.of(1, ...salt)), size);
  return BigInt.asUintN(KEY_BITS - 1, bytesToNumberBE(concat(masked, hash, Uint8Array.of(0xbc))));
}
