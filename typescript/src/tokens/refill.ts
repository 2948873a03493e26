/** Keeps a wallet filled from the background, at times that no prompt chooses. */

import { UndersealError } from "../errors.ts";
import type { TokenKeys } from "../generated/records.ts";
import { BATCH, LATE, LOW, MAX_TOKENS, TICK } from "../generated/tokens.ts";
import { type Caller, Deadline } from "../io/deadline.ts";
import { uniform } from "../io/random.ts";
import { ShortBatch, type TokenSource } from "./source.ts";
import type { Wallet } from "./wallet.ts";

/** Gives the token keys of a fresh, verified manifest. */
export type FreshKeys = () => Promise<TokenKeys | null>;

export class Refill {
  #taken = 0;
  #wanted = 0;
  readonly #source: TokenSource;
  readonly #wallet: Wallet;
  readonly #keys: FreshKeys;

  constructor(source: TokenSource, wallet: Wallet, keys: FreshKeys) {
    this.#source = source;
    this.#wallet = wallet;
    this.#keys = keys;
  }

  /** Runs until the caller's signal ends it. A fetch that is cut short is resumed later. */
  async run(caller: Caller): Promise<never> {
    await this.#unattended(this.begin());
    for (;;) {
      const [began, pause] = [Date.now(), uniform(...TICK)];
      await Deadline.in(Infinity, caller).sleep(pause);
      // A frozen program, such as a hidden tab or a serverless function, wakes for its next prompt.
      if (Date.now() <= began + 1000 * (pause + LATE)) await this.#unattended(this.tick());
    }
  }

  /** Fills an empty wallet. From another, a prompt could leave beside the fetch unseen. */
  async begin(): Promise<void> {
    const keys = (await this.#wallet.isEmpty()) && (await this.#keys());
    if (keys && !(await this.#wallet.read(keys)).emptied) await this.#fill(keys, 1);
  }

  /** Fetches what the last tick found wanting, so never just after the prompt behind it. */
  async tick(): Promise<void> {
    const spent = this.#source.taken - this.#taken;
    this.#taken += spent;
    const keys = await this.#keys();
    if (!keys) return;
    const low = Math.min(Math.max(LOW, 4 * spent), MAX_TOKENS - 2 * BATCH);
    if (this.#wanted) {
      // It stays wanted until all has come. Otherwise an issuer could top the wallet up to just the
      // mark, and have each prompt cause a fetch.
      await this.#fill(keys, this.#wanted);
      this.#wanted = 0;
    } else if ((await this.#wallet.read(keys)).lasting < low) this.#wanted = low + BATCH;
  }

  async #fill(keys: TokenKeys, count: number): Promise<void> {
    while (await this.#source.fetch(this.#wallet, keys, count));
  }

  /** If an error goes on, the prompt that finds the wallet empty says why. */
  async #unattended(work: Promise<void>): Promise<void> {
    await work.catch((error: unknown) => {
      if (error instanceof ShortBatch) this.#source.complaint = error;
      else if (!(error instanceof UndersealError)) throw error;
    });
  }
}
