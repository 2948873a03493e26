/** Time, in seconds, and the end of a wait. */

import { Timeout } from "../errors.ts";
import type { Moment } from "../generated/records.ts";

export const LONG_AGO = -Infinity;
const LONGEST_TIMER = 86400; // A timer of over 24 days fires at once.
const GRACE = 0.02;

export function monotonic(): number {
  return performance.now() / 1000;
}

export function posixTime(): number {
  return Math.floor(Date.now() / 1000);
}

export function moment(): Moment {
  return { monotonic: monotonic(), wall: Date.now() / 1000 };
}

export interface Caller {
  /** Ends each wait with its reason. */
  readonly signal?: AbortSignal | undefined;
  /** Nobody waits for this work, so it must not keep a program running. */
  readonly background?: boolean;
}

/** When a caller stops waiting. */
export class Deadline {
  #at: number;
  readonly #waits = new Set<() => void>();
  readonly caller: Caller;

  constructor(at: number, caller: Caller = {}) {
    this.caller = caller;
    this.#at = at;
  }

  static in(seconds: number, caller?: Caller): Deadline {
    return new Deadline(monotonic() + seconds, caller);
  }

  get at(): number {
    return this.#at;
  }

  get passed(): boolean {
    return monotonic() >= this.#at;
  }

  /** Returns a deadline that is no later than this one, or than `seconds` from now. */
  within(seconds: number): Deadline {
    return new Deadline(Math.min(this.#at, monotonic() + seconds), this.caller);
  }

  /** Moves this deadline, for the waits under way too. */
  moveTo(at: number): void {
    this.#at = at;
    for (const arm of this.#waits) arm();
  }

  /** Waits for `work`, but for `most` seconds at most. It does not stop the work. */
  async race<T>(work: Promise<T>, late: string, most = Infinity): Promise<T> {
    const result = await this.#wait(work, monotonic() + most);
    if (!result) throw new Timeout(late);
    return result.value;
  }

  /** Only the caller's signal ends this early. */
  async sleep(seconds: number): Promise<void> {
    await Deadline.in(seconds, this.caller).#wait(new Promise(() => undefined), Infinity);
  }

  #wait<T>(work: Promise<T>, limit: number): Promise<{ value: T } | undefined> {
    const { signal, background } = this.caller;
    return new Promise((resolve, reject: (reason: unknown) => void) => {
      let timer: ReturnType<typeof setTimeout> | undefined;
      const left = () => Math.min(this.#at, limit) - monotonic();
      const set = (then: () => void, seconds: number) => {
        clearTimeout(timer);
        timer = setTimeout(then, Math.ceil(1000 * Math.min(seconds, LONGEST_TIMER)));
        if (background) (timer as { unref?: () => void }).unref?.();
      };
      const ending =
        <V>(settle: (value: V) => void) =>
        (value: V) => {
          clearTimeout(timer);
          this.#waits.delete(arm);
          signal?.removeEventListener("abort", abort);
          settle(value);
        };
      const abort = () => ending(reject)(reasonOf(signal));
      // After a busy spell, timers run before the bytes that came meanwhile are read.
      const due = () => (left() > 0 ? arm() : set(() => ending(resolve)(undefined), GRACE));
      const arm = () => set(due, Math.max(left(), 0));
      work.then((value) => ending(resolve)({ value }), ending(reject));
      if (signal?.aborted) return abort();
      signal?.addEventListener("abort", abort);
      this.#waits.add(arm);
      arm();
    });
  }
}

/** React Native's signals have no reason. */
export function reasonOf(signal: AbortSignal | undefined): unknown {
  return signal?.reason ?? Object.assign(new Error("the call was aborted"), { name: "AbortError" });
}
