/**
 * Makes the app's `Response`.
 *
 * A failure is a response too. Each SDK sends again when `fetch` rejects, which could run a prompt
 * twice, and then reports only "Connection error". None of them retries 424, Failed Dependency.
 */

import {
  ConfigError,
  QuotaExhausted,
  Refusal,
  StateError,
  Timeout,
  TokenError,
  type UndersealError,
  VerificationError,
} from "../errors.ts";
import { text } from "../formats/bytes.ts";
import { reasonOf } from "../io/deadline.ts";
import { errorBody } from "../minimal/index.ts";
import { join } from "../ohttp/buffers.ts";
import type { Delivered } from "../session/session.ts";
import { marks, receiptOf } from "./receipt.ts";

const FAILED = 424;
const NO_RETRY = { "x-should-retry": "false" };
const NO_BODY = [204, 205, 304];
const CODES = [
  [VerificationError, "verification_failed"],
  [QuotaExhausted, "quota_exhausted"],
  [TokenError, "no_token"],
  [Timeout, "timeout"],
  [StateError, "bad_state"],
  [ConfigError, "bad_configuration"],
] as const;

export function localResponse(status: number, json: Uint8Array): Response {
  const headers = { "content-type": "application/json", ...NO_RETRY };
  return new Response(text(json, "the answer"), { status, headers });
}

export function failedResponse(target: string, error: UndersealError): Response {
  const code = CODES.find(([kind]) => error instanceof kind)?.[1] ?? "no_answer";
  const refusal = error instanceof Refusal ? error : new Refusal(FAILED, code, error.message);
  const response = localResponse(refusal.status, errorBody(target, refusal));
  marks.set(response.headers, error);
  return response;
}

export function nodeResponse(
  delivered: Delivered,
  simulated: boolean,
  signal: AbortSignal | undefined,
): Response {
  const { answer, model, call } = delivered;
  const { status, contentType, retryAfter } = answer.head;
  const receipt = receiptOf(answer.node, model, simulated, delivered.cache);
  const headers = {
    "content-type": contentType,
    "underseal-node": receipt.node,
    "underseal-release": receipt.release,
    "underseal-receipt": JSON.stringify(receipt),
    ...(call.dropped && { "underseal-dropped": call.dropped }),
    ...(retryAfter !== undefined && { "retry-after": String(retryAfter) }),
    ...NO_RETRY,
  };
  const response = NO_BODY.includes(status)
    ? new Response(null, { status, headers })
    : streaming(bodyOf(delivered, signal), { status, headers });
  marks.set(response.headers, receipt);
  return response;
}

function bodyOf(delivered: Delivered, signal: AbortSignal | undefined): ReadableStream<Uint8Array> {
  const { answer, call } = delivered;
  const rewrite = answer.head.status === 200 ? delivered.rewrite : undefined;
  const leave = () => answer.close();
  const forget = () => signal?.removeEventListener("abort", leave);
  signal?.addEventListener("abort", leave);
  answer.whenOver(forget);
  if (signal?.aborted) leave();

  const read = async () => {
    const data = await (rewrite && !call.stream ? drained(() => answer.read()) : answer.read());
    return data?.length ? (rewrite?.(data) ?? data) : undefined;
  };
  const pull = async (stream: ReadableStreamDefaultController<Uint8Array>) => {
    try {
      if (signal?.aborted) throw reasonOf(signal);
      const data = await read();
      if (data) stream.enqueue(data);
      else stream.close();
    } catch (error) {
      leave();
      throw signal?.aborted ? reasonOf(signal) : error;
    }
  };
  // With a queue of its own, the stream would drop what came before a fault.
  return new ReadableStream({ pull, cancel: leave }, { highWaterMark: 0 });
}

async function drained(read: () => Promise<Uint8Array | undefined>): Promise<Uint8Array> {
  const pieces = [];
  for (let piece; (piece = await read());) pieces.push(piece);
  return join(pieces);
}

/** React Native's `Response` takes no stream, so there it gets readers of its own. */
function streaming(body: ReadableStream<Uint8Array>, init: ResponseInit): Response {
  const native: boolean = "body" in Response.prototype;
  if (native) return new Response(body, init);
  const bytes = async () => {
    const reader = body.getReader();
    return (await drained(async () => (await reader.read()).value)).slice();
  };
  const text = async () => new TextDecoder().decode(await bytes());
  const json = async () => JSON.parse(await text()) as unknown;
  const arrayBuffer = async () => (await bytes()).buffer;
  return Object.assign(new Response(null, init), { body, bytes, text, json, arrayBuffer });
}
