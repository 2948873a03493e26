"""Reads one request, checks it against the table, and writes it again from what was checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import msgspec

from underseal_core.errors import Refusal
from underseal_core.minimal import long_texts, multipart, names
from underseal_core.minimal.table import rules
from underseal_core.minimal.table.routes import ALWAYS, GUARDED, LISTINGS, ONE_MODEL, ROUTES
from underseal_core.minimal.table.servers import READS
from underseal_core.protocol.manifest import Model

MAX_REQUEST_BYTES = 36 << 20
_JSON = "application/json"

Fields = list[tuple[str, str]]


class FieldRefusal(Refusal):
    """Refuses one field of a request. `field` is its place, such as `messages[0].audio`."""

    field: str


@dataclass(frozen=True)
class Listing:
    """A request for the list of models, or for one of them. No model server sees it."""

    path: str


@dataclass  # A frozen one takes several times as long to make.
class Call:
    """A request to a model."""

    path: str
    model: str
    stream: bool
    document: dict[str, Any] = field(repr=False)
    size: int = 0  # Of a JSON body as it came. A form's would vary with its boundary.
    # Each image, sound and video that the table kept when it was last applied.
    media: list[str] = field(repr=False, init=False, default_factory=list)
    _dropped: list[list[str]] = field(repr=False, init=False, default_factory=list)

    @property
    def dropped(self) -> str:
        """Names what the table dropped when it was last applied, as a header's value."""
        return names.for_header(self._dropped) if self._dropped else ""

    @property
    def wants_floats(self) -> bool:
        """Whether `minimal` asks for base64 in the app's place, so the answer needs `as_floats`."""
        asked = self.document.get
        return (
            ROUTES[self.path].packs
            and asked("encoding_format") in (None, "float")
            and asked("embed_dtype") is asked("endianness") is None
        )

    def renamed(self, model: str) -> "Call":
        return replace(self, model=model)

    def changed(self, **fields: Any) -> "Call":
        return replace(self, document=self.document | fields)

    def minimal(self, model: Model) -> tuple[Fields, bytes]:
        """Returns the header fields and body that the client seals. No header is the app's."""
        fields, pieces = self.in_pieces(model)
        return fields, b"".join(pieces)

    def in_pieces(self, model: Model) -> tuple[Fields, list[bytes | memoryview]]:
        """Returns what `minimal` does, but a large body in pieces, which take less memory."""
        checked = self.checked(model)
        if self.wants_floats:
            checked["encoding_format"] = "base64"
        if self.size < long_texts.LARGE_BODY:
            fields, body = self.write(checked)
            return fields, [body]
        return [("content-type", _JSON)], long_texts.pieces(_ordered(checked))

    def checked(self, model: Model) -> dict[str, Any]:
        """Returns the fields that the table keeps. They may share values with this call."""
        route = ROUTES[self.path]
        self._dropped.clear()
        self.media.clear()
        shape = _shape(self.path, model.server, model.extra_fields)
        try:
            fields = rules.applied(shape, self.document, self._dropped, self.media)
            _require_chosen_tool(self.document, fields, self._dropped)
        except rules.Unfit as unfit:
            raise refusal_of(unfit) from None
        for old, new in route.renamed.items():
            if old in fields:
                fields[new] = fields.pop(old)
        checked: dict[str, Any] = route.whole.apply(fields)
        checked.update(route.forced, model=model.name)
        for name, value in route.forced.items():
            if self.document.get(name) is value:  # It is sent as it was asked.
                self._dropped.remove([name])
        if route.streams is not None:
            checked["stream"] = self.stream
        return checked

    def write(self, checked: dict[str, Any]) -> tuple[Fields, bytes]:
        ordered = _ordered(checked)
        if ROUTES[self.path].form:
            content_type, body = multipart.write(ordered)
        else:
            content_type, body = _JSON, msgspec.json.encode(ordered)
        return [("content-type", content_type)], body


def parse(
    method: str, target: str, fields: Sequence[tuple[str, str]], body: bytes
) -> Listing | Call:
    """Finds a request's route and model. The table is applied later, once the model is known."""
    path = names.route_of(target)
    if method in ("GET", "HEAD") and (path in LISTINGS or path.startswith(ONE_MODEL)):
        return Listing(path)
    route = ROUTES.get(path) if method == "POST" else None
    if route is None:
        raise Refusal(
            404,
            "unknown_route",
            f"no such route; this service takes POST {', '.join(ROUTES)} "
            f"and GET {', '.join(LISTINGS)}",
        )
    if len(body) > MAX_REQUEST_BYTES:
        raise Refusal(413, "too_large", f"the request is over {MAX_REQUEST_BYTES >> 20} MiB")
    headers = {name.lower(): value for name, value in fields}
    if headers.get("content-encoding", "identity") != "identity":
        raise Refusal(415, "compressed", "send the request without a Content-Encoding")
    if route.form:
        content = multipart.read(headers.get("content-type", ""), body, route.shape.rules)
    else:
        content = long_texts.read(body)
    model = next(filter(None, map(content.get, route.named_by)), content.get("model"))
    if type(model) is not str:
        raise Refusal(400, "invalid_field", "`model` must be the name of a model")
    stream = content.get("stream")
    if type(stream) is not bool or route.streams is None:
        stream = bool(route.streams)
    return Call(path, model, stream, content, 0 if route.form else len(body))


def _ordered(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in sorted(fields)}


@lru_cache(maxsize=256)
def _shape(path: str, server: str, extra_fields: tuple[str, ...]) -> rules.Shape:
    """Returns the rules for the fields that a server reads, and for those that its release adds."""
    route = ROUTES[path]
    known = route.shape.rules
    read = READS[server].get(path, known)
    taken = {
        name: rule
        for name, rule in known.items()
        if name in read or name in ALWAYS or (name in extra_fields and name not in route.renamed)
    }
    for name in extra_fields:
        taken |= route.extras.get(name, {})
        # No other spelling of a field that the table knows may pass unread.
        lower = name.lower()
        if name.replace("_", "").isalnum() and lower not in known and lower not in GUARDED:
            taken[name] = rules.data
    return rules.Shape(taken, nullable=route.nullable)


def _require_chosen_tool(
    asked: dict[str, Any], kept: dict[str, Any], dropped: list[list[str]]
) -> None:
    """Refuses a request that does not just offer a dropped tool, but needs it called."""
    offered, left = asked.get("tools"), kept.get("tools", [])
    if type(offered) is not list or len(offered) == len(left) or ["tools"] in dropped:
        return
    choice = asked.get("tool_choice")
    kind = choice.get("type") if type(choice) is dict else choice
    if kind in ("required", "any"):
        met = bool(left)
    elif kind == "tool" and type(choice) is dict:
        met = any(tool.get("name") == choice.get("name") for tool in left)
    else:
        met = kind in (None, "auto", "none", "allowed_tools", *(tool.get("type") for tool in left))
    if not met:
        reason = "needs a tool that would run on the server; choose one that the app runs itself"
        raise rules.Unfit(reason, "unsupported_field", "tool_choice")


def refusal_of(unfit: rules.Unfit) -> FieldRefusal:
    """Names the field at fault."""
    place = "".join(
        f"[{step}]" if isinstance(step, int) else "." + names.shown(step)
        for step in reversed(unfit.place)
    ).removeprefix(".")
    refusal = FieldRefusal(400, unfit.code, f"`{place}` {unfit.reason}")
    refusal.field = place
    return refusal
