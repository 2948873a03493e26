"""The handle by which a device asks a node to keep one conversation's cache."""

import re

from underseal_core.errors import Refusal
from underseal_core.protocol.manifest import Model

FIELD = "underseal-cache"
PATH = "/cache"  # A DELETE with the field ends its lease.
IDLE = 600  # Seconds without a prompt, after which a lease ends.
HANDLE_SIZE = 32

# The routes on which each server can keep one. llama.cpp cannot be told a slot for Messages.
KEPT = {
    "llama.cpp": ("/v1/chat/completions", "/v1/responses"),
    "vllm": ("/v1/chat/completions", "/v1/responses", "/v1/messages"),
}


def is_kept(model: Model, path: str) -> bool:
    """Whether a node honours a handle."""
    return model.keeps_cache and path in KEPT.get(model.server, ())


def read(value: str) -> bytes:
    if not re.fullmatch(f"[0-9a-f]{{{2 * HANDLE_SIZE}}}", value):
        message = f"{FIELD} must be {2 * HANDLE_SIZE} hex digits in lower case"
        raise Refusal(400, "bad_request", message)
    return bytes.fromhex(value)
