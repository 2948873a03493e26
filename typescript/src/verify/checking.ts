import { type Check, FormatError, VerificationError } from "../errors.ts";

/** Reports the failure of a verifier or a parser as a failure of `check`. */
export function asFailureOf(check: Check, error: unknown): unknown {
  if (error instanceof VerificationError) return new VerificationError(check, error.detail);
  return error instanceof FormatError ? new VerificationError(check, error.message) : error;
}

export async function checking<T>(check: Check, run: () => T | Promise<T>): Promise<T> {
  try {
    return await run();
  } catch (error) {
    throw asFailureOf(check, error);
  }
}
