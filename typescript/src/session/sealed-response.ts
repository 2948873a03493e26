/** The response inside a sealed reply. Reading it to the end takes the final chunk. */

import { FormatError, NetworkError } from "../errors.ts";
import { Code, ERROR_FIELD } from "../generated/protocol.ts";
import type { Deadline } from "../io/deadline.ts";
import type { Received } from "../io/transport.ts";
import { ResponseDecoder, type ResponseHead } from "../ohttp/bhttp.ts";
import { join } from "../ohttp/buffers.ts";
import type { Opener } from "../ohttp/opener.ts";
import type { Sealed } from "../ohttp/seal.ts";
import { NodeDown } from "./relay-errors.ts";

export class SealedResponse {
  done = false;
  /** Bytes that came since any last opened. Anyone could have made them. */
  unopened = 0;
  #fault: FormatError | undefined;
  readonly #opener: Opener;
  readonly #decoder: ResponseDecoder;
  readonly #reply: Received;

  constructor(reply: Received, request: Sealed, limit: number) {
    this.#reply = reply;
    this.#opener = request.opener();
    this.#decoder = new ResponseDecoder(limit);
  }

  get head(): ResponseHead | undefined {
    return this.#decoder.head;
  }

  /** The code of the gateway's own refusal, where that comes without cover. */
  get code(): string | undefined {
    return this.head?.headers.get(ERROR_FIELD) ?? undefined;
  }

  /**
   * Returns the content in the next piece from the relay, which may be none. What comes before a
   * fault in that piece is returned, and the next call throws the fault.
   */
  async read(deadline: Deadline): Promise<Uint8Array> {
    if (this.#fault) throw this.#fault;
    const piece = await this.#reply.read(deadline);
    const [opened, content]: [Uint8Array[], Uint8Array[]] = [[], []];
    const keep = (error: unknown) => {
      if (!(error instanceof FormatError)) throw error;
      return (this.#fault = error);
    };
    const opening = piece
      ? this.#opener.feed(piece, opened)
      : this.#opener.finish().then((last) => void opened.push(last));
    const broken = await opening.catch(keep);
    this.unopened = opened.length ? 0 : this.unopened + (piece?.length ?? 0);
    try {
      for (const plaintext of opened) content.push(this.#decoder.feed(plaintext));
      // Only the final chunk can tell Binary HTTP's valid truncation from a cut.
      if (!piece && !broken) {
        this.#decoder.finish();
        this.done = true;
      }
    } catch (error) {
      keep(error);
    }
    return join(content);
  }

  /** Returns all the content, whatever the status. */
  async drain(deadline: Deadline): Promise<Uint8Array> {
    const content = [];
    try {
      while (!this.done) content.push(await this.read(deadline));
    } finally {
      this.close();
    }
    return join(content);
  }

  async readAll(what: string, deadline: Deadline): Promise<Uint8Array> {
    const [content, status] = [await this.drain(deadline), this.head?.status];
    if (this.code === Code.DRAINING) {
      throw new NodeDown(`${what} did not come: the node is stopping`, status);
    }
    if (status === 200) return content;
    throw new NetworkError(`the request for ${what} was refused with status ${status}`);
  }

  close(): void {
    this.#reply.close();
  }
}
