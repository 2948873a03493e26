import { expect, test } from "vitest";

import { FormatError } from "../src/errors.ts";
import { view } from "../src/formats/bytes.ts";
import { decodeMsgpack } from "../src/formats/msgpack.ts";

function emptyMaps(count: number): Uint8Array {
  const data = new Uint8Array(5 + count).fill(0x80).fill(0xdd, 0, 1);
  view(data).setUint32(1, count);
  return data;
}

test("a relay's many tiny values are refused before they fill the memory", () => {
  expect(decodeMsgpack(emptyMaps(10_000))).toHaveLength(10_000);
  expect(() => decodeMsgpack(emptyMaps(100_000))).toThrow(FormatError);
});
