"""Splits a JSON object into its members, whose values stay as the bytes that came.

It reads what Python's `json` reads, as the official SDKs do. That is more than msgspec does: `NaN`,
`Infinity` and half of a surrogate pair. Only what msgspec refuses takes the slower way.
"""

import json
import re
from collections.abc import Iterator

import msgspec
from msgspec import Raw

Members = dict[str, Raw]

_object = msgspec.json.Decoder(Members).decode
_objects = msgspec.json.Decoder(Members | list[Members]).decode
# This only finds where a value ends, so the hooks keep nothing of it.
_skip = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len).raw_decode
_mark = re.compile(r"[ \t\r\n]*+([\[\]{}:,]?)[ \t\r\n]*+").match
_SPACE = b" \t\r\n"


def of_object(data: bytes | Raw) -> Members:
    """Returns the members of one object, or raises `ValueError`."""
    try:
        return _object(data)
    except msgspec.DecodeError:
        return _lenient_object(bytes(data))


def of_answer(data: bytes) -> Members | list[Members]:
    """Returns the members of an object, or of each object in an array."""
    try:
        answer: Members | list[Members] = _objects(data)
    except msgspec.DecodeError:
        if data.lstrip(_SPACE).startswith(b"["):
            return [of_object(item) for item in _parts(data, "[]", ",")]
        return _lenient_object(data)
    return answer


def _lenient_object(data: bytes) -> Members:
    parts, members = _parts(data, "{}", ":,"), {}
    for quoted, value in zip(parts, parts, strict=True):
        if not quoted.startswith(b'"'):
            raise ValueError("a member's name is not a string")
        # Half a surrogate pair in a name could not be written again.
        members[json.loads(quoted.decode()).encode(errors="replace").decode()] = Raw(value)
    return members


def _parts(data: bytes, brackets: str, separators: str) -> Iterator[bytes]:
    """Yields the values between `brackets`, which the `separators` divide in turn."""
    data = data.strip(_SPACE)
    text = data.decode("latin-1")  # So that each offset is that of a byte.
    if text[:1] + text[-1:] != brackets:
        raise ValueError("the JSON has the wrong brackets")
    start, count = len(data) - len(data[1:].lstrip(_SPACE)), 0
    while True:
        end = _skip(text, start)[1]
        yield data[start:end]
        mark = _mark(text, end)
        assert mark is not None
        start = mark.end()
        if mark[1] == brackets[1] and start == len(text):
            return
        if mark[1] != separators[count % len(separators)]:
            raise ValueError("the JSON has the wrong separator")
        count += 1
