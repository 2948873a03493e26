/** Binary HTTP (RFC 9292): the request that is sealed, and the response that is opened. */

import { type BHttpEvent, BHttpStreamDecoder, encodeVli } from "bhttp-ts";

import { FormatError, TooLarge, Truncated } from "../errors.ts";
import { utf8 } from "../formats/bytes.ts";
import { MAX_CHUNK, MAX_HEAD } from "../generated/ohttp.ts";
import { AUTHORITY } from "../generated/protocol.ts";
import { join } from "./buffers.ts";

export type Fields = readonly (readonly [string, string])[];

/** Puts a varint of its length before `data`. */
export function prefixed(data: Uint8Array): Uint8Array {
  return join([encodeVli(data.length), data]);
}

/**
 * Returns the parts of a known-length request, to the end of its empty trailer section.
 * The library's encoder would sort the fields, and so tell this client from the others.
 */
export function requestParts(
  method: string,
  path: string,
  fields: Fields,
  content: Uint8Array,
): Uint8Array[] {
  const strings = (texts: readonly string[]) => join(texts.map(utf8).map(prefixed));
  const control = strings([method, "https", AUTHORITY, path]);
  const [zero, section] = [Uint8Array.of(0), prefixed(strings(fields.flat()))];
  return [zero, control, section, encodeVli(content.length), content, zero];
}

export interface ResponseHead {
  readonly status: number;
  readonly headers: Headers;
}

/** Reads a response as it arrives. It is valid only after `finish`. */
export class ResponseDecoder {
  head: ResponseHead | undefined;
  readonly #decoder = new BHttpStreamDecoder({ maxMetadataSize: MAX_HEAD });
  #size = 0;
  readonly #limit: number;

  constructor(limit: number) {
    this.#limit = limit;
  }

  /** Returns the content in `data`. */
  feed(data: Uint8Array): Uint8Array {
    try {
      // In steps: the library makes objects for each chunk, and a forger's can be one byte long.
      const content = [];
      for (let at = 0; at < data.length; at += MAX_CHUNK) {
        content.push(this.#take(this.#decoder.push(data.subarray(at, at + MAX_CHUNK))));
      }
      return join(content);
    } catch (error) {
      // The library's message can quote what came.
      throw error instanceof FormatError ? error : new FormatError("the answer is not Binary HTTP");
    }
  }

  finish(): void {
    try {
      this.#take(this.#decoder.end());
    } catch {
      throw new Truncated("the Binary HTTP message ends early");
    }
  }

  #take(events: readonly BHttpEvent[]): Uint8Array {
    const content = [];
    for (const event of events) {
      if (event.type === "request-preamble") throw new FormatError("the answer is a request");
      if (event.type === "response-preamble") this.head = event;
      if (event.type === "content") content.push(event.data);
    }
    const joined = join(content);
    if ((this.#size += joined.length) > this.#limit) {
      throw new TooLarge(`the content is longer than ${this.#limit} bytes`);
    }
    return joined;
  }
}
