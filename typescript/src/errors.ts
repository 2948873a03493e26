/**
 * The error tree, as in the Python client. A message names its cause and never holds a prompt.
 * Each `name` is written out, since a minifier renames classes.
 */

import type { CHECKS } from "./generated/protocol.ts";

export type Check = (typeof CHECKS)[number];

/** The base of every error that Underseal throws. */
export class UndersealError extends Error {
  override name = "UndersealError";
}

/** A file or an option that a person wrote is wrong. */
export class ConfigError extends UndersealError {
  override name = "ConfigError";
}

/** Stored state is damaged or cannot be written. */
export class StateError extends UndersealError {
  override name = "StateError";
}

/** A peer's bytes break their format. */
export class FormatError extends UndersealError {
  override name = "FormatError";
}

export class Truncated extends FormatError {
  override name = "Truncated";
}

export class TooLarge extends FormatError {
  override name = "TooLarge";
}

export class DecryptionError extends FormatError {
  override name = "DecryptionError";
}

/** One of the client's checks failed. */
export class VerificationError extends UndersealError {
  override name = "VerificationError";
  readonly check: Check;
  readonly detail: string;

  constructor(check: Check, detail: string) {
    super(`the ${check} check failed: ${detail}`);
    this.check = check;
    this.detail = detail;
  }
}

/** A request will not be served. `code` is a fixed word for programs. */
export class Refusal extends UndersealError {
  override name = "Refusal";
  readonly status: number;
  readonly code: string;

  constructor(status: number, code: string, message: string) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** A peer cannot be reached, or broke off. */
export class NetworkError extends UndersealError {
  override name = "NetworkError";
}

/** Nothing outside the seal is authenticated: the relay can say whatever it likes. */
export class RelayError extends NetworkError {
  override name = "RelayError";
  readonly status: number | undefined;

  constructor(message: string, status?: number) {
    super(message);
    this.status = status;
  }
}

export class Timeout extends NetworkError {
  override name = "Timeout";
}

/** No Privacy Pass token can be had. */
export class TokenError extends UndersealError {
  override name = "TokenError";
}

export class QuotaExhausted extends TokenError {
  override name = "QuotaExhausted";
}
