"""Asks a model server what it is. A wrong label would hide Ollama's shared cache."""

from contextlib import suppress
from typing import NamedTuple

import httpx
import msgspec

from underseal_core.errors import ConfigError
from underseal_core.protocol.manifest import Server
from underseal_sandbox.plan import SandboxOptions, require_local_origin

_OWNERS: dict[str, Server] = {"llamacpp": "llama.cpp", "vllm": "vllm"}


class Served(NamedTuple):
    model: str
    server: Server
    context_length: int | None = None


class _Meta(msgspec.Struct):
    n_ctx: int | None = None


class _Listed(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None  # vLLM's.
    meta: _Meta | None = None  # llama.cpp's.


class _Listing(msgspec.Struct):
    data: list[_Listed]


def served(backend: str | None, model: str | None, server: Server | None) -> Served:
    """Fills in what the options do not say. A server of no known kind counts as llama.cpp."""
    if backend is None:
        return Served(model or SandboxOptions().model, server or "llama.cpp")
    require_local_origin(backend)
    url = f"{backend.rstrip('/')}/v1/models"
    found: Server | None = None
    listed: list[_Listed] = []
    with suppress(httpx.HTTPError, msgspec.DecodeError):
        if httpx.get(backend, trust_env=False).text == "Ollama is running":
            found = "ollama"
        listed = msgspec.json.decode(httpx.get(url, trust_env=False).content, type=_Listing).data
    if listed and not found:
        found = _OWNERS.get(listed[0].owned_by or "")
    if found and server and found != server:
        raise ConfigError(f"the server at {backend} is {found}, but --server says {server}")
    if not (name := model or next((each.id for each in listed), None)):
        raise ConfigError(f"{url} lists no model: start the server, or give --model")
    entry = next((each for each in listed if each.id == name), _Listed(name))
    context = entry.max_model_len or (entry.meta or _Meta()).n_ctx
    return Served(name, server or found or "llama.cpp", context or None)
