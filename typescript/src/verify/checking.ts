import { type Check, FormatError, VerificationError } from "../errors.ts";

const QUOTATION = /["`]| '/;

/**
 * Reports the failure of a verifier or a parser as a failure of `check`. Its text ends before any
 * quotation. A relay can rewrite evidence, and would pose in the error.
 */
export function asFailureOf(check: Check, error: unknown): unknown {
  if (!(error instanceof VerificationError || error instanceof FormatError)) return error;
  const text = error instanceof VerificationError ? error.detail : error.message;
  return new VerificationError(check, text.split(QUOTATION, 1)[0]!.replace(/[ :(]+$/, ""));
}

export async function checking<T>(check: Check, run: () => T | Promise<T>): Promise<T> {
  try {
    return await run();
  } catch (error) {
    throw asFailureOf(check, error);
  }
}
