/** Takes the cover off a response, if it has any, and holds back its closing event. */

import { Holdback } from "../cover/holdback.ts";
import { type AnswerHead, Unshaper } from "../cover/unshaper.ts";
import { FormatError } from "../errors.ts";
import { CODING } from "../generated/cover.ts";
import { QUEUE_FIELD } from "../generated/protocol.ts";
import type { ResponseHead } from "../ohttp/bhttp.ts";
import { EMPTY } from "../ohttp/buffers.ts";
import { wholeNumber } from "./relay-errors.ts";
import type { SealedResponse } from "./sealed-response.ts";

export class Uncover {
  head: (AnswerHead & { readonly queue?: number | undefined }) | undefined;
  /** Set once the gateway has taken the request on, and so spent its token. */
  unshaper: Unshaper | undefined;
  #holdback: Holdback | undefined;
  readonly #path: string;
  readonly #sealed: SealedResponse;

  constructor(path: string, sealed: SealedResponse) {
    this.#path = path;
    this.#sealed = sealed;
  }

  /** Returns the data in `content` that the app may have now. */
  feed(content: Uint8Array): Uint8Array {
    if (!this.head && !this.unshaper && this.#sealed.head) this.#begin(this.#sealed.head);
    return this.unshaper ? this.#offer(this.unshaper.feed(content), this.unshaper.ended) : content;
  }

  /** Returns the rest once the final chunk has opened, or throws if the answer is not whole. */
  finish(): Uint8Array {
    this.unshaper?.finish();
    return this.#holdback?.rest() ?? EMPTY;
  }

  /** After a fault, returns the data before it, but none that calls the answer whole. */
  salvage(): Uint8Array {
    return this.unshaper ? this.#offer(this.unshaper.salvage(), true) : EMPTY;
  }

  #begin({ status, headers }: ResponseHead): void {
    const coding = headers.get("content-encoding");
    if (coding === CODING) this.unshaper = new Unshaper();
    else if (coding !== null)
      throw new FormatError("the node's answer has an unknown content coding");
    else {
      this.head = {
        status,
        contentType: headers.get("content-type") ?? "",
        code: this.#sealed.code,
        retryAfter: wholeNumber(headers.get("retry-after")),
        queue: wholeNumber(headers.get(QUEUE_FIELD)),
      };
    }
  }

  #offer(data: Uint8Array, last: boolean): Uint8Array {
    this.head = this.unshaper?.head;
    if (!this.head || !data.length) return EMPTY;
    this.#holdback ??= new Holdback(this.#path, this.head.contentType);
    return last ? this.#holdback.feedLast(data) : this.#holdback.feed(data);
  }
}
