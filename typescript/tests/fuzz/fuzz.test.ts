/** A short run from a fixed seed. `make typescript-fuzz` runs for longer, from a new one. */

import { randomInt } from "node:crypto";
import { setImmediate } from "node:timers/promises";
import { expect, test } from "vitest";

import { UndersealError } from "../../src/errors.ts";
import { toHex } from "../../src/formats/bytes.ts";
import { mutate, pick, seeded } from "./mutate.ts";
import { TARGETS } from "./targets.ts";

const SECONDS = Number(process.env.FUZZ_SECONDS ?? 0);
const FIRST = Number(process.env.FUZZ_SEED ?? (SECONDS ? randomInt(2 ** 31) : 1));

/** Not the wall clock, or a busy machine would fuzz less. */
const cpuSeconds = () => {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1e6;
};
const timeout = SECONDS ? 0 : 300_000;

test.for(Object.entries(TARGETS))("%s", { timeout }, async ([name, target]) => {
  const end = cpuSeconds() + SECONDS;
  let [seed, accepted] = [FIRST, 0];
  for (; seed < FIRST + (target.rounds ?? 1000) || cpuSeconds() < end; seed++) {
    const below = seeded(seed);
    const data = seed % 100 ? mutate(target.seeds, below) : pick(target.seeds, below);
    try {
      await target.run(data, below);
      accepted++;
    } catch (cause) {
      if (!(cause instanceof UndersealError)) {
        throw new Error(`FUZZ_SEED=${seed} fails, on ${toHex(data.subarray(0, 400))}`, { cause });
      }
    }
    if (seed % 100 === 0) await setImmediate(); // The runner must hear from this process.
  }
  if (SECONDS) console.log(`${name}: ${seed - FIRST} inputs, ${accepted} accepted`);
  expect(accepted).toBeGreaterThan(0); // Otherwise the seeds have gone stale.
});
