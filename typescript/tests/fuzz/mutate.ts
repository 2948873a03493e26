/** Changed copies of valid input, the same ones for the same seed. */

import { concat, utf8 } from "../../src/formats/bytes.ts";

export type Below = (bound: number) => number;

const EDGES = [0, 1, 10, 0x3f, 0x40, 0x7f, 0x80, 0xc0, 0xdd, 0xdf, 0xff];
const WORDS = [
  ...["null", "true", "[]", "{}", '""', "-0", "1.0", "1e999", "18446744073709551616"],
  ...['"__proto__"', '"constructor"', '"\\ud800"', "\\u0000", "\ufeff", "\r\n", "\n\n", "--"],
  "[".repeat(20_000),
].map(utf8);
const TOKEN = /"[^"]*"|[\w.-]+/g;

/** Returns a generator of numbers: Marsaglia's xorshift. */
export function seeded(seed: number): Below {
  let state = Math.imul(seed, 0x9e3779b1) || 1;
  return (bound) => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return (state >>> 0) % Math.max(bound, 1);
  };
}

export function pick<T>(items: readonly T[], below: Below): T {
  return items[below(items.length)]!;
}

export function mutate(seeds: readonly Uint8Array[], below: Below): Uint8Array {
  let data = pick(seeds, below);
  const put = (at: number, size: number, part: Uint8Array) =>
    concat(data.subarray(0, at), part, data.subarray(at + size));
  // A whole word or value, so that text often still parses and reaches the rules behind.
  const token = (of: Uint8Array) => {
    const found = pick([...Buffer.from(of).toString("latin1").matchAll(TOKEN)], below);
    return found ? ([found.index, found[0].length] as const) : ([0, 0] as const);
  };
  const changes: ((at: number, other: Uint8Array) => Uint8Array)[] = [
    (at) => put(at, 1, Uint8Array.of((data[at] ?? 0) ^ (1 << below(8)))),
    (at) => put(at, below(2), Uint8Array.of(pick(EDGES, below))),
    (at) => put(at, 1 + below(8), new Uint8Array()),
    (at) => data.subarray(0, at),
    (at, other) => put(at, 0, other.subarray(below(other.length)).subarray(0, below(64))),
    () => put(...token(data), pick(WORDS, below)),
    (_, other) => {
      const [at, size] = token(other);
      return put(...token(data), other.subarray(at, at + size));
    },
  ];
  do data = pick(changes, below)(below(data.length), pick(seeds, below));
  while (!below(3));
  return data;
}
