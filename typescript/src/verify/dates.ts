/** A check cannot tell stale evidence from a wrong clock, so each message gives both times. */

import { type Check, VerificationError } from "../errors.ts";

const LAST = 253402300799; // The end of the year 9999.

export function rfc3339(time: number): string {
  return new Date(Math.min(Math.max(time, 0), LAST) * 1000).toISOString().replace(/\.\d+/, "");
}

export function byTheClock(now: number): string {
  return `, and it is ${rfc3339(now)} by this device's clock, which may be wrong`;
}

/** Fails `check` unless `what` is valid now, which it is from `start` until before `end`. */
export function requireCurrent(
  what: string,
  [start, end]: readonly [number, number],
  check: Check,
  now: number,
): void {
  if (now < start) {
    throw new VerificationError(
      check,
      `${what} is not valid until ${rfc3339(start)}${byTheClock(now)}`,
    );
  }
  // Written so that a date which is no number fails.
  if (!(now < end)) {
    throw new VerificationError(check, `${what} expired at ${rfc3339(end || 0)}${byTheClock(now)}`);
  }
}
