/**
 * Reads the part of MessagePack that a parcel uses. The usual libraries allocate an array at its
 * claimed length, so a few nested ones from a relay would take gigabytes.
 */

import { FormatError } from "../errors.ts";
import { text } from "./bytes.ts";

const MAX_DEPTH = 16;
const MAX_VALUES = 1 << 16; // An empty map is one byte here, but 200 in memory.

export function decodeMsgpack(data: Uint8Array): unknown {
  let [at, values] = [0, 0];
  const malformed = () => new FormatError("the evidence is not in a known format");

  function take(size: number): Uint8Array {
    if (size > data.length - at) throw malformed();
    return data.subarray(at, (at += size));
  }

  const uint = (size: number) => take(size).reduce((sum, byte) => sum * 256 + byte, 0);
  const string = (size: number) => text(take(size), "the evidence");

  function list(count: number, depth: number): unknown[] {
    const items = [];
    while (items.length < count) items.push(next(depth + 1));
    return items;
  }

  function map(count: number, depth: number): object {
    const result = Object.create(null) as Record<string, unknown>;
    for (let left = count; left > 0; left--) {
      const key = next(depth + 1);
      if (typeof key !== "string") throw malformed();
      result[key] = next(depth + 1);
    }
    return result;
  }

  function next(depth: number): unknown {
    if (depth > MAX_DEPTH || ++values > MAX_VALUES) throw malformed();
    const type = uint(1);
    if (type < 0x80) return type;
    if (type < 0x90) return map(type - 0x80, depth);
    if (type < 0xa0) return list(type - 0x90, depth);
    if (type < 0xc0) return string(type - 0xa0);
    if (type === 0xc0) return null;
    if (type >= 0xc4 && type <= 0xc6) return take(uint(1 << (type - 0xc4))).slice();
    if (type >= 0xcc && type <= 0xcf) return uint(1 << (type - 0xcc));
    if (type >= 0xd9 && type <= 0xdb) return string(uint(1 << (type - 0xd9)));
    if (type === 0xdc || type === 0xdd) return list(uint(2 << (type - 0xdc)), depth);
    if (type === 0xde || type === 0xdf) return map(uint(2 << (type - 0xde)), depth);
    throw malformed();
  }

  const value = next(0);
  if (at < data.length) throw malformed();
  return value;
}
