/** What a failure on the way to a node says. Nothing here is authenticated, or quotes the relay. */

import { FormatError, NetworkError, RelayError, Timeout } from "../errors.ts";
import { reason } from "../formats/bytes.ts";
import { KEY_PROBLEM, PROBLEM } from "../generated/ohttp.ts";
import { Code } from "../generated/protocol.ts";
import type { Deadline } from "../io/deadline.ts";
import { ignoring } from "../io/tasks.ts";
import { CannotConnect, problemIn, readPast, type Received } from "../io/transport.ts";
import { EMPTY } from "../ohttp/buffers.ts";

/** The clear claim that the node does not hold the key. */
export class KeyRejected extends RelayError {}

/** The node is down or stopping, and did not run the request. */
export class NodeDown extends RelayError {}

/** Nothing came from the node for too long, though the caller still has time. */
export class Silent extends Timeout {
  constructor(node: string) {
    super(`node ${node} is silent, or the relay holds back its answer`);
  }
}

/** A failure that is not about one node. `retryAfter` is set only if the relay named a wait. */
export class RelayDown extends RelayError {
  readonly retryAfter: number | undefined;

  constructor(message: string, status?: number, retryAfter?: number) {
    super(message, status);
    this.retryAfter = retryAfter;
  }
}

export function explainFailure(failure: unknown): RelayError {
  if (failure instanceof CannotConnect) {
    const message = `cannot connect to the relay: ${reason(failure)}`;
    return new RelayDown(message, undefined, failure.lasting ? Infinity : undefined);
  }
  return new RelayError(
    "the connection to the relay was cut before the answer was whole (unauthenticated)",
  );
}

export function answered(status: number, whom: string, cause = ""): string {
  return `the relay answered ${status} ${whom}${cause && `: ${cause}`} (unauthenticated)`;
}

export function mediaType(reply: Received): string {
  return reply.header("content-type").replace(/;.*/s, "").trim().toLowerCase();
}

export function wholeNumber(field: string | null): number | undefined {
  return /^\d{1,9}$/.test(field ?? "") ? Number(field) : undefined;
}

/** Makes the error for an unsealed reply to a request of the media type `sent`, and hangs up. */
export async function clearError(
  node: string,
  reply: Received,
  sent: string,
  deadline: Deadline,
): Promise<RelayError> {
  const { status } = reply;
  const readable = status >= 300 && mediaType(reply) === PROBLEM;
  const body = await readPast(reply, readable ? 4096 : -1, deadline).catch(ignoring(NetworkError));
  const { type, code } = problemIn(body ?? EMPTY);
  // A gateway's problem passes the relay unchanged, but only the relay's own has this field.
  if (status === 429 || (code === Code.OVERLOADED && reply.header("proxy-status"))) {
    const wait = wholeNumber(reply.header("retry-after")) ?? 0;
    return new RelayDown(answered(status, "to this device", "it is busy"), status, wait);
  }
  if (status === 415) {
    const message = answered(status, "to this device", `it does not carry ${sent}`);
    return new RelayDown(message, status, Infinity);
  }
  const said = (cause: string) => answered(status, `for node ${node}`, cause);
  if (type === KEY_PROBLEM) {
    return new KeyRejected(said("the node does not hold the key that was used"), status);
  }
  if (code === Code.GATEWAY_UNREACHABLE || code === Code.DRAINING) {
    return new NodeDown(said("the node is down"), status);
  }
  return new RelayError(said(status < 300 ? "an answer that is not sealed" : ""), status);
}

/** Whether a peer could not be reached, broke off, or sent bytes that break their format. */
export function isBroken(error: unknown): error is NetworkError | FormatError {
  return error instanceof NetworkError || error instanceof FormatError;
}
