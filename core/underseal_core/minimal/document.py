"""Reading a JSON request within limits."""

import codecs
from typing import Any

import msgspec

from underseal_core.errors import Refusal

MAX_DEPTH = 64
# A value costs far more memory and time than its text, so a limit on bytes is not enough.
MAX_VALUES = 500_000

# Fractions stay as they were written: a float could round a number in a schema or an argument.
_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
_ONE_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def read(body: bytes) -> dict[str, Any]:
    """Of duplicate keys the last one counts. Lone surrogates and bad UTF-8 are refused."""
    _check_limits(body)
    try:
        document = _decode(body.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise Refusal(400, "invalid_json", "the request is not valid JSON in UTF-8") from None
    if type(document) is not dict:
        raise Refusal(400, "invalid_json", "the request must be a JSON object")
    return document


def _check_limits(body: bytes) -> None:
    """Measures the brackets and commas outside strings, before any object is built."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = body.translate(_ONE_BRACKET, _NOT_STRUCTURE)
    # A value brings at most two strings: its key and itself.
    pieces = marks.split(b'"', 4 * MAX_VALUES + 1)
    structure = b"".join(pieces[::2])
    if len(pieces) > 4 * MAX_VALUES + 1 or len(structure) - structure.count(b"]") > MAX_VALUES:
        raise Refusal(413, "too_large", f"the request has more than {MAX_VALUES:,} JSON values")
    brackets = structure.replace(b",", b"")
    for _ in range(MAX_DEPTH):
        if b"[]" not in brackets:
            return
        brackets = brackets.replace(b"[]", b"")  # Takes off the innermost level.
    if brackets:
        raise Refusal(400, "too_deep", f"the request nests more than {MAX_DEPTH} levels deep")
