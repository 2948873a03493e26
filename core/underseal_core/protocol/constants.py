"""The names and limits that client and gateway share."""

from enum import StrEnum

GATEWAY_PATH = "/.well-known/ohttp-gateway"  # RFC 9540.

AUTHORITY = "underseal.invalid"  # The model's name picks the backend, so this says nothing.
LOG_PREFIX = "/log/"  # Followed by a tlog-tiles path, or a roster's.

ERROR_FIELD = "underseal-error"  # On the gateway's own refusals: the refusal's code.
QUEUE_FIELD = "underseal-queue"  # On a request, `NO_QUEUE`. On `busy`, a coarse queue length.
NO_QUEUE = "no"  # Asks for `busy` in place of a wait.

MAX_SEALED_REQUEST = 40 << 20  # Room for a 32 MiB body after padding and sealing.
MAX_EVIDENCE = 4 << 20
MAX_WHOLE_ANSWER = 64 << 20
MAX_STREAMED_ANSWER = 1 << 30  # Four hours at 200 tokens a second.


class Code(StrEnum):
    """The refusal codes that some component acts on. docs/protocol.md lists the others too."""

    BACKEND_FAILED = "backend_failed"
    BACKEND_UNVERIFIED = "backend_unverified"
    BUSY = "busy"
    DRAINING = "draining"
    GATEWAY_UNREACHABLE = "gateway_unreachable"
    MODEL_DOWN = "model_down"
    NOT_A_CHALLENGE = "not_a_challenge"
    OVERLOADED = "overloaded"
    REPLAYED = "replayed"
    STALE_KEY = "stale_key"  # The key was dropped after the request opened; this copy did not run.
    TOKEN_SPENT = "token_spent"
    TOKENS_UNAVAILABLE = "tokens_unavailable"
    TOO_MUCH_WORK = "too_much_work"
    WITHDRAWN = "withdrawn"
