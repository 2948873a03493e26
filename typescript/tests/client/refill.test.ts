/** When tokens are fetched, and what an issuer that holds them back is met with. */

import { sha256 } from "@noble/hashes/sha2.js";
import { generateKeyPairSync } from "node:crypto";
import { expect, onTestFinished, test, vi } from "vitest";

import { TokenError } from "../../src/errors.ts";
import { fromHex } from "../../src/formats/bytes.ts";
import type { Pending, TokenKeys } from "../../src/generated/records.ts";
import {
  AFTER_N,
  BATCH,
  BEFORE_N,
  LOW,
  MIN_LIFETIME,
  TICK,
  TOKEN_SIZE,
} from "../../src/generated/tokens.ts";
import type { Records } from "../../src/state/store.ts";
import { Stored } from "../../src/state/store.ts";
import { type Issuer, quotaExhausted } from "../../src/tokens/issuer.ts";
import { Refill } from "../../src/tokens/refill.ts";
import { TokenSource } from "../../src/tokens/source.ts";
import { Wallet } from "../../src/tokens/wallet.ts";
import { memoryStore } from "../support/sandbox.ts";

/** Returns a new key, whose id ends in another byte than that of `other`. */
function newSpki(other?: Uint8Array): Uint8Array {
  const { publicKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
  const n = Buffer.from(publicKey.export({ format: "jwk" }).n!, "base64url");
  const made = fromHex(BEFORE_N + n.toString("hex") + AFTER_N);
  return other && sha256(made)[31] === sha256(other)[31] ? newSpki(other) : made;
}

const spki = newSpki();
const KEYS: TokenKeys = { challenge: Uint8Array.of(1), keys: [{ spki, not_before: 0, serial: 1 }] };

/** An issuer that signs so many tokens, or fails so, for each batch in turn. */
function scripted(...script: (number | TokenError)[]) {
  const [asked, store] = [[] as string[], memoryStore()];
  const issuer = {
    name: "the issuer",
    account: () => Uint8Array.of(1),
    issue(_: unknown, batch: readonly Pending[]) {
      const step = script[asked.push(batch[0]!.request.join()) - 1]!;
      if (step instanceof Error) return Promise.reject(step);
      return Promise.resolve(Array.from({ length: step }, () => new Uint8Array(TOKEN_SIZE)));
    },
  };
  const open: Records["open"] = (kind, _, ...rest) => new Stored(store, kind, ...rest);
  const wallet = new Wallet({ open } as Records);
  const source = new TokenSource(issuer as unknown as Issuer, wallet);
  return {
    asked,
    issuer,
    wallet,
    source,
    refill: new Refill(source, wallet, () => Promise.resolve(KEYS)),
  };
}

test("a short batch is an error, unless it is the last of a quota", async () => {
  await expect(scripted(3, 3).source.take(KEYS)).rejects.toThrow("signed only 3 of 128");
  expect(await scripted(3, quotaExhausted()).source.take(KEYS)).toMatch(/^PrivateToken/);
});

test("a fill ends when the issuer says that the quota has", async () => {
  const { source, wallet } = scripted(1, quotaExhausted());
  await expect(source.fetch(wallet, KEYS, 5)).rejects.toThrow("quota");
});

test("a batch that was cut off is asked for again, so that it is charged once", async () => {
  const { asked, source } = scripted(new TokenError("cut off"), BATCH);
  await expect(source.take(KEYS)).rejects.toThrow("cut off");
  await source.take(KEYS);
  expect(asked).toEqual([asked[0], asked[0]]);
});

test("a low wallet is filled a whole tick after the prompt that made it so", async () => {
  const { asked, source, refill } = scripted(...Array<number>(4).fill(BATCH));
  await refill.begin();
  for (let left = BATCH; left >= LOW; left--) await source.take(KEYS);
  await refill.tick();
  expect(asked).toHaveLength(1);
  await refill.tick();
  expect(asked.length).toBeGreaterThan(1);
});

test("a running client makes no prompt wait when the old key's tokens end", async () => {
  vi.useFakeTimers({ toFake: ["Date"], now: 0 });
  onTestFinished(() => void vi.useRealTimers());
  const { asked, source, wallet } = scripted(...Array<number>(3).fill(BATCH));
  await source.take(KEYS); // No other may cut a rest short now.

  const newest = { spki: newSpki(spki), not_before: MIN_LIFETIME, serial: 2 };
  const keys = { ...KEYS, keys: [newest, ...KEYS.keys] };
  const refill = new Refill(source, wallet, () => Promise.resolve(keys));
  vi.setSystemTime(1000 * MIN_LIFETIME);
  await refill.tick();
  await refill.tick();
  const fetches = asked.length;
  vi.setSystemTime(2000 * MIN_LIFETIME);
  expect(await source.take(keys)).toBeTypeOf("string");
  expect(asked).toHaveLength(fetches);
  expect((await wallet.read(keys)).balance).toBe(2 * BATCH - 1);
});

test("tabs with different API keys that fetch at once each keep what they paid for", async () => {
  const { issuer, wallet } = scripted(BATCH, BATCH);
  const waiting: (() => void)[] = [];
  const tab = (account: number) => ({
    account: () => Uint8Array.of(account),
    async issue(key: unknown, batch: readonly Pending[]) {
      await new Promise<void>((go) => waiting.push(go) === 2 && waiting.forEach((each) => each()));
      return issuer.issue(key, batch);
    },
  });
  const sources = [1, 2].map((one) => new TokenSource(tab(one) as unknown as Issuer, wallet));
  await Promise.all(sources.map((source) => source.fetch(wallet, KEYS, 1)));
  expect((await wallet.read(KEYS)).balance).toBe(2 * BATCH);
});

test("the batches of API keys that never worked do not pile up", async () => {
  const { wallet } = scripted();
  for (let account = 0; account < 20; account++) {
    const pending = [{ input: spki, blind: spki, request: spki }];
    await wallet.change(KEYS, (p) => p.begin(KEYS.keys[0]!, Uint8Array.of(account), pending));
  }
  expect((await wallet.read(KEYS)).contents.purses).toHaveLength(8);
});

test("a tick that fell due while the program was frozen is skipped", async () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const { refill } = scripted();
  vi.spyOn(refill, "begin").mockResolvedValue();
  const tick = vi.spyOn(refill, "tick").mockResolvedValue();
  void refill.run({});
  await vi.advanceTimersByTimeAsync(0);
  vi.setSystemTime(Date.now() + 3600_000);
  await vi.advanceTimersToNextTimerAsync();
  await vi.advanceTimersByTimeAsync(1000);
  expect(tick).not.toHaveBeenCalled();
  await vi.advanceTimersByTimeAsync(1000 * (TICK[1] + 1));
  expect(tick).toHaveBeenCalled();
});
