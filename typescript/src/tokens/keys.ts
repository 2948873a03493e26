/** The Privacy Pass keys that a manifest publishes, and how they may change: docs/tokens.md. */

import { sha256 } from "@noble/hashes/sha2.js";

import { TokenError } from "../errors.ts";
import { equal } from "../formats/bytes.ts";
import type { TokenKey, TokenKeys } from "../generated/records.ts";
import { KEY_CLOCK_SKEW, MIN_LIFETIME } from "../generated/tokens.ts";

export function sameKey(one: TokenKey, other: TokenKey): boolean {
  const dated = one.not_before === other.not_before && one.serial === other.serial;
  return dated && equal(one.spki, other.spki);
}

export function among(keys: readonly TokenKey[], key: TokenKey): boolean {
  return keys.some((each) => sameKey(each, key));
}

/** Returns the newest key and the oldest, which may be one. */
function ends({ keys }: TokenKeys): [TokenKey, TokenKey] {
  return [keys[0], keys[keys.length - 1]] as [TokenKey, TokenKey];
}

/** Returns the only key that a client asks for: the newest one in force. */
export function current(keys: TokenKeys, now: number): TokenKey {
  const [newest, oldest] = ends(keys);
  return now >= newest.not_before ? newest : oldest;
}

/** Returns the keys in force that no later manifest can have retired yet, oldest first. */
export function assured(keys: TokenKeys, now: number): TokenKey[] {
  const [[newest, oldest], key] = [ends(keys), current(keys, now)];
  const early = now < newest.not_before + MIN_LIFETIME - KEY_CLOCK_SKEW;
  return key !== oldest && early ? [oldest, key] : [key];
}

/** Throws if these keys could not have come from lawful rotation. */
export function checkRotation(keys: TokenKeys, now: number): void {
  if (keys.keys.length === 1) return;
  const [newest, oldest] = ends(keys);
  if (sha256(newest.spki)[31] === sha256(oldest.spki)[31]) {
    throw new TokenError("the ids of the two token keys end in the same byte");
  }
  checkFollows(oldest, newest, now);
}

/**
 * Throws unless lawful rotations lead to `later`. The publisher writes the keys' times, so `since`,
 * when the caller last knew `earlier` to be the newest, shows up a key that was dated back.
 */
export function checkSuccession(
  earlier: TokenKeys,
  later: TokenKeys,
  now: number,
  since: number,
): void {
  checkRotation(later, now);
  if (!equal(later.challenge, earlier.challenge)) {
    throw new TokenError("the token challenge has changed");
  }
  for (const key of later.keys.filter((each) => !among(earlier.keys, each))) {
    if (earlier.keys.some((known) => equal(known.spki, key.spki))) {
      throw new TokenError("a token key was published again with another time or serial");
    }
    if (key.not_before < since - KEY_CLOCK_SKEW) {
      throw new TokenError("a new token key is dated before it was published");
    }
    checkFollows(ends(earlier)[0], key, now);
  }
  const [, oldest] = ends(later);
  for (const key of earlier.keys.filter((each) => !among(later.keys, each))) {
    if (key.serial >= oldest.serial || now + KEY_CLOCK_SKEW < oldest.not_before + MIN_LIFETIME) {
      throw new TokenError("a token key was retired before its tokens could be spent");
    }
  }
}

function checkFollows(old: TokenKey, key: TokenKey, now: number): void {
  if (key.serial <= old.serial) throw new TokenError("the token keys are out of order");
  if (Math.min(key.not_before, now + KEY_CLOCK_SKEW) < old.not_before + MIN_LIFETIME) {
    throw new TokenError(`a token key was replaced within ${MIN_LIFETIME / 86400} days`);
  }
}
