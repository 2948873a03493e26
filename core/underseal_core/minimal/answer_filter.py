"""Takes out of answers what tells of other people's requests or of the server's build.

Only the top of an answer and its `usage` are read. The rest stays as the bytes that came, so the
model's text and a tool's arguments are never touched, whatever keys they have.
"""

import json
import re
from codecs import BOM_UTF8
from typing import Any

import msgspec
from msgspec import Raw

from underseal_core.errors import FormatError, Refusal, TooLarge, Truncated
from underseal_core.minimal.local_answers import error_body
from underseal_core.minimal.members import Members, of_answer, of_object
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.ohttp import media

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
        "prompt_eval_cached_count",
    }
)
# Ollama's apps divide by these, so each is there and says one nanosecond.
DURATIONS = ("total_duration", "load_duration", "prompt_eval_duration", "eval_duration")
_TELLING = REMOVED.union(DURATIONS)
# In these APIs an event can wrap the whole answer.
_WRAPPERS = {"/v1/responses": "response", "/v1/messages": "message"}
_JSON = "application/json"
_EVENTS = "text/event-stream"
_LINES = "application/x-ndjson"
_TEXT = ("text/plain", "text/vtt", "application/x-subrip")
# A request on these can ask for a transcript as text, or for vectors as bytes.
_NOT_ONLY_JSON = ("/v1/audio/", "/v1/embeddings", "/v1/score")

_encode = msgspec.json.Encoder().encode
_UNREADABLE = (ValueError, RecursionError)  # Bad JSON or UTF-8, or a number too long to write.
_NULL, _TRUE, _ERROR = Raw(b"null"), Raw(b"true"), Raw(b'"error"')
_COMMENT = b":\n\n"  # It keeps a connection alive as well without its text.
_BACKSLASH, _CR, _LF = b"\\\r\n"  # As numbers, for which `in` is several times as fast.
_NO_EVENT = "the model server sent something that is neither an event nor a comment"
# The SSE standard skips a field that it does not know, but some servers report errors in one.
_is_extension = re.compile(rb"(?![\w-]*error)[\w-]+:", re.IGNORECASE).match


