import { expect, test } from "vitest";

import { QuotaExhausted } from "../../src/errors.ts";
import { fromHex, toHex } from "../../src/formats/bytes.ts";
import type { TokenKey, TokenKeys, WalletContents } from "../../src/generated/records.ts";
import { blindTokenWith, finalizeToken } from "../../src/tokens/blind-rsa.ts";
import { signaturesIn } from "../../src/tokens/issuer.ts";
import { checkSuccession } from "../../src/tokens/keys.ts";
import { MustRest, Purses } from "../../src/tokens/purses.ts";
import { publicVector } from "./vectors.ts";

type Field =
  "pkS" | "token_challenge" | "nonce" | "salt" | "blind" | `token${"" | "_request" | "_response"}`;
const rfc9578 = publicVector<Record<Field, string>[]>("privacypass/rfc9578-type2");

test.skipIf(!rfc9578)("tokens are those of RFC 9578, and a wrong signature gives none", () => {
  for (const known of rfc9578!) {
    const bytes = (field: Field) => fromHex(known[field]);
    const key = { spki: bytes("pkS"), not_before: 0, serial: 0 };
    const r = BigInt(`0x${known.blind}`);
    const pending = blindTokenWith(key, bytes("token_challenge"), bytes("nonce"), bytes("salt"), r);
    expect(toHex(pending.request)).toBe(known.token_request);
    expect(toHex(finalizeToken(key, pending, bytes("token_response")))).toBe(known.token);
    expect(() => finalizeToken(key, pending, bytes("token_response").reverse())).toThrow("wrong");
  }
});

test.each(["", "0100", "03000000", "020002", "40020000", "0400010002"])(
  "the batch %j is refused",
  (hex) => {
    expect(() => signaturesIn(fromHex(hex), 2)).toThrow("batch");
  },
);

const [DAY, NOW] = [86400, 100 * 86400];
const key = (serial: number, day: number): TokenKey => ({
  spki: Uint8Array.of(serial),
  not_before: day * DAY,
  serial,
});
const keysOf = (...keys: TokenKey[]): TokenKeys => ({ challenge: Uint8Array.of(1), keys });
const [OLD, NEW] = [key(1, 0), key(2, 99)];

/** A wallet that is stored after each step. */
function wallet(keys = keysOf(OLD)) {
  const empty = { purses: [], wait: 0, emptied_until: 0, quota_ended: false };
  let contents: WalletContents = { version: 2, keys, since: 0, ...empty };
  const at = <T>(seconds: number, step: (purses: Purses) => T) => {
    const purses = new Purses(contents, keys, NOW + seconds);
    const result = step(purses);
    contents = purses.contents;
    return result;
  };
  const add = (seconds: number, marks: number[], to = OLD, times = 1) =>
    at(seconds, (purses) => {
      const batch = [{ input: Uint8Array.of(...marks), blind: to.spki, request: to.spki }];
      purses.begin(to, Uint8Array.of(1), batch);
      while (times--)
        purses.finish(
          to,
          batch,
          marks.map((mark) => new Uint8Array(354).fill(mark)),
        );
    });
  return { at, add, take: (seconds: number) => at(seconds, (purses) => purses.take()?.[0]) };
}

test("one prompt may follow a fetch at once, and the next batch must rest", () => {
  const { add, take } = wallet();
  expect(take(0)).toBeUndefined();
  add(0, [1]);
  expect(take(0)).toBe(1);
  expect(() => take(59)).toThrow(MustRest); // No fetch follows the last token either.
  expect(take(301)).toBeUndefined();
  add(301, [2]);
  expect(() => take(360)).toThrow(MustRest);
  expect(take(602)).toBe(2);
});

test("a batch that two tabs fetched is put in once", () => {
  const { add, at } = wallet();
  add(0, [1, 2], OLD, 2);
  expect(at(0, (purses) => purses.balance)).toBe(2);
});

test("the end of a quota is named during the rest", () => {
  const { add, take, at } = wallet();
  add(0, [1]);
  take(0);
  at(0, (purses) => purses.noteEndOfQuota());
  expect(() => take(1)).toThrow(QuotaExhausted);
});

test("the older key's tokens go first, until the next rotation may have retired them", () => {
  const { add, take } = wallet(keysOf(NEW, OLD));
  add(0, [1, 2], OLD);
  add(0, [3], NEW);
  expect([take(400), take(7 * DAY)]).toEqual([1, 3]);
});

test("an issuer that signs no more cannot keep a wallet on a key that the others have left", () => {
  const { add, take } = wallet(keysOf(NEW, OLD));
  add(0, [1, 2], OLD);
  expect([take(0), take(7 * DAY)]).toEqual([1, undefined]);
});

test.each([
  [keysOf(NEW, OLD), 0, ""],
  [{ ...keysOf(OLD), challenge: Uint8Array.of(2) }, 0, "challenge has changed"],
  [keysOf({ ...OLD, not_before: 1 }), 0, "published again"],
  [keysOf(NEW, OLD), NOW, "dated before"],
  [keysOf(key(2, 6), OLD), 0, "within 7 days"],
  [keysOf(key(0, 99), OLD), 0, "out of order"],
  [keysOf(NEW), 0, "retired before"],
])("rotation %#", (later, since, error) => {
  const check = expect(() => checkSuccession(keysOf(OLD), later, NOW, since));
  if (error) check.toThrow(error);
  else check.not.toThrow();
});

test("batches share a rest that has a minute to run", () => {
  const { add, at } = wallet();
  const ends = () => at(0, ({ contents }) => contents.purses[0]!.resting.map(({ until }) => until));
  for (let mark = 0; mark < 16; mark++) add(0, [mark]);
  expect([ends().length, new Set(ends()).size]).toEqual([16, 1]);
  const late = ends()[0]! - NOW - 59;
  add(late, [16]);
  const last = at(late, ({ contents }) => contents.purses[0]!.resting.at(-1)!.until);
  expect(last).toBeGreaterThanOrEqual(NOW + late + 60);
});
