/** Unspent tokens in the store. A token leaves it, durably, before anyone is given it. */

import { TokenError } from "../errors.ts";
import { equal, reason } from "../formats/bytes.ts";
import { type TokenKey, type TokenKeys, WalletContents } from "../generated/records.ts";
import { LAG } from "../generated/tokens.ts";
import { posixTime } from "../io/deadline.ts";
import type { Records, Stored } from "../state/store.ts";
import { checkSuccession, sameKey } from "./keys.ts";
import { Purses } from "./purses.ts";

export class Wallet {
  readonly #stored: Stored<WalletContents>;

  constructor(records: Records) {
    const advice = "Delete it to start with an empty wallet.";
    this.#stored = records.open("wallet", "", WalletContents, advice);
  }

  /** Whether it holds no token, by the keys that it last saw. */
  async isEmpty(): Promise<boolean> {
    const known = await this.#stored.read();
    return !known || !new Purses(known, known.keys, posixTime()).balance;
  }

  async read(keys: TokenKeys): Promise<Purses> {
    return this.#open(await this.#stored.read(), keys);
  }

  /** Applies `change` and stores the wallet, as one step. It may be called more than once. */
  async change<T>(keys: TokenKeys, change: (purses: Purses) => T): Promise<T> {
    let result!: T;
    await this.#stored.change((known) => {
      const purses = this.#open(known, keys);
      result = change(purses);
      return purses.contents;
    });
    return result;
  }

  /** Throws unless this manifest's keys follow from those that the wallet has seen. */
  #open(known: WalletContents | undefined, keys: TokenKeys): Purses {
    const now = posixTime();
    const seen = { keys, since: now - LAG };
    if (!known) {
      const empty = { purses: [], wait: 0, emptied_until: 0, quota_ended: false };
      return new Purses({ version: 2, ...seen, ...empty }, keys, now);
    }
    const { challenge, keys: stored } = known.keys;
    // Another process may know the manifest after this one.
    const same = sameKeys(keys.keys, stored) || sameKeys(keys.keys.slice(0, 1), stored.slice(1));
    if (same && equal(keys.challenge, challenge)) return new Purses(known, keys, now);
    try {
      checkSuccession(known.keys, keys, now, known.since);
    } catch (error) {
      throw new TokenError(
        `${reason(error)}, which could mark this device. If you trust the publisher's reason, ` +
          `delete ${this.#stored.place}`,
      );
    }
    return new Purses({ ...known, ...seen }, keys, now);
  }
}

function sameKeys(one: readonly TokenKey[], other: readonly TokenKey[]): boolean {
  return one.length === other.length && one.every((key, place) => sameKey(key, other[place]!));
}
