"""The handle by which a device asks a node to keep one conversation's cache."""

import hmac
import re

from underseal_core.errors import Refusal
from underseal_core.protocol.manifest import Model

FIELD = "underseal-cache"
PATH = "/cache"  # A DELETE with the field ends its lease.
IDLE = 600  # Seconds without a prompt, after which a lease ends.
SECRET_SIZE = 32

_LABEL = b"underseal cache"


def is_kept(model: Model, path: str) -> bool:
    """Whether a node honours a handle. llama.cpp cannot be told which slot Messages is to use."""
    routes = ("/v1/chat/completions", "/v1/responses", *["/v1/messages"] * (model.server == "vllm"))
    return model.keeps_cache and path in routes


def handle(secret: bytes, key_config: bytes) -> str:
    """Derives a lease's handle at one key, so that no node learns what another would honour."""
    return hmac.digest(secret, _LABEL + key_config, "sha256").hex()


def read(value: str) -> bytes:
    if not re.fullmatch("[0-9a-f]{64}", value):
        raise Refusal(400, "bad_request", f"{FIELD} must be 64 hex digits in lower case")
    return bytes.fromhex(value)
