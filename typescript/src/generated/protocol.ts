// Written by `make typescript-rules` from the Python source. Do not edit.
export const GATEWAY_PATH = "/.well-known/ohttp-gateway";
export const AUTHORITY = "underseal.invalid";
export const LOG_PREFIX = "/log/";
export const ERROR_FIELD = "underseal-error";
export const QUEUE_FIELD = "underseal-queue";
export const NO_QUEUE = "no";
export const MAX_SEALED_REQUEST = 41943040;
export const MAX_EVIDENCE = 4194304;
export const MAX_WHOLE_ANSWER = 67108864;
export const MAX_STREAMED_ANSWER = 1073741824;
export const Code = {BACKEND_FAILED: "backend_failed", BACKEND_UNVERIFIED: "backend_unverified", BUSY: "busy", DRAINING: "draining", GATEWAY_UNREACHABLE: "gateway_unreachable", MODEL_DOWN: "model_down", NOT_A_CHALLENGE: "not_a_challenge", OVERLOADED: "overloaded", REPLAYED: "replayed", STALE_KEY: "stale_key", TOKEN_SPENT: "token_spent", TOKENS_UNAVAILABLE: "tokens_unavailable", TOO_MUCH_WORK: "too_much_work", WITHDRAWN: "withdrawn"} as const;
export const CHECKS = ["hardware", "freshness", "key", "release", "node", "log", "consistency", "backend", "gpu", "model"] as const;
export const MAX_ROSTER = 4194304;
export const STATEMENT_LABEL = "756e6465727365616c2073746174656d656e74207632";
export const MAX_EVIDENCE_AGE = 3600;
export const REMOTE = "the model runs on a SecretVM of its own, whose operator could run other software there, and could learn of an answer from its sizes and times on the way to the gateway";
