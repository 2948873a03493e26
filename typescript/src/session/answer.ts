/**
 * A node's answer as the app reads it. It gives what was authenticated before a fault, and then
 * throws the fault. It reads ahead of the app, so a short answer ends even if nobody reads it.
 */

import type { Ending } from "../choice/rules.ts";
import { Timeout, Truncated, UndersealError } from "../errors.ts";
import { LINGER, LONGEST_ERROR, SLOWEST_LINK, TLS_RECORD } from "../generated/session.ts";
import { Deadline, monotonic } from "../io/deadline.ts";
import { join } from "../ohttp/buffers.ts";
import type { VerifiedNode } from "../verify/index.ts";
import type { Lag } from "./lag.ts";
import { Silent } from "./relay-errors.ts";
import type { SealedResponse } from "./sealed-response.ts";
import { Uncover } from "./uncover.ts";

export class NodeAnswer {
  /** What became of it, as far as is known. */
  ending: Ending = "excused";
  readonly #uncover: Uncover;
  #deadline = new Deadline(0);
  #unread: Uint8Array[] = [];
  #unreadSize = 0;
  #fault: { error: unknown } | undefined;
  #over = false; // The connection is no longer in use.
  #left = false; // The app wants no more.
  readonly #told: ((ending: Ending) => void)[] = [];
  #waiting: (() => void)[] = [];
  readonly node: VerifiedNode;
  readonly #sealed: SealedResponse;
  readonly #lag: Lag;
  readonly #timeout: number;

  constructor(node: VerifiedNode, path: string, sealed: SealedResponse, lag: Lag, timeout: number) {
    this.node = node;
    this.#sealed = sealed;
    this.#lag = lag;
    this.#timeout = timeout;
    this.#uncover = new Uncover(path, sealed);
  }

  /** Known once `start` has returned. */
  get head(): NonNullable<Uncover["head"]> {
    return this.#uncover.head!;
  }

  /** Whether the gateway took the request on, and so spent its token. */
  get accepted(): boolean {
    return this.#uncover.unshaper !== undefined;
  }

  /**
   * Reads until the status is known. The first bytes get `upload` seconds more than the others.
   * Only bytes that open end a silence. Others get the time that a slow link needs for them.
   * So does the first TLS record of a `held` answer, which comes in one burst.
   */
  async start(deadline: Deadline, patience: number, upload: number, held: boolean): Promise<void> {
    const first = monotonic() + patience + upload;
    for (let due = first; !this.#uncover.head && !this.#over;) {
      const coming = this.#sealed.unopened + (held && this.accepted ? TLS_RECORD : 0);
      this.#deadline = deadline.within(due - monotonic() + coming / SLOWEST_LINK);
      await this.#step();
      if (this.#sealed.unopened) continue;
      due = Math.max(monotonic() + patience, this.#sealed.head ? 0 : first);
    }
    if (this.#fault?.error instanceof Timeout && !deadline.passed) throw new Silent(this.node.name);
    if (this.#fault && !this.#unreadSize) throw this.#fault.error;
    this.#deadline = Deadline.in(this.#timeout);
    void this.#readAhead();
  }

  /** Reads an error to its end, so that it can wait for the app while others are tried. */
  async preload(deadline: Deadline): Promise<void> {
    this.#deadline.moveTo(deadline.at);
    while (!this.#over && !this.#full) await this.#change();
  }

  /** Has `tell` told the last word on the ending, once the connection is no longer in use. */
  whenOver(tell: (ending: Ending) => void): void {
    if (this.#over) tell(this.ending);
    else this.#told.push(tell);
  }

  /** Gives the next bytes, or nothing once the final chunk has opened. */
  async read(): Promise<Uint8Array | undefined> {
    while (!this.#unreadSize && !this.#over && !this.#left) await this.#change();
    if (this.#left) throw new Truncated("the answer was closed before it was whole");
    if (!this.#unreadSize && this.#fault) throw this.#fault.error;
    const data = this.#unreadSize ? join(this.#unread.splice(0)) : undefined;
    const wasFull = this.#full;
    this.#unreadSize = 0;
    if (wasFull) this.#wake();
    return data;
  }

  /** Hangs up, to stop the model. If it has ended, the filler is still read, to hide when. */
  close(): void {
    if (this.#left) return;
    this.#left = true;
    this.#wake();
    if (this.#over) return;
    if (this.#ended) return this.#deadline.moveTo(monotonic() + LINGER);
    this.ending = this.#lag.stalled ? "lost" : "answered";
    this.#hangUp();
  }

  get #ended(): boolean {
    return this.#uncover.unshaper?.ended ?? false;
  }

  get #full(): boolean {
    return this.#unreadSize >= LONGEST_ERROR && !this.#ended;
  }

  async #readAhead(): Promise<void> {
    while (!this.#over) {
      if (!this.#full) await this.#step();
      else await this.#change().then(() => this.#renew());
    }
  }

  /** Filler keeps the connection busy, so the app's timeout counts from the last real data. */
  #renew(): void {
    if (!this.#left) this.#deadline.moveTo(monotonic() + this.#timeout);
  }

  /** Reads one piece from the relay into `#unread`, or a fault into `#fault`. */
  async #step(): Promise<void> {
    try {
      this.#lag.wait();
      const content = await this.#sealed.read(this.#deadline);
      if (this.#over) return;
      this.#lag.got(content.length);
      this.#offer(this.#uncover.feed(content));
      if (this.#uncover.unshaper?.closing) {
        // A long answer's filler can outlast the app's timeout.
        this.#deadline.moveTo(this.#deadline.at + content.length / SLOWEST_LINK);
      }
      if (!this.#sealed.done) return;
      this.#offer(this.#uncover.finish());
      this.ending = "answered";
    } catch (error) {
      if (this.#over) return;
      if (this.#mayBeTheRelays(error)) this.ending = "lost";
      else if (this.#sealed.head) this.ending = "answered";
      this.#fault = { error };
      this.#offer(this.#uncover.salvage());
    }
    this.#hangUp();
  }

  #offer(data: Uint8Array): void {
    if (!data.length) return;
    this.#unread.push(data);
    this.#unreadSize += data.length;
    // An error is read within the time that `preload` gave it.
    if (this.head.status === 200) this.#renew();
    this.#wake();
  }

  /** Whether the relay may be to blame, and not the model or an app that changed its mind. */
  #mayBeTheRelays(error: unknown): boolean {
    if (error instanceof Timeout) return !this.#sealed.head || this.#lag.stalled;
    return error instanceof UndersealError ? !this.#sealed.done : this.#lag.stalled;
  }

  #hangUp(): void {
    this.#over = true;
    this.#sealed.close();
    for (const tell of this.#told.splice(0)) tell(this.ending);
    this.#wake();
  }

  #change(): Promise<void> {
    return new Promise((resolve) => this.#waiting.push(resolve));
  }

  #wake(): void {
    for (const resolve of this.#waiting.splice(0)) resolve();
  }
}