class AnswerFilter:
    """Gives out whole events only, and keeps the one that ends a stream until `finish`.

    An SDK hangs up when it reads that event, so it must not leave before the end is certain. The
    Responses API first repeats the whole text in `.done` events. Those wait for the event after
    them, so that all the closing events leave together and cover can hide them.

    No event is lost to a fault behind it: `feed` returns the events, and the next call raises.
    After any failure, `salvage` gives those that were still waiting.
    """

    def __init__(
        self, path: str, status: int, content_type: str | None, *, stream: bool = False
    ) -> None:
        kind, succeeded = media.type_of(content_type), 200 <= status < 300
        # An SDK reads an answer as what it asked for, whatever the label.
        if stream and succeeded:
            kind = _LINES if path.startswith("/api/") else _EVENTS
        elif succeeded and kind not in (_EVENTS, _LINES):
            kind = kind if path.startswith(_NOT_ONLY_JSON) else _JSON
        if kind in (_JSON, _EVENTS, _LINES):
            self.content_type = kind
        elif kind in _TEXT:
            self.content_type = f"{kind}; charset=utf-8"
        else:
            self.content_type = "application/octet-stream"
        self._passes = not succeeded or kind not in (_JSON, _EVENTS, _LINES)
        self._separator = {_EVENTS: b"\n\n", _LINES: b"\n"}.get(kind)
        self.streams = self._separator is not None
        self.fault: FormatError | None = None  # What the next call will raise.
        self._path = path
        self._ends = ROUTES[path].ends if path in ROUTES else ()
        self._wrapper = _WRAPPERS.get(path)
        self._pending = bytearray()
        self._held = bytearray()  # Repeats, or an error event and what follows it.
        self._last = bytearray()  # The event that says the answer is whole, and what follows it.
        self._whole = False
        self._reported = False  # Whether an error event has come.
        self._repeats = False  # Whether the latest event with a type was a `.done`.
        self._started = False
        self._after_cr = False

    @property
    def held(self) -> int:
        """The bytes that have come and not yet left."""
        return len(self._pending) + len(self._held) + len(self._last)

    def feed(self, data: bytes) -> bytes:
        if self._passes:
            return data
        out: list[bytes] = []
        while data and self.fault is None:
            room = MAX_HELD_BYTES - self.held
            try:
                if room <= 0:
                    raise TooLarge(
                        f"the model's answer has a piece over {MAX_HELD_BYTES >> 20} MiB"
                    )
                self._take(data[:room], out)
            except FormatError as fault:
                self.fault = fault
            except _UNREADABLE:
                self.fault = FormatError("the model server sent an event that is not a JSON object")
            data = data[room:]
        if self.fault is not None and not any(out):
            raise self.fault
        return _as_utf8(b"".join(out))

    def finish(self) -> bytes:
        if self._passes:
            return b""
        if self.fault is not None:
            raise self.fault
        rest = bytes(self._pending)
        self._pending.clear()
        if not self._started:
            rest = rest.removeprefix(BOM_UTF8)
        try:
            if self._separator is None:
                answer = of_answer(rest)
                for members in answer if isinstance(answer, list) else [answer]:
                    _require_unbroken(members, rest)
                    _clean(members, self._wrapper)
                return _encode(answer)
            if self._separator == b"\n":  # The last line needs no line feed.
                line = self._line(rest)
                (self._last if self._whole else self._held).extend(line)
            elif any(line.strip() and line[:1] != b":" for line in rest.split(b"\n")):
                raise Truncated("the model's stream ends inside an event")
        except _UNREADABLE:
            raise Truncated("the model's answer is cut short or is not JSON") from None
        if self.fault is not None:
            raise self.fault
        if not self._whole and not self._reported:
            raise Truncated("the model's stream ends without its last event")
        return _as_utf8(bytes(self._held + self._last))

    def salvage(self) -> bytes:
        """Returns the events that a failed answer still holds, but none that calls it whole."""
        held = bytes(self._held)
        for buffer in (self._pending, self._held, self._last):
            buffer.clear()
        return _as_utf8(held)

    def error_event(self, refusal: Refusal) -> bytes:
        """Returns the event on which this stream's SDK raises, or nothing if it is no stream."""
        if self._passes or not self.streams:
            return b""
        form = b"%b\n" if self._separator == b"\n" else b"event: error\ndata: %b\n\n"
        return form % error_body(self._path, refusal)

    def _take(self, data: bytes, out: list[bytes]) -> None:
        """Adds to `out` the events that `data` completes and that may leave."""
        separator = self._separator
        if separator is None:
            self._pending += data
            return
        if self._after_cr or _CR in data:
            data = self._line_feeds(data)
        if self._pending:
            searched = len(self._pending) - 1
            self._pending += data
            if self._pending.find(separator, searched) < 0:
                return
            data = bytes(self._pending)
            self._pending.clear()
        *events, rest = data.split(separator)
        self._pending += rest
        if not self._started and events:
            self._started, events[0] = True, events[0].removeprefix(BOM_UTF8)
        clean = self._line if separator == b"\n" else self._event
        for event in events:
            event = clean(event)
            if self._whole:
                self._last += event
            elif self._reported or self._repeats:
                self._held += event
            elif self._held:
                out.append(bytes(self._held) + event)
                self._held.clear()
            else:
                out.append(event)
            if self.fault is not None:
                return

    def _line_feeds(self, data: bytes) -> bytes:
        """Turns each CR or CRLF into a line feed. The two bytes can arrive apart."""
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _line(self, line: bytes) -> bytes:
        return self._payload(line) + b"\n" if line.strip() else b""

    def _event(self, event: bytes) -> bytes:
        if event.startswith(b"data: {") and _LF not in event:
            return b"data: %b\n\n" % self._payload(event[6:])
        name, lines, unknown = b"", [], []
        for line in event.split(b"\n"):
            field, _, value = line.partition(b":")
            if field == b"data":
                lines.append(value)
            elif field == b"event":
                name = value.strip()
            elif field not in (b"", b"id", b"retry") and line.strip():
                unknown.append(line)
        payload = b"\n".join(lines).strip()
        if payload[:1] == b"{":
            # It has parsed by then, so each line feed is white space.
            payload = self._payload(payload, name).replace(b"\n", b" ")
            if unknown and not all(map(_is_extension, unknown)):
                self.fault = FormatError(_NO_EVENT)
        elif unknown or name == b"error":
            raise FormatError(_NO_EVENT)
        elif not payload or name == b"ping":
            return _COMMENT if event.strip() else b""
        elif payload != b"[DONE]":
            raise ValueError("the event's data is not an object")
        elif self._whole or self._reported or payload in self._ends:
            self._whole = True
        else:
            raise Truncated("the model's stream ends without its last event")
        if name:
            return b"event: %b\ndata: %b\n\n" % (name, payload)
        return b"data: %b\n\n" % payload

    def _payload(self, payload: bytes, name: bytes = b"") -> bytes:
        members = of_object(payload)
        _require_unbroken(members, payload)
        kind, ends = b"", False
        if "type" in members:
            kind = bytes(members["type"])
            if _BACKSLASH in kind:
                kind = json.dumps(_loads(kind)).encode()
            ends = kind in self._ends
            self._repeats = kind.endswith(b'.done"')
        elif "done" in members and self._separator == b"\n":
            ends = members["done"] == _TRUE
        has_error = "error" in members and bool(_loads(members["error"]))
        if has_error or name == b"error" or kind == b'"error"':
            self._report(name, kind, has_error)
        elif self._hidden(name, kind):
            raise FormatError("the model server sent an event that an SDK would skip")
        elif ends:
            self._whole = True
        elif members.get("object", _NULL) == _ERROR:
            self._report(name, kind, has_error)
        return _encode(members) if _clean(members, self._wrapper) else payload

    def _hidden(self, name: bytes, kind: bytes) -> bool:
        """Whether an SDK could miss this event, and so show part of the text with no error."""
        if kind == b'"ping"' or (name == b"ping" and not kind):
            return False
        if self._whole:
            return not self._reported
        # Anthropic's SDKs go by the name, and skip an event that has none.
        named = self._path == "/v1/messages" and self._separator == b"\n\n"
        return named and (not name or kind not in (b"", b'"%b"' % name))

    def _report(self, name: bytes, kind: bytes, has_error: bool) -> None:
        """Ends the stream at an error event, and fails it if the SDK would skip that event."""
        if self._path == "/v1/messages":
            seen = name == b"error"
        else:
            seen = has_error or (self._path == "/v1/responses" and kind == b'"error"')
        if not self._reported and (self._whole or not seen):
            self.fault = FormatError("the model server reported an error")
        self._reported = True


