/** Bytes, and text that a peer may have chosen. */

import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex } from "@noble/hashes/utils.js";

import { FormatError, TooLarge, UndersealError } from "../errors.ts";

export {
  bytesToHex as toHex,
  concatBytes as concat,
  hexToBytes as fromHex,
  utf8ToBytes as utf8,
} from "@noble/hashes/utils.js";

/** Decodes UTF-8 strictly, and keeps a byte order mark: signed bytes are never normalised. */
export function text(data: Uint8Array, what: string): string {
  return parsing(what, () =>
    new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(data),
  );
}

/** Compares public values. Its time depends on them. */
export function equal(one: Uint8Array, other: Uint8Array): boolean {
  return one.length === other.length && one.every((byte, at) => byte === other[at]);
}

/** SHA-256, in hex. */
export function digest(data: Uint8Array): string {
  return bytesToHex(sha256(data));
}

export function view(data: Uint8Array): DataView {
  return new DataView(data.buffer, data.byteOffset, data.length);
}

/** Writes a count with commas, whatever the locale. */
export function grouped(count: number): string {
  return String(count).replace(/\B(?=(\d{3})+$)/g, ",");
}

/** Shortens text that a peer may have chosen to one line of printable ASCII. */
export function excerpt(said: string): string {
  const line = said.slice(0, 400).trim().replace(/\s+/g, " ");
  return line.replace(/[^ -~]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

export function limit(data: { length: number }, most: number, what: string): void {
  if (data.length > most) throw new TooLarge(`${what} is larger than ${grouped(most)} bytes`);
}

/** Turns whatever a library throws on bad input into a `FormatError`. */
export function parsing<T>(what: string, parse: () => T): T {
  try {
    return parse();
  } catch (error) {
    if (error instanceof UndersealError) throw error;
    throw new FormatError(`${what} is malformed: '${reason(error)}'`);
  }
}

export function reason(error: unknown): string {
  return excerpt(error instanceof Error ? error.message : String(error));
}
