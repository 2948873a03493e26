"""Reads one request, checks it against the table, and writes it again from what was checked."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec

from underseal_core.errors import Refusal
from underseal_core.minimal import json_body, multipart
from underseal_core.minimal.table import rules
from underseal_core.minimal.table.routes import GUARDED, LISTINGS, ONE_MODEL, ROUTES, Route
from underseal_core.protocol.constants import Code
from underseal_core.protocol.manifest import Model

MAX_REQUEST_BYTES = 36 << 20

Fields = list[tuple[str, str]]


class FieldRefusal(Refusal):
    """Refuses one field of a request. `field` is its place, such as `messages[0].audio`."""

    field: str


@dataclass(frozen=True)
class Listing:
    """A request for the list of models, or for one of them. No model server sees it."""

    path: str


@dataclass(frozen=True)
class Call:
    """A request to a model."""

    path: str
    model: str
    stream: bool
    _document: dict[str, Any] = field(repr=False)

    @property
    def wants_floats(self) -> bool:
        """Whether `minimal` asks for base64 in the app's place, so the answer needs `as_floats`."""
        return ROUTES[self.path].packs and self._document.get("encoding_format") in (None, "float")

    def minimal(self, model: Model) -> tuple[Fields, bytes]:
        """Returns the header fields and body that the client seals. No header is the app's."""
        checked = self._checked(model)
        if self.wants_floats:
            checked["encoding_format"] = "base64"
        return self._write(checked)

    def for_backend(
        self, model: Model, max_output_tokens: int | None = None, max_bytes: int | None = None
    ) -> tuple[Fields, bytes]:
        """Returns what the gateway sends on: `minimal`, out of shared caches and within caps."""
        route = ROUTES[self.path]
        checked = self._checked(model)
        if max_output_tokens is not None and route.limits:
            _cap_output(checked, route, max_output_tokens)
        # A form has only strings, and llama.cpp would not read one as a flag.
        if model.server == "llama.cpp" and not route.form:
            checked["cache_prompt"] = False
        elif model.server == "vllm" and not route.form:
            checked["cache_salt"] = secrets.token_hex(32)
        fields, body = self._write(checked)
        if max_bytes is not None and _bytes_read(checked, route, len(body)) > max_bytes:
            raise Refusal(
                413,
                Code.TOO_MUCH_WORK,
                f"one token buys a request of {max_bytes:,} bytes; a prompt counts once for each "
                "answer, and a query once for each document",
            )
        return fields, body

    def _checked(self, model: Model) -> dict[str, Any]:
        route = ROUTES[self.path]
        try:
            fields = _release_shape(self.path, model.extra_fields).apply(self._document)
        except rules.Unfit as unfit:
            raise _refusal(unfit) from None
        checked: dict[str, Any] = route.whole.apply(fields)
        checked.update(route.forced)
        if route.streams is not None:
            checked["stream"] = self.stream
        return checked

    def _write(self, checked: dict[str, Any]) -> tuple[Fields, bytes]:
        ordered = {name: checked[name] for name in sorted(checked)}
        if ROUTES[self.path].form:
            content_type, body = multipart.write(ordered)
        else:
            content_type, body = "application/json", msgspec.json.encode(ordered)
        return [("content-type", content_type)], body


def parse(
    method: str, target: str, fields: Sequence[tuple[str, str]], body: bytes
) -> Listing | Call:
    """Finds a request's route and model. The table is applied later, once the model is known."""
    path, _, query = target.partition("?")
    if method == "GET" and (path in LISTINGS or path.startswith(ONE_MODEL)):
        return Listing(path)
    route = ROUTES.get(path) if method == "POST" else None
    if route is None:
        raise Refusal(
            404,
            "unknown_route",
            f"no such route; this service takes POST {', '.join(ROUTES)} "
            f"and GET {', '.join(LISTINGS)}",
        )
    # The Anthropic SDK adds this to each call under `client.beta`.
    if query not in ("", "beta=true"):
        raise Refusal(400, "unknown_field", f"{path} takes no query parameters")
    if len(body) > MAX_REQUEST_BYTES:
        raise Refusal(413, "too_large", f"the request is over {MAX_REQUEST_BYTES >> 20} MiB")
    headers = {name.lower(): value for name, value in fields}
    if headers.get("content-encoding", "identity") != "identity":
        raise Refusal(415, "compressed", "send the request without a Content-Encoding")
    if route.form:
        content = multipart.read(headers.get("content-type", ""), body, route.shape.rules)
    else:
        content = json_body.read(body)
    model = content.get("model")
    if type(model) is not str:
        raise Refusal(400, "invalid_field", "`model` must be the name of a model")
    stream = content.get("stream")
    if type(stream) is not bool or route.streams is None:
        stream = bool(route.streams)
    return Call(path, model, stream, content)


@lru_cache(maxsize=256)
def _release_shape(path: str, extra_fields: tuple[str, ...]) -> rules.Shape:
    """Adds a release's own fields to a route's, unless they are another spelling of ours."""
    shape = ROUTES[path].shape
    extra = {
        name: rules.data
        for name in extra_fields
        if name.replace("_", "").isalnum()
        and name.lower() not in shape.rules
        and name.lower() not in GUARDED
    }
    merged = {**extra, **shape.rules}
    for name in extra_fields:
        merged |= ROUTES[path].extras.get(name, {})
    return rules.Shape(merged, nullable=shape.nullable)


def _refusal(unfit: rules.Unfit) -> FieldRefusal:
    """Names the field at fault. The caller chose the names, so they are cut short and escaped."""
    place = "".join(
        f"[{step}]" if isinstance(step, int) else "." + ascii(step[:64])[1:-1]
        for step in reversed(unfit.place)
    ).removeprefix(".")
    refusal = FieldRefusal(400, unfit.code, f"`{place}` {unfit.reason}")
    refusal.field = place
    return refusal


def _answer_count(checked: dict[str, Any]) -> int:
    return int(max(checked.get("n", 1), checked.get("best_of", 1)))


def _bytes_read(checked: dict[str, Any], route: Route, size: int) -> int:
    """Counts the bytes that a server reads. With no cache, it rereads for each answer and pair."""
    sides = [v if type(v := checked.get(name, [])) is list else [v] for name in route.paired]
    lone = sum(len(msgspec.json.encode(side)) for side in sides if len(side) == 1)
    return size * _answer_count(checked) + lone * (max(map(len, sides), default=1) - 1)


def _cap_output(checked: dict[str, Any], route: Route, max_output_tokens: int) -> None:
    """Shares the cap among all the sequences that the request would have the server generate."""
    sequences = _answer_count(checked)
    batch = checked.get("prompt")
    if type(batch) is list and batch and type(batch[0]) is not int:
        sequences *= len(batch)
    share = max_output_tokens // sequences
    if not share:
        raise Refusal(
            400,
            Code.TOO_MUCH_WORK,
            f"`n`, `best_of` and `prompt` ask for more than {max_output_tokens} answers",
        )
    parent = route.limits[0].rpartition(".")[0]
    holder = checked.setdefault(parent, {}) if parent else checked
    names = [limit.rpartition(".")[2] for limit in route.limits]
    asked = next((holder[name] for name in names if holder.get(name) is not None), -1)
    # Servers read a negative limit as none, and Ollama reads zero so too. They differ in which
    # name they read, so each gets the value.
    holder.update(dict.fromkeys(names, share if asked < 0 else min(max(asked, 1), share)))
