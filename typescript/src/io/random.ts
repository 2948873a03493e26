/** Secure random choices. */

import { ConfigError } from "../errors.ts";
import { view } from "../formats/bytes.ts";

export function randomBytes(size: number): Uint8Array {
  return crypto.getRandomValues(new Uint8Array(size));
}

/** Returns a uniform whole number from 0 up to, but not including, `bound`. */
export function below(bound: number): number {
  if (!(bound >= 1)) throw new RangeError("there is nothing to draw from");
  for (const even = 2 ** 32 - (2 ** 32 % bound); ;) {
    const drawn = view(randomBytes(4)).getUint32(0);
    if (drawn < even) return drawn % bound;
  }
}

export function uniform(least: number, most: number): number {
  return least + ((most - least) * below(2 ** 32)) / 2 ** 32;
}

export function exponential(mean: number): number {
  return -mean * Math.log(1 - uniform(0, 1));
}

/** Returns up to `most` of the items, in a random order. */
export function shuffled<T>(items: readonly T[], most = items.length): T[] {
  const left = [...items];
  const length = Math.min(most, left.length);
  return Array.from({ length }, () => left.splice(below(left.length), 1)[0] as T);
}

/** Refuses a missing source, and the shims for React Native that fall back to `Math.random`. */
export function requireSecureRandom(): void {
  const weak = Math.random;
  let secure = typeof (globalThis.crypto as Crypto | undefined)?.getRandomValues === "function";
  Reflect.set(Math, "random", () => ((secure = false), weak()));
  try {
    if (secure && randomBytes(32).every((byte) => !byte)) secure = false;
  } finally {
    Reflect.set(Math, "random", weak);
  }
  if (!secure) {
    throw new ConfigError(
      "crypto.getRandomValues is missing or rests on Math.random, so keys could be guessed; " +
        "in Expo, set it to expo-crypto's getRandomValues and turn off remote debugging",
    );
  }
}
