/** Hands out tokens from the wallet, and fetches them into it. */

import { base64url } from "@scure/base";

import { QuotaExhausted, TokenError } from "../errors.ts";
import { reason } from "../formats/bytes.ts";
import type { Pending, TokenKeys } from "../generated/records.ts";
import { BATCH } from "../generated/tokens.ts";
import { monotonic, posixTime } from "../io/deadline.ts";
import { inSlices, Mutex } from "../io/tasks.ts";
import { join } from "../ohttp/buffers.ts";
import { blindToken, modulusOf } from "./blind-rsa.ts";
import type { Issuer } from "./issuer.ts";
import { checkRotation, current } from "./keys.ts";
import { MustRest } from "./purses.ts";
import type { Wallet } from "./wallet.ts";

/** The issuer held tokens back, though the quota had not ended. */
export class ShortBatch extends TokenError {}

/** Gives each prompt a token. With no wallet it keeps none, and fetches each as it is needed. */
export class TokenSource {
  taken = 0;
  /** From the background, for the next prompt. */
  complaint: TokenError | undefined;
  #failure: { at: number; error: TokenError } | undefined; // Of the last fetch.
  readonly #fetching = new Mutex();
  readonly #issuer: Issuer;
  readonly #wallet: Wallet | undefined;

  constructor(issuer: Issuer, wallet: Wallet | undefined) {
    this.#issuer = issuer;
    this.#wallet = wallet;
  }

  /** Returns an Authorization value that no tab or process has had before, or the rest to wait. */
  async take(keys: TokenKeys): Promise<string | MustRest> {
    checkKeys(keys);
    try {
      const token = await (this.#wallet ? this.#take(this.#wallet, keys) : this.#fetchOne(keys));
      return `PrivateToken token="${base64url.encode(token)}"`;
    } catch (error) {
      if (error instanceof MustRest) return error;
      throw error;
    }
  }

  /** Fetches a batch if the wallet has fewer than `count` lasting tokens, and says if it did. */
  fetch(wallet: Wallet, keys: TokenKeys, count: number): Promise<boolean> {
    const began = monotonic();
    return this.#fetching.run(async () => {
      checkKeys(keys);
      if ((await wallet.read(keys)).lasting >= count) return false;
      // Those who waited for one fetch share its end.
      if (this.#failure && this.#failure.at > began) throw this.#failure.error;
      try {
        await this.#fetchBatch(wallet, keys, count);
      } catch (error) {
        if (error instanceof TokenError) this.#failure = { at: monotonic(), error };
        throw error;
      }
      return true;
    });
  }

  async #take(wallet: Wallet, keys: TokenKeys): Promise<Uint8Array> {
    for (;;) {
      const complaint = this.complaint;
      this.complaint = undefined;
      if (complaint) throw complaint;
      const token = await wallet.change(keys, (purses) => purses.take());
      if (token) return (this.taken++, token);
      await this.fetch(wallet, keys, 1);
    }
  }

  async #fetchOne(keys: TokenKeys): Promise<Uint8Array> {
    this.#issuer.account(); // Throws if there is no API key to send.
    const key = current(keys, posixTime());
    return join(await this.#issuer.issue(key, [blindToken(key, keys.challenge)]));
  }

  /** Fetches a whole batch or a quota's last. The next answer tells which a short one was. */
  async #fetchBatch(wallet: Wallet, keys: TokenKeys, count: number): Promise<void> {
    const signed = await this.#ask(wallet, keys, count);
    if (signed === undefined || signed === BATCH) return;
    try {
      await this.#ask(wallet, keys, Infinity);
    } catch (error) {
      if (error instanceof QuotaExhausted) {
        // Or an issuer could drag a fill out, token by token.
        if ((await wallet.read(keys)).lasting < count) throw error;
        return;
      }
      if (!(error instanceof TokenError)) throw error;
    }
    throw new ShortBatch(
      `${this.#issuer.name} signed only ${signed} of ${BATCH} tokens, though the quota had not ` +
        "ended. An issuer that keeps a wallet low may be trying to mark prompts",
    );
  }

  /**
   * Asks for a batch, unless another tab or process has brought the wallet to `count` meanwhile.
   * The batch is stored first. All who ask then ask for the same, which the issuer charges once.
   */
  async #ask(wallet: Wallet, keys: TokenKeys, count: number): Promise<number | undefined> {
    const [key, account] = [current(keys, posixTime()), this.#issuer.account()];
    let batch = (await wallet.read(keys)).interrupted(key, account);
    if (!batch) {
      const fresh: Pending[] = [];
      await inSlices(Array.from({ length: BATCH }), () =>
        fresh.push(blindToken(key, keys.challenge)),
      );
      batch = await wallet.change(keys, (purses) =>
        purses.lasting < count ? purses.begin(key, account, fresh) : undefined,
      );
    }
    if (!batch) return undefined;
    const tokens = await this.#issuer.issue(key, batch).catch(async (error: unknown) => {
      if (error instanceof QuotaExhausted) await wallet.change(keys, (p) => p.noteEndOfQuota());
      throw error;
    });
    await wallet.change(keys, (purses) => purses.finish(key, batch, tokens));
    return tokens.length;
  }
}

function checkKeys(keys: TokenKeys): void {
  checkRotation(keys, posixTime());
  try {
    keys.keys.forEach(modulusOf);
  } catch (error) {
    throw new TokenError(`the manifest is wrong: ${reason(error)}`);
  }
}
