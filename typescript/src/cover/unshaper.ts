/** The client's side of cover: the answer, out of its records. */

import { FormatError, TooLarge, Truncated } from "../errors.ts";
import { view } from "../formats/bytes.ts";
import {
  ABORT,
  CLOSING,
  DATA,
  END,
  HEAD,
  MAX_ANSWER,
  MAX_CLOSING,
  MAX_CONTENT_TYPE,
  SHORT_TEXT,
  STAMP,
} from "../generated/cover.ts";
import { EMPTY, join } from "../ohttp/buffers.ts";
import { Decoder } from "./decoder.ts";

const FIELD_VALUE = /^(?![ \t])[^\0\r\n]*(?<![ \t])$/;

/** Data leaves as it comes, at a steady rate, or else when the answer is whole. */
export type Mode = "stream" | "hold";

/** The real head of an answer. */
export interface AnswerHead {
  readonly status: number;
  readonly contentType: string;
  readonly retryAfter: number | undefined;
  /** On the gateway's own errors. */
  readonly code: string | undefined;
}

export class Unshaper {
  head: AnswerHead | undefined;
  /** The model has ended. */
  closing = false;
  /** Only filler is left. */
  ended = false;
  #aborted = false;
  #pending = EMPTY;
  #data: Uint8Array[] = []; // Not yet returned.
  #last: Uint8Array[] = []; // What has followed CLOSING.
  #room: number = MAX_ANSWER;
  #closingRoom: number = MAX_CLOSING;
  readonly #decoder = new Decoder();

  /** Returns the data in `content`. After it has thrown, only `salvage` may be called. */
  feed(content: Uint8Array): Uint8Array {
    content = join([this.#pending, content]);
    this.#pending = EMPTY;
    let offset = 0;
    for (;;) {
      while (content[offset] === 0) offset++;
      const type = content[offset];
      if (type === undefined) break;
      let [start, length] = [offset + 1, type - SHORT_TEXT];
      if (type < STAMP) {
        length = ((content[start] ?? 0) << 8) | (content[start + 1] ?? 0);
        start += 2;
      } else if (type < SHORT_TEXT) length = (type - STAMP + 1) >> 1;
      if (start + length > content.length) break;
      offset = start + length;
      this.#record(type, content.subarray(start, offset));
    }
    this.#pending = content.subarray(offset);
    return join(this.#data.splice(0));
  }

  /** After a fault here or below, returns the data before it, even of an unfinished record. */
  salvage(): Uint8Array {
    const [data, cut] = [[...this.#data.splice(0), ...this.#last.splice(0)], this.#pending];
    this.#pending = EMPTY;
    const withData = cut[0] === DATA || cut[0] === END || cut[0] === ABORT;
    return join(this.head && !this.ended && withData ? [...data, cut.subarray(3)] : data);
  }

  /** Throws unless the answer is whole. Call it when the Binary HTTP response has ended. */
  finish(): void {
    if (this.#aborted)
      throw new Truncated("the model server broke off before the answer was whole");
    if (!this.ended || this.#pending.length) throw new Truncated("the covered answer ends early");
  }

  #record(type: number, payload: Uint8Array): void {
    if (this.ended) throw new FormatError("a covered answer goes on after its last record");
    if (!this.head && type === HEAD) {
      this.head = decodeHead(payload);
    } else if (!this.head && (type !== ABORT || payload.length)) {
      throw new FormatError("a covered answer does not start with its head");
    } else if (type === END || type === ABORT) {
      this.closing = this.ended = true;
      this.#aborted = type === ABORT;
      this.#data.push(join(this.#last.splice(0)), payload);
    } else if (type === CLOSING && !this.closing && !payload.length) {
      this.closing = true;
    } else this.#keep(this.#decoder.decode(type, payload));
  }

  #keep(data: Uint8Array): void {
    if (!data.length) return;
    if ((this.#room -= data.length) < 0) {
      throw new TooLarge(`a covered answer is larger than ${MAX_ANSWER / 2 ** 20} MiB`);
    }
    if (this.closing && (this.#closingRoom -= data.length) < 0) {
      throw new TooLarge(`a covered answer closes with over ${MAX_CLOSING / 2 ** 20} MiB`);
    }
    (this.closing ? this.#last : this.#data).push(data);
  }
}

function decodeHead(payload: Uint8Array): AnswerHead {
  if (payload.length < 5) throw new FormatError("a covered answer has no status");
  const fixed = view(payload);
  const [status, retryAfter, length] = [fixed.getUint16(0), fixed.getUint16(2), fixed.getUint8(4)];
  const rest = Array.from(payload.subarray(5), (byte) => String.fromCharCode(byte)).join("");
  const [code, contentType] = [rest.slice(0, length), rest.slice(length)];
  if (code.length < length || !/^[a-z0-9_]{0,64}$/.test(code)) {
    throw new FormatError("a covered answer's code is not a short lower-case word");
  }
  if (status < 200 || status > 599) throw new FormatError("the response's status is not valid");
  if (contentType.length > MAX_CONTENT_TYPE || !FIELD_VALUE.test(contentType)) {
    throw new FormatError("a covered answer's content type is not valid");
  }
  return { status, contentType, retryAfter: retryAfter || undefined, code: code || undefined };
}
