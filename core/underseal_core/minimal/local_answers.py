"""Writes the answers that need no model: listings and errors."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from underseal_core.errors import Refusal
from underseal_core.minimal.request import FieldRefusal
from underseal_core.minimal.table.routes import ONE_MODEL
from underseal_core.protocol.manifest import Model
from underseal_core.schema import to_json

# A manifest has no dates for models, but the SDKs' types need one.
_NO_DATE = "1970-01-01T00:00:00Z"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def listing(path: str, models: Iterable[Model]) -> bytes:
    """Answers the `path` of a call that names no model."""
    by_name = {model.name: model for model in models}
    if path == "/api/tags":
        return to_json({"models": [_ollama_entry(model) for model in by_name.values()]})
    if path.startswith(ONE_MODEL):
        name = unquote(path.removeprefix(ONE_MODEL))
        if name not in by_name:
            raise Refusal(404, "model_not_found", "this service has no model of that name")
        return to_json(_entry(name))
    return to_json(
        {
            "object": "list",
            "data": [_entry(name) for name in by_name],
            "has_more": False,
            "first_id": next(iter(by_name), None),
            "last_id": next(reversed(by_name), None),
        }
    )


def _entry(name: str) -> dict[str, Any]:
    """Describes a model with the fields of both OpenAI and Anthropic, which share this path."""
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "underseal",
        "type": "model",
        "display_name": name,
        "created_at": _NO_DATE,
        "lifecycle": "active",
    }


def _ollama_entry(model: Model) -> dict[str, Any]:
    return {
        "name": model.name,
        "model": model.name,
        "digest": model.weights_sha256,
        "modified_at": _NO_DATE,
        "size": 0,
        "details": {},
    }


def error_body(path: str, refusal: Refusal) -> bytes:
    """Writes a refusal in the form of the API that `path` belongs to."""
    if path.startswith("/api/"):
        return to_json({"error": refusal.message})
    fallback = "api_error" if refusal.status >= 500 else "invalid_request_error"
    error = {
        "type": _ERROR_TYPES.get(refusal.status, fallback),
        "code": refusal.code,
        "message": refusal.message,
    }
    if path.startswith("/v1/messages"):
        # On this word the Anthropic SDK's tool runner sends whole conversations instead.
        threaded = isinstance(refusal, FieldRefusal) and refusal.field == "thread"
        more = {"details": {"error_code": "thread_unsupported_request"}} if threaded else {}
        return to_json({"type": "error", "error": {**error, **more}})
    return to_json({"error": {**error, "param": None}})