def _require_unbroken(members: Members, payload: bytes) -> None:
    """vLLM ends its answers like whole ones when it is stopped, but for this reason."""
    if "choices" in members and payload.find(b'"finish_reason":"abort"') >= 0:
        raise Truncated("the model server broke off the answer")


def _as_utf8(events: bytes) -> bytes:
    """Replaces bad UTF-8 as the SSE standard does. The Python SDKs would stop at it."""
    return events if events.isascii() else events.decode(errors="replace").encode()


def _loads(value: bytes | Raw) -> Any:
    return json.loads(str(value, errors="replace"))


def _clean(members: Members, wrapper: str | None) -> bool:
    """Removes the telling members in place. Returns whether anything may have changed."""
    telling = _TELLING.intersection(members)
    changed = bool(telling)
    if changed:
        for name in telling:
            del members[name]
        if not telling <= REMOVED:  # All the durations: a missing one can show a cached prompt.
            members.update(dict.fromkeys(DURATIONS, Raw(b"1")))
    if "usage" in members and members["usage"] != _NULL:
        try:
            usage = _encode(_usage(msgspec.json.decode(members["usage"])))
        except ValueError:
            usage = json.dumps(_usage(_loads(members["usage"])), separators=(",", ":")).encode()
        members["usage"] = Raw(usage)
        changed = True
    if wrapper in members and bytes(members[wrapper]).startswith(b"{"):
        inner = of_object(members[wrapper])
        _clean(inner, None)
        members[wrapper] = Raw(_encode(inner))
        changed = True
    return changed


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
