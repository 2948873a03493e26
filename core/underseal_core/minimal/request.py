"""Reads one request, checks it against the table, and writes it again from what was checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import msgspec

from underseal_core.errors import Refusal
from underseal_core.minimal import json_body, multipart
from underseal_core.minimal.table import rules
from underseal_core.minimal.table.routes import GUARDED, LISTINGS, ONE_MODEL, ROUTES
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

    def renamed(self, model: str) -> "Call":
        return replace(self, model=model, _document=self._document | {"model": model})

    def minimal(self, model: Model) -> tuple[Fields, bytes]:
        """Returns the header fields and body that the client seals. No header is the app's."""
        checked = self.checked(model)
        if self.wants_floats:
            checked["encoding_format"] = "base64"
        return self.write(checked)

    def checked(self, model: Model) -> dict[str, Any]:
        """Returns the fields that the table keeps. They may share values with this call."""
        route = ROUTES[self.path]
        try:
            fields = _release_shape(self.path, model.extra_fields).apply(self._document)
        except rules.Unfit as unfit:
            raise refusal_of(unfit) from None
        checked: dict[str, Any] = route.whole.apply(fields)
        checked.update(route.forced)
        if route.streams is not None:
            checked["stream"] = self.stream
        return checked

    def write(self, checked: dict[str, Any]) -> tuple[Fields, bytes]:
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


def refusal_of(unfit: rules.Unfit) -> FieldRefusal:
    """Names the field at fault. The caller chose the names, so they are cut short and escaped."""
    place = "".join(
        f"[{step}]" if isinstance(step, int) else "." + ascii(step[:64])[1:-1]
        for step in reversed(unfit.place)
    ).removeprefix(".")
    refusal = FieldRefusal(400, unfit.code, f"`{place}` {unfit.reason}")
    refusal.field = place
    return refusal
