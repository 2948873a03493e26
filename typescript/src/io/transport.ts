/** The plain HTTP that carries sealed bytes to the relay, and blinded tokens to the issuer. */

import { Timeout, UndersealError } from "../errors.ts";
import { text } from "../formats/bytes.ts";
import { SILENCE_TIMEOUT } from "../generated/session.ts";
import { join } from "../ohttp/buffers.ts";
import { type Deadline, reasonOf } from "./deadline.ts";

export interface OuterRequest {
  readonly url: string;
  readonly headers: Readonly<Record<string, string>>;
  /** A request without one is a GET. */
  readonly body?: Uint8Array;
}

export interface Reply {
  readonly status: number;
  /** The request may have gone out more than once. */
  readonly resent: boolean;
  header(name: string): string;
  /** Gives the next piece of the body, or nothing at its clean end. */
  read(): Promise<Uint8Array | undefined>;
}

export interface Exchange {
  readonly reply: Promise<Reply>;
  /** Hangs up, unless the reply was read to its end. */
  close(): void;
}

export interface Transport {
  send(request: OuterRequest, background: boolean): Exchange;
  /** Drops the connections that are not in use. */
  expireIdle(): void;
}

/** No connection could be made. Waiting does not mend a `lasting` cause, such as a certificate. */
export class CannotConnect extends Error {
  readonly lasting: boolean;

  constructor(message: string, lasting: boolean) {
    super(message);
    this.lasting = lasting;
  }
}

/** A reply whose every wait is bounded, and whose every failure is one of ours. */
export interface Received extends Omit<Reply, "read"> {
  read(deadline: Deadline): Promise<Uint8Array | undefined>;
  close(): void;
}

const LATE = "no answer came through the relay in time";

/** Sends a request. `explain` makes an error out of whatever the transport throws. */
export async function send(
  transport: Transport,
  request: OuterRequest,
  deadline: Deadline,
  explain: (failure: unknown) => UndersealError,
): Promise<Received> {
  const { signal, background = false } = deadline.caller;
  if (signal?.aborted) throw reasonOf(signal);
  const exchange = transport.send(request, background);
  const close = () => exchange.close();
  const explained = (failure: unknown) => {
    throw failure instanceof UndersealError ? failure : explain(failure);
  };
  try {
    const reply = await deadline.race(exchange.reply.catch(explained), LATE);
    const read = async (until: Deadline) => {
      if (until.passed) throw new Timeout(LATE); // A flood never has to be waited for.
      return until.race(reply.read().catch(explained), LATE, SILENCE_TIMEOUT);
    };
    return { ...reply, read, close };
  } catch (error) {
    close();
    throw error;
  }
}

/** Reads a body until it ends or passes `limit` bytes, and hangs up. */
export async function readPast(
  reply: Received,
  limit: number,
  deadline: Deadline,
): Promise<Uint8Array> {
  const pieces = [];
  try {
    for (let piece; limit >= 0 && (piece = await reply.read(deadline)); limit -= piece.length) {
      pieces.push(piece);
    }
  } finally {
    reply.close();
  }
  return join(pieces);
}

/** Reads the RFC 9457 problem in an answer that came in the clear. */
export function problemIn(body: Uint8Array): { type?: unknown; code?: unknown } {
  try {
    return (JSON.parse(text(body, "the problem")) as object | null) ?? {};
  } catch {
    return {};
  }
}
