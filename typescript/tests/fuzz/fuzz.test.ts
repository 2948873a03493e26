/** A short run from a fixed seed. `make typescript-fuzz` runs for longer, from a new one. */

import { randomInt } from "node:crypto";
import { expect, test } from "vitest";

import { UndersealError } from "../../src/errors.ts";
import { toHex } from "../../src/formats/bytes.ts";
import { mutate, pick, seeded } from "./mutate.ts";
import { TARGETS } from "./targets.ts";

const SECONDS = Number(process.env.FUZZ_SECONDS ?? 0);
const FIRST = Number(process.env.FUZZ_SEED ?? (SECONDS ? randomInt(2 ** 31) : 1));

test.for(Object.entries(TARGETS))("%s", { timeout: (SECONDS + 300) * 1000 }, async ([, target]) => {
  const end = Date.now() + 1000 * SECONDS;
  let accepted = 0;
  for (let seed = FIRST; seed < FIRST + (target.rounds ?? 1000) || Date.now() < end; seed++) {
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
  }
  expect(accepted).toBeGreaterThan(0); // Otherwise the seeds have gone stale.
});
