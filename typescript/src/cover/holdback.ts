/** Decides which bytes of an answer the app may have before the answer is known to be whole. */

import { CLOSING_EVENTS, SEPARATORS } from "../generated/cover.ts";
import { EMPTY, join } from "../ohttp/buffers.ts";

const LINE_FEED = 10;

/**
 * Gives out a stream's whole events, and keeps the closing one until `rest`. An SDK takes the answer
 * for whole when it reads that event and hangs up, so it would miss a later fault.
 */
export class Holdback {
  #held: Uint8Array[] = [];
  /** The line feeds that end an event, or 0 for an answer that is no stream. */
  readonly #feeds: number;
  readonly #ends: readonly string[];

  constructor(path: string, contentType: string) {
    this.#feeds = new Map<string, string>(Object.entries(SEPARATORS)).get(contentType)?.length ?? 0;
    this.#ends = (CLOSING_EVENTS as Record<string, readonly string[]>)[path] ?? [];
  }

  /** Takes data that cannot hold the closing event. */
  feed(data: Uint8Array): Uint8Array {
    if (!this.#feeds) return data;
    const before = this.#held.at(-1)?.at(-1);
    this.#held.push(data);
    for (let at = data.length - 1; at >= 0; at--) {
      if (this.#endsEvent(data, at, before)) return this.#release(data.length - at - 1);
    }
    return EMPTY;
  }

  /** Takes the data after which no more will come. Only this is parsed. */
  feedLast(data: Uint8Array): Uint8Array {
    const held = join([...this.#held, data]);
    this.#held = [held];
    let end = 0;
    if (this.#feeds) {
      for (let at = 0; at < held.length; at++) {
        if (!this.#endsEvent(held, at)) continue;
        if (this.#mayClose(new TextDecoder().decode(held.subarray(end, at)))) break;
        end = at + 1;
      }
    } else {
      let last = held.length - 1;
      while (held[last] === LINE_FEED) last--;
      end = held.subarray(0, last + 1).lastIndexOf(LINE_FEED) + 1;
    }
    return this.#release(held.length - end);
  }

  /** Returns all that was held, once the answer is whole. */
  rest(): Uint8Array {
    return this.#release(0);
  }

  #endsEvent(data: Uint8Array, at: number, before?: number): boolean {
    return data[at] === LINE_FEED && (this.#feeds === 1 || (data[at - 1] ?? before) === LINE_FEED);
  }

  /** The gateway writes each event's data on one line. What cannot be read waits too. */
  #mayClose(event: string): boolean {
    const payload = this.#feeds === 1 ? event : /(?:^|\n)data: ?([^\n]*)/.exec(event)?.[1];
    if (!payload) return false;
    try {
      const { type, done } = JSON.parse(payload) as { type?: unknown; done?: unknown };
      return this.#ends.includes(JSON.stringify(type)) || (this.#feeds === 1 && done === true);
    } catch {
      return true; // This is how `[DONE]` waits.
    }
  }

  #release(kept: number): Uint8Array {
    const held = join(this.#held);
    this.#held = kept ? [held.subarray(held.length - kept)] : [];
    return held.subarray(0, held.length - kept);
  }
}
