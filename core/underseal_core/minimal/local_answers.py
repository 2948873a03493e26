"""Writes the answers that need no model: listings and errors."""

import re
from collections.abc import Collection, Container, Iterable
from typing import Any
from urllib.parse import unquote

from msgspec import UNSET

from underseal_core.errors import Refusal
from underseal_core.minimal.names import model_named, route_of
from underseal_core.minimal.request import FieldRefusal
from underseal_core.minimal.table.routes import ONE_MODEL
from underseal_core.protocol.manifest import Model
from underseal_core.schema import to_json

# A manifest has no dates for models, but the SDKs' types need one.
_NO_DATE = "1970-01-01T00:00:00Z"
_FAMILY = "unknown"  # Nor does it name a model's architecture.
# The names under which apps look for each figure: OpenRouter's, vLLM's and Anthropic's.
CONTEXT_NAMES = ("context_length", "max_model_len", "max_input_tokens")
OUTPUT_NAMES = ("max_output_tokens", "max_tokens")
OLLAMA_ABILITIES = {
    "chat": "completion",
    "tools": "tools",
    "vision": "vision",
    "reasoning": "thinking",
    "embeddings": "embedding",
    "audio": "audio",
}
OLLAMA_TAG = "(?:^|/)ollama:([0-9]{1,4})[.]([0-9]{1,4})[.]([0-9]{1,4})"
OLLAMA_VERSION = (0, 24, 0)
LEAST_OLLAMA_VERSION = (0, 13, 4)  # The first with Responses. Codex will not use an older one.
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def listing(
    path: str,
    models: Iterable[Model],
    served: Container[str] | None = None,
    containers: Iterable[str] = (),
) -> bytes:
    """Answers the `path` of a `Listing`. The models keep their order, and the first of a name.

    `served` names those that a node now serves, if not all, and `containers` the releases' images.
    """
    by_name: dict[str, Model] = {}
    for model in models:
        by_name.setdefault(model.name, model)
    if path == "/api/version":
        return to_json({"version": _ollama_version(containers)})
    if path.startswith("/api/"):
        shown = [
            m for m in by_name.values() if path != "/api/ps" or served is None or m.name in served
        ]
        return to_json({"models": [_ollama_entry(model) for model in shown]})
    if path.startswith(ONE_MODEL):
        return to_json(_entry(_one(unquote(path.removeprefix(ONE_MODEL)), by_name.values())))
    return to_json(
        {
            "object": "list",
            "data": [_entry(model) for model in by_name.values()],
            "has_more": False,
            "first_id": next(iter(by_name), None),
            "last_id": next(reversed(by_name), None),
        }
    )


def description(name: str, models: Collection[Model]) -> bytes:
    """Answers Ollama's `/api/show`. Apps find the context's length by the architecture."""
    model = _one(name, models)
    length = model.context_length
    return to_json(
        {
            **_ollama_entry(model),
            **dict.fromkeys(("license", "modelfile", "template"), ""),
            "parameters": f"num_ctx {length}" if length else "",
            "model_info": {"general.architecture": _FAMILY}
            | _stated({f"{_FAMILY}.context_length": length}),
        }
    )


def _one(name: str, models: Collection[Model]) -> Model:
    name = model_named(name, [model.name for model in models])
    for model in models:
        if model.name == name:
            return model
    raise Refusal(404, "model_not_found", "this service has no model of that name")


def _stated(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not UNSET}


def _entry(model: Model) -> dict[str, Any]:
    """Describes a model with the fields of both OpenAI and Anthropic, which share this path."""
    return _stated(
        {
            "id": model.name,
            "object": "model",
            "created": 0,
            "owned_by": "underseal",
            "type": "model",
            "display_name": model.name,
            "created_at": _NO_DATE,
            "lifecycle": "active",
            **dict.fromkeys(CONTEXT_NAMES, model.context_length),
            **dict.fromkeys(OUTPUT_NAMES, model.max_output_tokens),
            "abilities": model.abilities,
        }
    )


def _ollama_entry(model: Model) -> dict[str, Any]:
    abilities = ("chat",) if model.abilities is UNSET else model.abilities
    return _stated(
        {
            "name": model.name,
            "model": model.name,
            "digest": model.weights_sha256,
            **dict.fromkeys(("modified_at", "expires_at"), _NO_DATE),
            **dict.fromkeys(("size", "size_vram"), 0),
            "details": {
                **dict.fromkeys(("parent_model", "format"), ""),
                **dict.fromkeys(("parameter_size", "quantization_level"), ""),
                "family": _FAMILY,
                "families": [_FAMILY],
            },
            "capabilities": [OLLAMA_ABILITIES[a] for a in abilities if a in OLLAMA_ABILITIES],
            "context_length": model.context_length,
            "max_output_tokens": model.max_output_tokens,
        }
    )


def _ollama_version(containers: Iterable[str]) -> str:
    """Returns the oldest Ollama that a release pins by a tag, or else the table's own."""
    tags = [found for image in containers if (found := re.search(OLLAMA_TAG, image))]
    oldest = min((tuple(map(int, tag.groups())) for tag in tags), default=OLLAMA_VERSION)
    return ".".join(map(str, max(oldest, LEAST_OLLAMA_VERSION)))


def error_body(path: str, refusal: Refusal) -> bytes:
    """Writes a refusal in the form of the API that `path` belongs to."""
    path = route_of(path)
    if path.startswith("/api/"):
        return to_json({"error": refusal.message})
    fallback = "api_error" if refusal.status >= 500 else "invalid_request_error"
    error = {
        "type": ERROR_TYPES.get(refusal.status, fallback),
        "code": refusal.code,
        "message": refusal.message,
    }
    if path.startswith("/v1/messages"):
        # On this word the Anthropic SDK's tool runner sends whole conversations instead.
        threaded = isinstance(refusal, FieldRefusal) and refusal.field == "thread"
        more = {"details": {"error_code": "thread_unsupported_request"}} if threaded else {}
        return to_json({"type": "error", "error": {**error, **more}})
    return to_json({"error": {**error, "param": None}})
