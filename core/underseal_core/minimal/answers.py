"""Takes out of answers what tells of other people's requests or of the server's build.

Only the top of an answer and its `usage` are read. The rest stays as the bytes that came, so the
model's text and a tool's arguments are never touched, whatever keys they have.
"""

from typing import Any

import msgspec
from msgspec import Raw

from underseal_core import ohttp_media
from underseal_core.errors import FormatError, TooLarge, Truncated
from underseal_core.minimal.call import Call
from underseal_core.minimal.routes import ROUTES

MAX_HELD_BYTES = 64 << 20  # A whole JSON answer, or one event.

REMOVED = frozenset(
    {
        "system_fingerprint",
        "timings",
        "prompt_progress",
        "__verbose",
        "metrics",
        "kv_transfer_params",
        "ec_transfer_params",
        "total_duration",
        "load_duration",
        "prompt_eval_duration",
        "eval_duration",
        "prompt_eval_cached_count",
    }
)
# In these APIs an event can wrap the whole answer.
_WRAPPERS = {"/v1/responses": "response", "/v1/messages": "message"}
_JSON = "application/json"
_EVENTS = "text/event-stream"
_LINES = "application/x-ndjson"
_TEXT = ("text/plain", "text/vtt", "application/x-subrip")

_members = msgspec.json.Decoder(dict[str, Raw]).decode
_answers = msgspec.json.Decoder(dict[str, Raw] | list[dict[str, Raw]]).decode
_encode = msgspec.json.Encoder().encode
_UNREADABLE = (ValueError, RecursionError)  # Bad JSON or UTF-8, or a number too long to write.
_NULL, _TRUE = Raw(b"null"), Raw(b"true")


class AnswerFilter:
    """Gives out whole events only, and keeps the one that ends a stream until `finish`.

    An SDK hangs up when it reads that event, so it must not leave before the end is certain. The
    Responses API first repeats the whole text in `.done` events. Those wait for the event after
    them, so that all the closing events leave together and cover can hide them.
    """

    def __init__(self, call: Call, status: int, content_type: str | None) -> None:
        kind = ohttp_media.type_of(content_type)
        if kind in (_JSON, _EVENTS, _LINES):
            self.content_type = kind
        elif kind in _TEXT:
            self.content_type = f"{kind}; charset=utf-8"
        else:
            self.content_type = "application/octet-stream"
        self._passes = not 200 <= status < 300 or kind not in (_JSON, _EVENTS, _LINES)
        self._separator = {_EVENTS: b"\n\n", _LINES: b"\n"}.get(kind)
        self.streams = self._separator is not None
        self._ends = ROUTES[call.path].ends if call.path in ROUTES else ()
        self._wrapper = _WRAPPERS.get(call.path)
        self._pending = bytearray()
        self._held = bytearray()
        self._ended = False
        self._repeats = False  # Whether the latest event with a type was a `.done`.
        self._after_cr = False

    @property
    def held(self) -> int:
        """The bytes that have come and not yet left."""
        return len(self._pending) + len(self._held)

    def feed(self, data: bytes) -> bytes:
        if self._passes or not data:
            return data
        if self.held + len(data) > MAX_HELD_BYTES:
            raise TooLarge(f"the model's answer has a piece over {MAX_HELD_BYTES >> 20} MiB")
        separator = self._separator
        if separator is None:
            self._pending += data
            return b""
        if self._after_cr or b"\r" in data:
            data = self._line_feeds(data)
        if self._pending:
            searched = len(self._pending) - 1
            self._pending += data
            if self._pending.find(separator, searched) < 0:
                return b""
            data = bytes(self._pending)
            self._pending.clear()
        *events, rest = data.split(separator)
        self._pending += rest
        clean = self._line if separator == b"\n" else self._event
        out = []
        try:
            for event in events:
                event = clean(event)
                if self._ended or self._repeats:
                    self._held += event
                elif self._held:
                    out.append(bytes(self._held) + event)
                    self._held.clear()
                else:
                    out.append(event)
        except _UNREADABLE:
            raise FormatError("the model server sent an event that is not a JSON object") from None
        return b"".join(out)

    def finish(self) -> bytes:
        if self._passes:
            return b""
        try:
            if self._separator is None:
                whole, self._pending = self._pending, bytearray()
                answer = _answers(whole)
                for members in answer if isinstance(answer, list) else [answer]:
                    _clean(members, self._wrapper)
                return _encode(answer)
            if self._separator == b"\n":  # The last line needs no line feed.
                self._held += self._line(bytes(self._pending))
            elif self._pending.strip():
                raise Truncated("the model's stream ends inside an event")
        except _UNREADABLE:
            raise Truncated("the model's answer is cut short or is not JSON") from None
        if not self._ended:
            raise Truncated("the model's stream ends without its last event")
        return bytes(self._held)

    def _line_feeds(self, data: bytes) -> bytes:
        """A line may also end in CR or CRLF, and the two can arrive apart."""
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _line(self, line: bytes) -> bytes:
        return self._payload(line) + b"\n" if line.strip() else b""

    def _event(self, event: bytes) -> bytes:
        if event.startswith(b"data: {") and b"\n" not in event:
            return b"data: %b\n\n" % self._payload(event[6:])
        head = b""
        lines = []
        for line in event.split(b"\n"):
            name, _, value = line.partition(b":")
            if name == b"data":
                lines.append(value)
            elif name == b"event":
                head = line + b"\n"
                self._ended |= value.strip() == b"error"
        payload = b" ".join(lines).strip()
        if not payload:
            # A comment keeps a connection alive as well without its text.
            return b":\n\n" if event.strip() else b""
        if payload == b"[DONE]":
            if not self._ended and payload not in self._ends:
                raise Truncated("the model's stream ends without its last event")
            self._ended = True
        else:
            payload = self._payload(payload)
        return b"%bdata: %b\n\n" % (head, payload)

    def _payload(self, payload: bytes) -> bytes:
        members = _members(payload)
        if "type" in members:
            kind = bytes(members["type"])
            self._ended |= kind == b'"error"' or kind in self._ends
            self._repeats = kind.endswith(b'.done"')
        elif "done" in members and self._separator == b"\n":
            self._ended |= members["done"] == _TRUE
        if "error" in members:
            self._ended |= members["error"] != _NULL
        return _encode(members) if _clean(members, self._wrapper) else payload


def _clean(members: dict[str, Raw], wrapper: str | None) -> bool:
    """Returns whether anything may have changed."""
    removed = REMOVED.intersection(members)
    for name in removed:
        del members[name]
    if members.get("usage", _NULL) != _NULL:
        members["usage"] = Raw(_encode(_usage(msgspec.json.decode(members["usage"]))))
        return True
    if wrapper in members and bytes(members[wrapper]).startswith(b"{"):
        inner = _members(members[wrapper])
        _clean(inner, None)
        members[wrapper] = Raw(_encode(inner))
        return True
    return bool(removed)


def _usage(usage: Any) -> Any:
    if not isinstance(usage, dict):
        return usage
    kept = {name: _usage(value) for name, value in usage.items() if "cache" not in name}
    # Messages counts cached tokens apart, so a small `input_tokens` would show a hit too.
    for name in ("cache_read_input_tokens", "cache_creation_input_tokens"):
        if type(usage.get(name)) is int and type(kept.get("input_tokens")) is int:
            kept["input_tokens"] += usage[name]
    if "input_tokens_details" in kept:  # The OpenAI SDK's type requires these two.
        kept["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    if not kept.get("prompt_tokens_details"):  # vLLM sends it only on a hit.
        kept.pop("prompt_tokens_details", None)
    return kept
