import { deflateSync, gzipSync, inflateSync } from "node:zlib";

import { expect, test, vi } from "vitest";

import { FormatError, TooLarge } from "../src/errors.ts";
import { concat } from "../src/formats/bytes.ts";

// Before the import, since a library may keep the constructors that it first saw.
let allocated = 0;
for (const kind of [Uint16Array, Int32Array, Uint32Array]) {
  const construct = (_: unknown, args: unknown[]) => {
    const made = Reflect.construct(kind, args) as Uint16Array;
    allocated += made.byteLength;
    return made;
  };
  vi.stubGlobal(kind.name, new Proxy(kind, { construct }));
}
const { inflate } = await import("../src/formats/inflate.ts");

/** A valid stream of empty blocks, each with Huffman codes of every length up to 15 bits. */
function emptyBlocks(count: number): Uint8Array {
  const number = (value: number, size: number) => [...code(value, size)].reverse().join("");
  const code = (value: number, size: number) => value.toString(2).padStart(size, "0");
  const order = [16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15];
  const lengths = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 15];
  const stated = lengths.map((length) => code(length - 1, 4)).join("");
  const zeros = (run: number) => code(15, 4) + number(run - 11, 7);
  const block = [
    number(0b100, 3) + number(15, 5) + number(15, 5) + number(15, 4),
    ...order.map((symbol) => number([0, 16, 17].includes(symbol) ? 0 : 4, 3)),
    zeros(128) + zeros(128) + stated + stated,
    code(0, 1), // The end of the block.
  ].join("");
  const bits = block.repeat(count) + number(0b011, 10);
  const bytes = bits.match(/.{1,8}/g)!.map((byte) => parseInt([...byte].reverse().join(""), 2));
  return Uint8Array.of(0x78, 0x9c, ...bytes, 0, 0, 0, 1);
}

test("a host's many tiny blocks do not each cost a large table", () => {
  const data = emptyBlocks(100);
  expect(inflateSync(data)).toHaveLength(0);
  allocated = 0;
  expect(inflate(data, 0, "it")).toHaveLength(0);
  expect(allocated).toBeGreaterThan(0);
  expect(allocated).toBeLessThan(100 * 1024);
});

test("exactly one whole zlib stream opens, up to the limit", () => {
  const plain = new Uint8Array(1000).fill(7);
  const data = deflateSync(plain);
  expect(inflate(data, plain.length, "it")).toEqual(plain);
  expect(() => inflate(data, plain.length - 1, "it")).toThrow(TooLarge);
  for (const bad of [data.subarray(0, -1), concat(data, data), gzipSync(plain), new Uint8Array()]) {
    expect(() => inflate(bad, 1 << 20, "it")).toThrow(FormatError);
  }
});
