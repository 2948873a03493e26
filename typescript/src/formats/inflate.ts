/** zlib (RFC 1950) for what is public: evidence and rosters. Never for a prompt. */

import { inflateSync, Unzlib } from "fflate";

import { FormatError, TooLarge } from "../errors.ts";
import { grouped, parsing, view } from "./bytes.ts";

const STEP = 2048; // Inflates to about 2 MB at most, so a bomb is stopped soon after the limit.

/** Opens one whole stream, and stops as soon as it passes `limit` bytes. */
export function inflate(data: Uint8Array, limit: number, what: string): Uint8Array {
  const pieces: Uint8Array[] = [];
  let [size, whole] = [0, false];
  const stream = new Unzlib((piece, final) => {
    size += piece.length;
    if (size > limit) throw new TooLarge(`${what} inflates to over ${grouped(limit)} bytes`);
    pieces.push(piece);
    whole = final;
  });
  return parsing(what, () => {
    for (let at = 0; at < data.length; at += STEP) {
      stream.push(data.subarray(at, at + STEP), at + STEP >= data.length);
    }
    const plain = new Uint8Array(size);
    pieces.reduce((at, piece) => (plain.set(piece, at), at + piece.length), 0);
    // fflate leaves the checksum unread.
    if (!whole || adler32(plain) !== view(data).getUint32(data.length - 4) || endsEarly(data)) {
      throw new FormatError(`${what} is cut short, or goes on after its end`);
    }
    return plain;
  });
}

/** fflate also ignores what follows the last block. A stream that fills `data` needs its last byte. */
function endsEarly(data: Uint8Array): boolean {
  try {
    inflateSync(data.subarray(2, -5));
    return true;
  } catch {
    return false;
  }
}

function adler32(data: Uint8Array): number {
  let [low, high] = [1, 0];
  for (const byte of data) {
    low = (low + byte) % 65521;
    high = (high + low) % 65521;
  }
  return high * 65536 + low;
}
