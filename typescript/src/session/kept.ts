/** The draws of calls that failed at no cost, for an app that sends the same content again. */

import { digest, utf8 } from "../formats/bytes.ts";
import { MAX_KEPT } from "../generated/session.ts";
import type { Call } from "../minimal/index.ts";
import type { Upload } from "../minimal/json.ts";
import type { Candidates } from "./roster.ts";

/** The draw of a call that was excused, and what it took of the prompt's purse. */
export interface Kept {
  readonly name: string;
  readonly spent: number;
  readonly among: Candidates;
}

export class KeptDraws {
  readonly #draws = new Map<string, Kept[]>();
  readonly #sizes = new Map<number, number>(); // Counts the contents, so that few calls need hashing.

  take(call: Call, body: Uint8Array): Kept | undefined {
    const content = contentOf(call, body);
    if (!this.#sizes.has(content.length)) return undefined;
    const key = keyOf(call, content);
    const draws = this.#draws.get(key);
    if (draws?.length === 1) this.#forget(key);
    return draws?.pop();
  }

  put(call: Call, body: Uint8Array, kept: Kept): void {
    const content = contentOf(call, body);
    const key = keyOf(call, content);
    const draws = this.#draws.get(key) ?? [];
    if (!draws.length) this.#count(content.length, 1);
    this.#draws.set(key, [...draws, kept]);
    if (this.#draws.size > MAX_KEPT) this.#forget(this.#draws.keys().next().value!);
  }

  #forget(key: string): void {
    this.#draws.delete(key);
    this.#count(parseInt(key), -1);
  }

  #count(size: number, change: number): void {
    const count = (this.#sizes.get(size) ?? 0) + change;
    if (count) this.#sizes.set(size, count);
    else this.#sizes.delete(size);
  }
}

/** A form gets a new boundary each time that an SDK sends it, so its file stands for it. */
function contentOf(call: Call, body: Uint8Array): Uint8Array {
  return (call.asked("file") as Partial<Upload> | null)?.content ?? body;
}

function keyOf(call: Call, content: Uint8Array): string {
  return `${content.length} ${call.path} ${digest(utf8(call.model))} ${digest(content)}`;
}
