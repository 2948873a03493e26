/** Makes events out of the coded records of docs/traffic-shape.md. */

import { FormatError, TooLarge } from "../errors.ts";
import { view } from "../formats/bytes.ts";
import {
  COPY,
  DATA,
  ENVELOPE,
  MAX_COPIES,
  MAX_ENVELOPE,
  MAX_TEXTS,
  SHORT_TEXT,
  STAMP,
  STAMP_HOLE,
  TEXT,
  TEXT_HOLE,
} from "../generated/cover.ts";
import { EMPTY, join } from "../ohttp/buffers.ts";

export class Decoder {
  #envelope = EMPTY;
  #stamp = EMPTY;
  #texts = EMPTY; // Grows by doubling, and is filled up to `#size`.
  #size = 0;
  #copied = 0;

  /** Returns the data that a record stands for. */
  decode(type: number, payload: Uint8Array): Uint8Array {
    if (type >= SHORT_TEXT || type === TEXT) {
      this.#remember(payload.subarray(0, MAX_TEXTS - this.#size));
      return fill(fill(this.#envelope, STAMP_HOLE, this.#stamp, 1), TEXT_HOLE, payload, 2);
    }
    if (type === DATA) return payload;
    if (type === COPY) return this.#copy(payload);
    if (type >= STAMP) this.#stamp = digits(payload, type - STAMP);
    else if (type === ENVELOPE) this.#changeEnvelope(payload);
    else throw new FormatError("a covered answer has a record of an unexpected type");
    return EMPTY;
  }

  #remember(text: Uint8Array): void {
    const size = this.#size + text.length;
    if (size > this.#texts.length) this.#texts = join([this.#texts, new Uint8Array(size)]);
    this.#texts.set(text, this.#size);
    this.#size = size;
  }

  #changeEnvelope(payload: Uint8Array): void {
    if (payload.length < 4) throw new FormatError("a covered answer's envelope is cut short");
    const [old, fixed] = [this.#envelope, view(payload)];
    const [start, end] = [fixed.getUint16(0), fixed.getUint16(2)];
    if (start + end > old.length) {
      throw new FormatError("a covered answer keeps more of an envelope than there is");
    }
    const tail = old.subarray(old.length - end);
    this.#envelope = join([old.subarray(0, start), payload.subarray(4), tail]);
    if (this.#envelope.length > MAX_ENVELOPE) {
      throw new TooLarge(`a covered answer has an envelope over ${MAX_ENVELOPE} bytes`);
    }
  }

  #copy(payload: Uint8Array): Uint8Array {
    if (payload.length !== 8) {
      throw new FormatError("a covered answer's copy is not a start and a length");
    }
    const [start, size] = [view(payload).getUint32(0), view(payload).getUint32(4)];
    if (start + size > this.#size) {
      throw new FormatError("a covered answer copies text that has not come");
    }
    this.#copied += size;
    if (this.#copied > MAX_COPIES * this.#size) {
      throw new TooLarge(`a covered answer copies its text over ${MAX_COPIES} times`);
    }
    return this.#texts.slice(start, start + size);
  }
}

/** Puts `value` in place of the first `count` holes. */
function fill(envelope: Uint8Array, hole: number, value: Uint8Array, count: number): Uint8Array {
  const parts = [];
  let start = 0;
  for (let at; count-- && (at = envelope.indexOf(hole, start)) >= 0; start = at + 1) {
    parts.push(envelope.subarray(start, at), value);
  }
  return start ? join([...parts, envelope.subarray(start)]) : envelope;
}

/** Returns the first `count` hex digits of `packed`, in ASCII. */
function digits(packed: Uint8Array, count: number): Uint8Array {
  return Uint8Array.from({ length: count }, (_, place) => {
    const digit = ((packed[place >> 1] ?? 0) >> (place & 1 ? 0 : 4)) & 15;
    return digit.toString(16).charCodeAt(0);
  });
}
