/** A verifier's result as plain data, since an error loses its class between threads. */

import { UndersealError, VerificationError } from "../errors.ts";
import { nodeThreads } from "./thread.ts";

export type Verdict<T> = { accepted: T } | { refused: string };
export type Call = [id: number, args: unknown[]];
export type Answer = [id: number, verdict: unknown];

export function judging<A extends unknown[], T>(verify: (...args: A) => T) {
  return (...args: A): Verdict<T> => {
    try {
      return { accepted: verify(...args) };
    } catch (error) {
      if (!(error instanceof UndersealError)) throw error;
      return { refused: error instanceof VerificationError ? error.detail : error.message };
    }
  };
}

/** The whole of a worker: it answers each message with a verdict. */
export function serve(judge: (...args: unknown[]) => unknown): void {
  const parent = typeof postMessage === "function" ? undefined : nodeThreads()?.parentPort;
  const answer = ([id, args]: Call): Answer => [id, judge(...args)];
  if (parent) parent.on("message", (call: Call) => parent.postMessage(answer(call)));
  else onmessage = ({ data }: MessageEvent<Call>) => postMessage(answer(data));
}
