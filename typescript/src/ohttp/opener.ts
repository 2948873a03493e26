/**
 * Takes a sealed response apart as it arrives (draft-ietf-ohai-chunked-ohttp-08).
 *
 *     nonce | (length | ciphertext)* | 0 | ciphertext with the AAD "final"
 *
 * The last ciphertext has no length: it runs to the end of the outer body.
 */

import type { ChunkedResponseContext } from "ohttp-ts";

import { DecryptionError, TooLarge, Truncated } from "../errors.ts";
import { MAX_CHUNK, TAG_SIZE } from "../generated/ohttp.ts";
import { EMPTY, join } from "./buffers.ts";

export interface Opener {
  /** Adds to `opened` the plaintext that `data` completes, even if it then throws. */
  feed(data: Uint8Array, opened: Uint8Array[]): Promise<void>;
  /** Returns the rest of the plaintext. Call it at the clean end of the outer body. */
  finish(): Promise<Uint8Array>;
}

function doesNotOpen(): never {
  throw new DecryptionError("the sealed message does not open: it was changed or cut");
}

export class ChunkedOpener implements Opener {
  #context: ChunkedResponseContext | undefined;
  #pending = EMPTY; // Less than the nonce or one chunk, or else the final chunk so far.
  #final = false;
  readonly #nonceSize: number;
  readonly #start: (nonce: Uint8Array) => Promise<ChunkedResponseContext>;

  constructor(nonceSize: number, start: (nonce: Uint8Array) => Promise<ChunkedResponseContext>) {
    this.#nonceSize = nonceSize;
    this.#start = start;
  }

  async feed(piece: Uint8Array, opened: Uint8Array[]): Promise<void> {
    const data = (this.#pending = join([this.#pending, piece]));
    let offset = 0;
    if (!this.#context) {
      if (data.length < this.#nonceSize) return;
      this.#context = await this.#start(data.slice(0, (offset = this.#nonceSize)));
    }
    for (let first; !this.#final && (first = data[offset]) !== undefined;) {
      const start = offset + (1 << (first >> 6));
      if (start > data.length) break;
      let length = first & 63;
      while (++offset < start) length = length * 256 + (data[offset] ?? 0);
      this.#final = !length;
      if (this.#final) break;
      if (length <= TAG_SIZE) throw new DecryptionError("a chunk before the final one is empty");
      checkSize(length);
      if (start + length > data.length) {
        offset -= 1 << (first >> 6);
        break;
      }
      offset += length;
      opened.push(await this.#context.openChunk(data.subarray(start, offset)).catch(doesNotOpen));
    }
    this.#pending = data.subarray(offset);
    if (this.#final) checkSize(this.#pending.length);
  }

  async finish(): Promise<Uint8Array> {
    if (!this.#context || !this.#final || this.#pending.length < TAG_SIZE) {
      throw new Truncated("the sealed message ends early");
    }
    return this.#context.openFinalChunk(this.#pending).catch(doesNotOpen);
  }
}

function checkSize(sealed: number): void {
  if (sealed > MAX_CHUNK + TAG_SIZE) throw new TooLarge(`a chunk holds over ${MAX_CHUNK} bytes`);
}

/** Opens a response of RFC 9458, which is one ciphertext. */
export class WholeOpener implements Opener {
  readonly #pieces: Uint8Array[] = [];
  #size = 0;
  readonly #limit: number;
  readonly #open: (sealed: Uint8Array) => Promise<Uint8Array>;

  constructor(limit: number, open: (sealed: Uint8Array) => Promise<Uint8Array>) {
    this.#limit = limit;
    this.#open = open;
  }

  feed(data: Uint8Array): Promise<void> {
    if ((this.#size += data.length) > this.#limit) {
      return Promise.reject(new TooLarge(`the sealed message is longer than ${this.#limit} bytes`));
    }
    this.#pieces.push(data);
    return Promise.resolve();
  }

  finish(): Promise<Uint8Array> {
    return this.#open(join(this.#pieces)).catch(doesNotOpen);
  }
}
