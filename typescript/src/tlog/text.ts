/** The fields of C2SP's text formats. Each value has one spelling, and all others are refused. */

import { base64 as codec } from "@scure/base";

import { FormatError } from "../errors.ts";
import { parsing } from "../formats/bytes.ts";
import { sized } from "./merkle.ts";

export function decimal(field: string, what: string): number {
  if (!/^(0|[1-9]\d*)$/.test(field) || !Number.isSafeInteger(Number(field))) {
    throw new FormatError(`${what} is not a plain decimal number below 2^53`);
  }
  return Number(field);
}

export function base64(field: string, what: string): Uint8Array {
  return parsing(what, () => codec.decode(field));
}

export function hash(field: string, what: string): Uint8Array {
  return sized(base64(field, what));
}
