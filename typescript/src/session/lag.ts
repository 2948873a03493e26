/** Tells a slow model from a relay that stalls an answer until the app gives up. */

import type { Mode } from "../cover/unshaper.ts";
import { FRAME } from "../generated/cover.ts";
import { BEAT, STALLED, UPLINK } from "../generated/session.ts";
import { monotonic } from "../io/deadline.ts";

/** Measures the waiting that no frames account for. A live gateway sends one on every beat. */
export class Lag {
  readonly #beat: number;
  #settled: number;
  #since: number | undefined;

  /** Sending `sent` bytes at a modest pace is nobody's fault. */
  constructor(sent: number, mode: Mode) {
    this.#beat = BEAT[mode];
    this.#settled = -sent / UPLINK;
  }

  get stalled(): boolean {
    return this.#seconds() > STALLED + this.#beat;
  }

  wait(): this {
    this.#since = monotonic();
    return this;
  }

  /** Ends a wait. A burst pays for the wait before it, but buys no silence after it. */
  got(size: number): void {
    this.#settled = Math.max(this.#seconds() - (2 * this.#beat * size) / FRAME, 0);
    this.#since = undefined;
  }

  #seconds(): number {
    return this.#settled + (this.#since === undefined ? 0 : monotonic() - this.#since);
  }
}
