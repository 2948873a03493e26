import { BHttpStreamDecoder } from "bhttp-ts";
import { expect, test, vi } from "vitest";

import { ResponseDecoder } from "../src/ohttp/bhttp.ts";

test("a host's many one-byte chunks are never all held as objects", () => {
  const [head, count] = [[3, 0x40, 200, 0], 100_000];
  const data = new Uint8Array(head.length + 2 * count).fill(1);
  data.set(head);
  const push = vi.spyOn(BHttpStreamDecoder.prototype, "push");
  const content = new ResponseDecoder(count).feed(data);
  expect(Buffer.compare(content, Buffer.alloc(count, 1))).toBe(0);
  const atOnce = push.mock.results.map(({ value }) => (value as unknown[]).length);
  expect(atOnce.reduce((sum, events) => sum + events)).toBe(1 + count);
  expect(Math.max(...atOnce)).toBeLessThan(count / 10);
});
