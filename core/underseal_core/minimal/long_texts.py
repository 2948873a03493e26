"""Keeps the long texts of a large request's messages as the JSON that they came in.

No rule looks inside such a text, and decoding and encoding it would take most of the request's
memory, and stop other threads. It has the bytes that encoding would give, so this never shows.
"""

import codecs
import re
from io import BytesIO
from typing import Any

import msgspec
from msgspec import Raw

from underseal_core.minimal import json_body

LARGE_BODY = json_body.SAFE_TO_DECODE
LONG_TEXT = 1 << 10
_WINDOW = 64 << 10
_GAP = b"\0"  # No JSON has this byte.

_members = msgspec.json.Decoder(dict[str, Raw]).decode
_messages = msgspec.json.Decoder(list[dict[str, Raw]]).decode
_has_optional_escape = re.compile(rb"\\[u/]").search  # Every other escape has one spelling.
# A text can be cut before an escape that is not a pair's second half, or far from any escape.
_find_cut = re.compile(rb"(?<!\\)\\(?!u[dD][c-fC-F])|(?<=[^\\]{5})[^\\\x80-\xbf]").search


def read(body: bytes) -> dict[str, Any]:
    """Reads as `json_body.read` does, but the `content` of a message may be a raw text."""
    if len(body) < LARGE_BODY:
        return json_body.read(body)
    json_body.check_limits(body)
    rest, texts = _taken_out(body)
    document = json_body.decode(rest)
    for place, text in texts.items():
        document["messages"][place]["content"] = text
    return document


def pieces(document: dict[str, Any]) -> list[bytes | memoryview]:
    """Encodes a large request in pieces: raw texts are not copied, and long strings are sliced."""
    taken: list[Raw | str] = []
    first, *between = msgspec.json.encode(_with_gaps(document, taken)).split(_GAP)
    found: list[bytes | memoryview] = [first]
    for text, following in zip(taken, between, strict=True):
        if isinstance(text, str):
            slices = (text[start : start + _WINDOW] for start in range(0, len(text), _WINDOW))
            found += b'"', *(msgspec.json.encode(each)[1:-1] for each in slices), b'"'
        else:
            found.append(memoryview(text))
        found.append(following)
    return found


def is_raw_text(value: object) -> bool:
    return type(value) is Raw and memoryview(value)[0] == ord('"')  # A fraction is `Raw` too.


def decoded(value: Any) -> Any:
    """Returns a raw text as a string, and any other value as it is."""
    return msgspec.json.decode(value) if is_raw_text(value) else value


def _taken_out(body: bytes) -> tuple[bytes, dict[int, Raw]]:
    """Returns the body without its long texts, and those by their message's place."""
    try:
        members = _members(body)
        messages = _messages(members.get("messages", b"[]"))
        if len(messages) * LONG_TEXT > len(body):
            return body, {}
        texts = {
            place: text
            for place, message in enumerate(messages)
            if len(text := message.get("content", Raw())) >= LONG_TEXT and is_raw_text(text)
        }
        if 2 * sum(map(len, texts.values())) < len(body):  # The rest would have to be copied.
            return body, {}
        _require_utf8(body)
        texts = {place: _respelled(text) for place, text in texts.items()}
    except json_body.NOT_JSON:  # The usual way will mend it, or say what is wrong.
        return body, {}
    for place in texts:
        del messages[place]["content"]
    return msgspec.json.encode({**members, "messages": messages}), texts


def _respelled(text: Raw) -> Raw:
    """Writes a text's escapes as encoding would, by windows so that other threads can run."""
    windows = range(0, len(text), _WINDOW)
    if not any(_has_optional_escape(text, start, start + _WINDOW + 1) for start in windows):
        return text
    inside, start, out = memoryview(text)[1:-1], 0, BytesIO()
    out.write(b'"')
    while start < len(inside):
        cut = _find_cut(inside, start + _WINDOW, start + _WINDOW + LONG_TEXT)
        end = cut.start() if cut else len(inside)
        window = msgspec.json.decode(b'"%b"' % bytes(inside[start:end]))
        out.write(msgspec.json.encode(window)[1:-1])
        start = end
    out.write(b'"')
    return Raw(out.getvalue())


def _with_gaps(value: Any, taken: list[Raw | str]) -> Any:
    if type(value) is dict:
        return {name: _with_gaps(item, taken) for name, item in value.items()}
    if type(value) is list and value and type(value[0]) is not int:  # Tokens can be very many.
        return [_with_gaps(item, taken) for item in value]
    if len(value) > _WINDOW if type(value) is str else is_raw_text(value):
        taken.append(value)
        return Raw(_GAP)
    return value


def _require_utf8(body: bytes) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")()
    for start in range(0, len(body), _WINDOW):
        decoder.decode(body[start : start + _WINDOW], final=start + _WINDOW >= len(body))
