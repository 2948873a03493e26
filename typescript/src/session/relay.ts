/**
 * Posts to a relay. Only sealed bytes come here, and nothing that it says is believed.
 *
 * A failure is either the relay's as a whole, or counts as one node's. The relay can make it look
 * like either, and gains by neither: the first keeps the draw, and the second is paid for.
 */

import { NetworkError, RelayError, Timeout, type UndersealError } from "../errors.ts";
import { CHUNKED_REQUEST, CHUNKED_RESPONSE, REQUEST, RESPONSE } from "../generated/ohttp.ts";
import { HUNG, HUNG_AT_MOST, OUTAGE, SILENCE_TIMEOUT, SLOW_UPLINK } from "../generated/session.ts";
import { type Deadline, monotonic } from "../io/deadline.ts";
import { uniform } from "../io/random.ts";
import { type OuterRequest, type Received, send, type Transport } from "../io/transport.ts";
import type { Sealed } from "../ohttp/seal.ts";
import {
  answered,
  clearError,
  explainFailure,
  KeyRejected,
  mediaType,
  NodeDown,
  RelayDown,
  Silent,
} from "./relay-errors.ts";

const WHOLE = { "content-type": REQUEST };
const CHUNKED = { "content-type": CHUNKED_REQUEST, incremental: "?1" };

/** The service's relays, used one at a time in their order. One that fails is left. */
export class Relay {
  /** Whether the last post found no relay that works. */
  down = false;
  #current = 0;
  /** The silence to allow. */
  readonly #learnt = { whole: 0, chunked: 0 };
  readonly #urls: readonly string[];
  readonly transport: Transport;

  constructor(urls: readonly string[], transport: Transport) {
    this.#urls = urls;
    this.transport = transport;
  }

  /**
   * Returns the silence after which a node counts as hung. A host chooses how long its replies take,
   * and can time the next wait. With more than a few steps, it could give each client a number.
   */
  patience(form: "whole" | "chunked" = "chunked"): number {
    return [HUNG, 2 * HUNG].find((step) => this.#learnt[form] <= step) ?? HUNG_AT_MOST;
  }

  /** Returns a sealed reply. `only` waits out a silence, since no other node could serve. */
  async post(node: string, sealed: Sealed, deadline: Deadline, only = false): Promise<Received> {
    const [errors, first] = [[] as NetworkError[], this.#current];
    this.down = false;
    for (let step = 0; step < this.#urls.length; step++) {
      const number = (first + step) % this.#urls.length;
      try {
        const reply = await this.#post(number, node, sealed, deadline, only);
        this.#current = number;
        return step ? { ...reply, resent: true } : reply;
      } catch (error) {
        if (error instanceof Silent) this.#leave(number);
        else if (error instanceof KeyRejected || !(error instanceof RelayError)) throw error;
        const blamed = await this.#blame(number, error, deadline);
        if (blamed instanceof Silent) throw blamed;
        errors.push(blamed);
      }
    }
    // A relay that works says more than one that does not, and a short wait more than none.
    const wait = (error: Error) => (error instanceof RelayDown ? (error.retryAfter ?? 0) : -1);
    const worst = errors.reduce((one, other) => (wait(other) < wait(one) ? other : one));
    this.down = worst instanceof RelayDown;
    throw worst;
  }

  /** Returns the error of a reply that broke off, or `RelayDown` if the relay is gone too. */
  async blame(error: UndersealError, deadline: Deadline): Promise<UndersealError> {
    const number = this.#current;
    if (!(error instanceof Silent || error instanceof RelayError)) return error;
    this.#leave(number);
    return this.#blame(number, error, deadline);
  }

  #leave(number: number): void {
    this.transport.expireIdle();
    this.#current = (number + 1) % this.#urls.length;
  }

  /** Asks the relay for nothing in particular, to see whether it answers at all. */
  async #blame(number: number, error: NetworkError, deadline: Deadline): Promise<NetworkError> {
    if (error instanceof RelayDown || error instanceof NodeDown) return error;
    const began = monotonic();
    let reply;
    try {
      reply = await this.#send(number, "", { headers: {} }, deadline.within(2 * HUNG));
      reply.close();
    } catch (failure) {
      if (failure instanceof RelayDown) return failure;
      if (!(failure instanceof NetworkError)) throw failure;
      if (began + HUNG > deadline.at && deadline.passed) return error;
      const status = error instanceof RelayError ? error.status : undefined;
      return new RelayDown("the relay does not answer", status);
    }
    if (reply.status === 429 || reply.status >= 500) {
      return new RelayDown(answered(reply.status, "for every node"), reply.status);
    }
    const slow = error instanceof Silent && monotonic() - began > HUNG / 2;
    return slow ? new RelayDown("the link to the relay is too slow") : error;
  }

  async #post(number: number, node: string, sealed: Sealed, deadline: Deadline, only: boolean) {
    const form = sealed.chunked ? "chunked" : "whole";
    const [headers, expected] = sealed.chunked ? [CHUNKED, CHUNKED_RESPONSE] : [WHOLE, RESPONSE];
    const [began, patience, upload] = [monotonic(), this.patience(form), uploadTime(sealed)];
    const limit = deadline.within((only ? SILENCE_TIMEOUT : patience) + upload);
    let reply;
    try {
      reply = await this.#send(number, node, { headers, body: sealed.bytes }, limit);
    } catch (error) {
      if (!(error instanceof Timeout) || deadline.passed) throw error;
      this.#learnt[form] = 2 * patience;
      throw new Silent(node);
    }
    if (reply.status !== 200 || mediaType(reply) !== expected) {
      throw await clearError(node, reply, headers["content-type"], limit);
    }
    // A challenge's pace says what to expect of a prompt, but not the reverse.
    if (!upload) this.#learnt[form] = this.#learnt.chunked = 3 * (monotonic() - began);
    return reply;
  }

  #send(number: number, node: string, request: Omit<OuterRequest, "url">, deadline: Deadline) {
    const url = `${this.#urls[number]?.replace(/\/+$/, "")}/${node}`;
    return send(this.transport, { url, ...request }, deadline, explainFailure);
  }
}

/** Returns the whole seconds that a slow link takes to send a request. */
export function uploadTime(sealed: Sealed): number {
  return Math.floor(sealed.bytes.length / SLOW_UPLINK);
}

/** Repeats `attempt` while the relay is down, or for as long as it asks us to wait. */
export async function patiently<T>(
  attempt: () => Promise<T>,
  deadline: Deadline,
  outage: number = OUTAGE,
): Promise<T> {
  let [giveUp, last] = [Infinity, undefined as RelayDown | undefined];
  for (let pause = 0.1; ; pause = Math.min(2 * pause, 0.8)) {
    try {
      return await attempt();
    } catch (error) {
      if (error instanceof Timeout && last && deadline.passed) throw last;
      if (!(error instanceof RelayDown)) throw error;
      last = error;
    }
    const now = monotonic();
    giveUp = last.retryAfter === undefined ? Math.min(giveUp, now + outage) : Infinity;
    // At random, or all who were turned away would come back together.
    const wait = (last.retryAfter ?? 0) + uniform(pause, 2 * pause);
    if (now + wait >= Math.min(deadline.at, giveUp)) throw last;
    await deadline.sleep(wait);
  }
}
