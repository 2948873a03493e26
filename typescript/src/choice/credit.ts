/** The credit that pays for draws, and the pause that follows when it runs out. */

import { CEILING, FIRST_PAUSE, LONGEST_PAUSE, MEMORY, REFILL } from "../generated/choice.ts";
import type { Credit } from "../generated/records.ts";

export const FULL: Credit = { version: 1, balance: CEILING, paused: false, pause: 0, since: 0 };

/** Applies a change to the credit as one step, and gives the result. It may call it again. */
export type Account = (change: (credit: Credit) => Credit) => Promise<Credit>;

/** Returns the credit as time has left it. A clock set back only restarts the pause. */
export function at(credit: Credit, now: number): Credit {
  if (!credit.pause) return credit;
  if (now < credit.since) return { ...credit, since: now };
  if (credit.paused && now >= credit.since + credit.pause) {
    return at({ ...credit, balance: Math.max(credit.balance, REFILL), paused: false }, now);
  }
  return now >= credit.since + MEMORY ? { ...credit, pause: 0, since: 0 } : credit;
}

export function plus(credit: Credit, amount: number): Credit {
  const balance = Math.min(Math.max(credit.balance + amount, 0), CEILING);
  return balance === credit.balance ? credit : { ...credit, balance };
}

export function pausing(credit: Credit, now: number): Credit {
  if (credit.paused) return credit;
  const pause = Math.min(2 * credit.pause || FIRST_PAUSE, LONGEST_PAUSE);
  return { ...credit, paused: true, pause, since: now };
}
