/** A verifier's result as plain data, since an error loses its class between threads. */

import { UndersealError, VerificationError } from "../errors.ts";
import { nodeThreads } from "./thread.ts";

export type Verdict<T> = { accepted: T } | { refused: string };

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
  if (parent) parent.on("message", (args: unknown[]) => parent.postMessage(judge(...args)));
  else onmessage = ({ data }: MessageEvent<unknown[]>) => postMessage(judge(...data));
}
