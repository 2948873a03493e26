"""Reads a JSON request within limits."""

import codecs
import re
from collections.abc import Iterator
from operator import methodcaller
from typing import Any

import msgspec

from underseal_core.errors import Refusal

MAX_DEPTH = 64
# A value costs far more memory and time than its text, so a limit on bytes is not enough.
MAX_VALUES = 500_000
MAX_DIGITS = 400  # Any double fits. Reading and writing an integer take quadratic time.
SAFE_TO_DECODE = 3 * MAX_VALUES  # So many bytes cannot cost much more than the limits allow.

# Fractions stay as they were written: a float could round a number in a schema or an argument.
_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
_TO_MARKS = bytes.maketrans(b"{}123456789", b"[]000000000")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},0123456789"))
_SMALL = 8 << 10
_WINDOW = 64 << 10
_past_backslashes = re.compile(rb"\\*+.?", re.DOTALL).match
# Every quote but those after exactly one backslash. Led by the quote, it skips text at full speed.
_split_at_quotes = re.compile(rb'"(?<![^\\]\\")').split
_ends_in_backslash = methodcaller("endswith", b"\\")
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b.{6})" % (_HIGH, _LOW, _LOW, _HIGH))
# One pass over brackets. Only a level past the last allowed can take the dot that follows them.
_too_deep = re.compile(rb"(?:\[" * MAX_DEPTH + rb"(?:\[.*)?" + rb"\]?)*+" * MAX_DEPTH).fullmatch
NOT_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read(body: bytes) -> dict[str, Any]:
    """Decodes a JSON object. The last of duplicate keys counts, and bad UTF-8 is refused."""
    if not _SMALL < len(body) <= SAFE_TO_DECODE:
        check_limits(body)
        return decode(body)
    try:
        document = decode(body)
    except Refusal:
        check_limits(body)  # So that the error does not depend on the size.
        raise
    # Long texts take longer to scan than to decode, and a few values take no time to look at.
    if not _plainly_within_limits(document, len(body) // 64):
        check_limits(body)
    return document


def decode(body: bytes) -> dict[str, Any]:
    """Decodes a body that has passed `check_limits`, or is no longer than `SAFE_TO_DECODE`."""
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        try:
            document = _decode(body)
        except msgspec.DecodeError:
            document = _decode(_mended(body))
    except NOT_JSON:
        raise Refusal(400, "invalid_json", "the request is not valid JSON in UTF-8") from None
    if type(document) is not dict:
        raise Refusal(400, "invalid_json", "the request must be a JSON object")
    return document


def compact(text: str) -> str:
    """Returns JSON without its white space. Other text, and JSON too deep to read, is unchanged."""
    data = text.encode()
    try:
        if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
            check_limits(data)
        try:
            return msgspec.json.format(text, indent=-1)
        except msgspec.DecodeError:
            return msgspec.json.format(_mended(data), indent=-1).decode()
    except (*NOT_JSON, Refusal):
        return text


def _mended(text: bytes) -> bytes:
    """Writes U+FFFD for each escape of half a surrogate pair, which is left of a cut emoji."""
    # While the escapes are searched, each backslash must be the start of one.
    apart = text.replace(b"\\\\", b"\xff")
    if b"\xff" in text or not _LONE_SURROGATE.search(apart):
        raise msgspec.DecodeError("the fault is another")
    return _LONE_SURROGATE.sub(rb"\\ufffd", apart).replace(b"\xff", b"\\\\")


def check_limits(body: bytes) -> None:
    """Measures the brackets, commas and digits outside strings, before any object is built."""
    if len(body) <= _SMALL:  # Most such bodies pass even if their strings count too.
        marks = body.translate(_TO_MARKS, _NOT_STRUCTURE)
        if marks.count(b"[") < MAX_DEPTH and len(marks) <= min(MAX_DIGITS, MAX_VALUES):
            return
    marks = b"".join(_marks(body))
    if b"0" * (MAX_DIGITS + 1) in marks:
        raise Refusal(413, "too_large", f"a number has more than {MAX_DIGITS} digits")
    structure = marks.translate(None, b"0")
    closed = structure.count(b"]")
    if max(closed, len(structure) - closed) > MAX_VALUES:
        raise _too_many()
    if _too_deep(structure.replace(b",", b"").rstrip(b"[") + b"."):
        raise Refusal(400, "too_deep", f"the request nests more than {MAX_DEPTH} levels deep")


def _plainly_within_limits(document: dict[str, Any], most_values: int) -> bool:
    """False leaves the question open. A value that a duplicate key replaced is not looked at."""
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            if type(value) is dict or type(value) is list:
                if (most_values := most_values - len(value)) < 0:
                    return False
                below += value.values() if type(value) is dict else value
            elif type(value) is not str and len(msgspec.json.encode(value)) > MAX_DIGITS:
                return False
        if not (level := below):
            return True
    return False


def _marks(body: bytes) -> Iterator[bytes]:
    """Yields the brackets, commas and digits outside strings, by windows to copy no large body."""
    start = quotes = 0
    while start < len(body):
        found = _past_backslashes(body, start + _WINDOW)  # No escape is cut in two.
        assert found is not None
        pieces = _between_quotes(body[start : (start := found.end())])
        yield b"".join(pieces[quotes % 2 :: 2]).translate(_TO_MARKS, _NOT_STRUCTURE)
        quotes += len(pieces) - 1
        if quotes > 4 * MAX_VALUES:  # A value brings at most two strings: its key and itself.
            raise _too_many()


def _between_quotes(text: bytes) -> list[bytes]:
    if b"\\" not in text:
        return text.split(b'"')
    pieces = _split_at_quotes(b" " + text)
    if any(map(_ends_in_backslash, pieces)):  # Several in a row, so pairs must be taken out first.
        return _split_at_quotes(b" " + text.replace(b"\\\\", b"  "))
    return pieces


def _too_many() -> Refusal:
    return Refusal(413, "too_large", f"the request has more than {MAX_VALUES:,} JSON values")
