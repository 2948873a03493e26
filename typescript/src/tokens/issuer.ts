/** Asks the issuer for tokens. This is the one request that carries the account's API key. */

import { sha256 } from "@noble/hashes/sha2.js";

import { FormatError, QuotaExhausted, Timeout, TokenError } from "../errors.ts";
import { equal, reason, toHex, utf8 } from "../formats/bytes.ts";
import type { Pending, TokenKey } from "../generated/records.ts";
import {
  ISSUER_TIMEOUT,
  MAX_BATCH_SIZE,
  QUOTA_EXHAUSTED,
  REQUEST_PATH,
  REQUEST_TYPE,
  RESPONSE_TYPE,
  SIGNATURE_SIZE,
  TOKEN_TYPE,
} from "../generated/tokens.ts";
import { type Caller, Deadline } from "../io/deadline.ts";
import { inSlices } from "../io/tasks.ts";
import { problemIn, readPast, send, type Transport } from "../io/transport.ts";
import { prefixed } from "../ohttp/bhttp.ts";
import { join } from "../ohttp/buffers.ts";
import { finalizeToken } from "./blind-rsa.ts";

export class Issuer {
  readonly name: string;
  readonly #url: string;
  readonly #apiKey: string;
  readonly #transport: Transport;
  readonly #caller: Caller;

  constructor(url: string, apiKey: string, transport: Transport, caller: Caller) {
    this.#apiKey = apiKey;
    this.#transport = transport;
    this.#caller = caller;
    this.#url = url.replace(/\/+$/, "") + REQUEST_PATH;
    this.name = `the token issuer at ${url.split("/")[2]}`;
  }

  /** Returns a name for the API key that may be stored. Throws if there is no key to send. */
  account(): Uint8Array {
    if (!this.#apiKey) {
      throw new TokenError("fetching tokens needs an API key: pass it to createFetch as `apiKey`");
    }
    if (!/^[\w.~+/-]{1,512}=*$/.test(this.#apiKey)) {
      throw new TokenError("the API key holds a character that no API key has");
    }
    return sha256(utf8(`${this.#url} ${this.#apiKey}`));
  }

  /** Returns at least one verified token, but perhaps fewer than were asked for. */
  async issue(key: TokenKey, pending: readonly Pending[]): Promise<Uint8Array[]> {
    const [status, body] = await this.#post(prefixed(join(pending.map((one) => one.request))));
    if (status === 401) throw new TokenError(`${this.name} does not accept this API key`);
    if (status === 429 && problemIn(body).code === QUOTA_EXHAUSTED) throw quotaExhausted();
    if (status !== 200 && status !== 206) {
      throw new TokenError(`${this.name} answered with status ${status}`);
    }
    const tokens: Uint8Array[] = [];
    try {
      const signatures = signaturesIn(body, pending.length);
      await inSlices(pending, (one, place) => {
        if (signatures[place]) tokens.push(finalizeToken(key, one, signatures[place]));
      });
    } catch (error) {
      throw new TokenError(`the answer of ${this.name} is unusable: ${reason(error)}`);
    }
    if (!tokens.length) throw new TokenError(`${this.name} refused every request in the batch`);
    return tokens;
  }

  async #post(body: Uint8Array): Promise<[number, Uint8Array]> {
    const headers = {
      authorization: `Bearer ${this.#apiKey}`,
      "content-type": REQUEST_TYPE,
      accept: RESPONSE_TYPE,
      "accept-encoding": "identity",
    };
    const deadline = Deadline.in(ISSUER_TIMEOUT, this.#caller);
    const explain = () => new TokenError(`${this.name} did not answer`);
    try {
      const reply = await send(
        this.#transport,
        { url: this.#url, headers, body },
        deadline,
        explain,
      );
      return [reply.status, await readPast(reply, MAX_BATCH_SIZE, deadline)];
    } catch (error) {
      if (!(error instanceof Timeout)) throw error;
      throw new TokenError(`${this.name} did not answer within ${ISSUER_TIMEOUT} seconds`);
    } finally {
      this.#transport.expireIdle();
    }
  }
}

export function quotaExhausted(): QuotaExhausted {
  return new QuotaExhausted("this account has used up its quota of tokens");
}

/** Reads a generic batch: a blind signature for each request, or nothing where it was refused. */
export function signaturesIn(data: Uint8Array, count: number): (Uint8Array | undefined)[] {
  const body = data.subarray(1 << ((data[0] ?? 0) >> 6));
  if (!equal(prefixed(body), data)) throw new FormatError("the batch's length is wrong");
  const signatures = [];
  let offset = 0;
  while (offset < body.length) {
    if (toHex(body.subarray(offset, offset + 3)) === `01${TOKEN_TYPE}`) {
      offset += 3 + SIGNATURE_SIZE;
      signatures.push(body.subarray(offset - SIGNATURE_SIZE, offset));
    } else if (body[offset] === 0) {
      offset++;
      signatures.push(undefined);
    } else break;
  }
  if (offset !== body.length || signatures.length !== count) {
    throw new FormatError("the batch does not hold one answer of type 2 for each request");
  }
  return signatures;
}
