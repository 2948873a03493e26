/** Rounds a request's size up to a class, which hides it among its neighbours. */

import { TooLarge } from "../errors.ts";
import { SIZE_CLASSES } from "../generated/cover.ts";
import { join } from "../ohttp/buffers.ts";

export function sizeClass(size: number): number {
  const found = SIZE_CLASSES.find((each) => each >= size);
  if (found === undefined) throw new TooLarge("the request is too large to be sealed");
  return found;
}

/** Joins a complete Binary HTTP message, and fills it with zeros up to its class. */
export function pad(parts: readonly Uint8Array[]): Uint8Array {
  const size = parts.reduce((sum, part) => sum + part.length, 0);
  return join([...parts, new Uint8Array(sizeClass(size) - size)]);
}
