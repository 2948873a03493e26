/**
 * A wallet's content and its rules of timing, with no I/O.
 *
 * The issuer knows the account, and chooses when and how it answers. One rule keeps it from marking
 * prompts by time: a secret rest lies between a fetch and the use of its tokens, and between the use
 * of the last token and the next fetch. Only one prompt in `SPACING` may cut a rest short.
 *
 * Nor may its answers choose a prompt's key. So the tokens of a key that other wallets have left are
 * never spent, even if no others can be had.
 */

import { TokenError } from "../errors.ts";
import { equal } from "../formats/bytes.ts";
import type * as records from "../generated/records.ts";
import type { Pending, TokenKey, TokenKeys, WalletContents } from "../generated/records.ts";
import { REST, SPACING, TOKEN_SIZE } from "../generated/tokens.ts";
import { below } from "../io/random.ts";
import { EMPTY, join } from "../ohttp/buffers.ts";
import { quotaExhausted } from "./issuer.ts";
import { among, assured, current, sameKey } from "./keys.ts";

type Changing<T> = { -readonly [Field in keyof T]: T[Field] };
type Purse = Changing<records.Purse>;

const MAX_BATCHES = 8; // That were asked for and have not arrived.

/** No token may be spent or fetched for so many `seconds`. */
export class MustRest extends TokenError {
  readonly seconds: number;

  constructor(seconds: number) {
    super(
      `the wallet rests for up to ${Math.ceil(seconds / 60)} min more. The issuer's last tokens ` +
        `ran out or were retired within ${SPACING} prompts, and a prompt close to another fetch ` +
        "could be linked to this account",
    );
    this.seconds = seconds;
  }
}

/** A working copy of a wallet at one time, seen through one manifest's keys. */
export class Purses {
  readonly #rest: Changing<WalletContents>;
  readonly #purses: Purse[];
  readonly #assured: TokenKey[];
  readonly #keys: TokenKeys;
  readonly #now: number;

  constructor(contents: WalletContents, keys: TokenKeys, now: number) {
    this.#keys = keys;
    this.#now = now;
    this.#rest = { ...contents };
    this.#purses = contents.purses.map((purse) => ({ ...purse }));
    this.#assured = assured(keys, now);
    for (const purse of this.#purses) endRests(purse, (until) => this.#rests(until));
  }

  get contents(): WalletContents {
    const live = [...this.#rest.keys.keys, ...this.#keys.keys];
    const purses = this.#purses.filter((purse) => among(live, purse.key));
    const batches = purses.filter(({ pending }) => pending.length).slice(-MAX_BATCHES);
    return { ...this.#rest, purses: [...purses.filter(holdsTokens), ...batches] };
  }

  /** Whether the rest after the last token still lasts, and may not be cut short. */
  get emptied(): boolean {
    return this.#rest.wait > 0 && this.#rests(this.#rest.emptied_until);
  }

  get balance(): number {
    return this.#count(this.#assured);
  }

  /** The current key's tokens. Fetches go by these, as older ones end all at once. */
  get lasting(): number {
    return this.#count([current(this.#keys, this.#now)]);
  }

  #count(keys: readonly TokenKey[]): number {
    const heaps = keys.map((key) => this.#purse(key)).flatMap((purse) => [purse, ...purse.resting]);
    return heaps.reduce((sum, heap) => sum + heap.tokens.length / TOKEN_SIZE, 0);
  }

  #purse(key: TokenKey): Purse {
    let purse = this.#purses.find((each) => holdsTokens(each) && sameKey(each.key, key));
    if (!purse) {
      purse = { key, tokens: EMPTY, pending: [], account: EMPTY, resting: [] };
      this.#purses.push(purse);
    }
    return purse;
  }

  /** Takes a token, or gives nothing if a fetch is needed. It throws during a rest. */
  take(): Uint8Array | undefined {
    const ready = this.#pop(false);
    if (ready) return ready;
    if (!this.#rest.wait) {
      for (const key of this.#assured) endRests(this.#purse(key), () => false);
      return this.#pop(true);
    }
    const ends = this.#resting().map(({ until }) => until);
    if (ends.length) throw new MustRest(Math.min(...ends) - this.#now);
    if (!this.emptied) return undefined;
    if (this.#rest.quota_ended) throw quotaExhausted();
    throw new MustRest(this.#rest.emptied_until - this.#now);
  }

  /** Returns the account's batch that has not arrived. Another account's would link the two. */
  interrupted(key: TokenKey, account: Uint8Array): readonly Pending[] | undefined {
    return this.#purses.find((each) => sameKey(each.key, key) && equal(each.account, account))
      ?.pending;
  }

  /** Returns the batch to ask for: the interrupted one, or else `fresh`. */
  begin(key: TokenKey, account: Uint8Array, fresh: readonly Pending[]): readonly Pending[] {
    const interrupted = this.interrupted(key, account);
    if (interrupted) return interrupted;
    this.#purses.push({ key, tokens: EMPTY, pending: fresh, account, resting: [] });
    return fresh;
  }

  /** Puts in the tokens of a batch, unless another tab or process that asked for it already has. */
  finish(key: TokenKey, batch: readonly Pending[], tokens: readonly Uint8Array[]): void {
    const [purse, first] = [this.#purse(key), batch[0]?.input ?? EMPTY];
    const place = this.#purses.findIndex(({ pending }) =>
      pending.some(({ input }) => equal(input, first)),
    );
    if (place < 0) return;
    this.#purses.splice(place, 1);
    // Of many small batches with a rest each, the first would end at a known time.
    const shared = purse.resting.find(({ until }) => until >= this.#now + REST[0]);
    const until = shared?.until ?? this.#newRest();
    purse.resting = [...purse.resting, { tokens: join(tokens), until }];
    this.#rest.quota_ended = false;
  }

  noteEndOfQuota(): void {
    this.#rest.quota_ended = true;
  }

  #resting() {
    return this.#assured.flatMap((key) => this.#purse(key).resting);
  }

  #pop(nearAFetch: boolean): Uint8Array | undefined {
    const purse = this.#assured.map((key) => this.#purse(key)).find(({ tokens }) => tokens.length);
    if (!purse) return undefined;
    const token = purse.tokens.subarray(0, TOKEN_SIZE);
    purse.tokens = purse.tokens.subarray(TOKEN_SIZE);
    this.#rest.wait = nearAFetch ? SPACING - 1 : Math.max(this.#rest.wait - 1, 0);
    if (!purse.tokens.length) this.#rest.emptied_until = this.#newRest();
    return token;
  }

  #newRest(): number {
    return this.#now + REST[0] + below(REST[1] - REST[0] + 1);
  }

  /** A clock that is set back must not stretch a rest. */
  #rests(until: number): boolean {
    return until > this.#now && until - this.#now <= REST[1];
  }
}

/** No lock spans a fetch, so each account's batch waits in an entry of its own, with no tokens. */
function holdsTokens({ pending }: Purse): boolean {
  return !pending.length;
}

function endRests(purse: Purse, lasts: (until: number) => boolean): void {
  const over = purse.resting.filter(({ until }) => !lasts(until));
  purse.tokens = join([purse.tokens, ...over.map(({ tokens }) => tokens)]);
  purse.resting = purse.resting.filter(({ until }) => lasts(until));
}
