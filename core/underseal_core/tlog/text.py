"""The fields of C2SP's text formats. Each value has one spelling, and all others are refused."""

import binascii
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable

from underseal_core.errors import FormatError
from underseal_core.tlog.merkle import HASH_SIZE

_DECIMAL = re.compile(rb"0|[1-9][0-9]{0,18}")
_MAX_PATH = 63


def decimal(field: bytes, what: str) -> int:
    if not _DECIMAL.fullmatch(field) or int(field) >> 63:
        raise FormatError(f"{what} is not a plain decimal number below 2^63")
    return int(field)


def base64(field: bytes, what: str) -> bytes:
    try:
        value = b64decode(field)
    except binascii.Error:
        value = b""
    if b64encode(value) != field:
        raise FormatError(f"{what} is not canonical base64")
    return value


def digest(field: bytes, what: str) -> bytes:
    value = base64(field, what)
    if len(value) != HASH_SIZE:
        raise FormatError(f"{what} is not {HASH_SIZE} bytes long")
    return value


def parse_numbered_path(data: bytes, word: str) -> tuple[int, tuple[bytes, ...], bytes]:
    """Reads `WORD NUMBER`, a hash per line and an empty line, and returns what follows too."""
    header, blank, rest = data.partition(b"\n\n")
    first, *lines = header.split(b"\n", _MAX_PATH + 1)
    label, _, number = first.partition(b" ")
    if not blank or label != word.encode() or len(lines) > _MAX_PATH:
        raise FormatError(f"expected `{word} NUMBER`, up to {_MAX_PATH} hashes and an empty line")
    return decimal(number, word), tuple(digest(line, "a proof's hash") for line in lines), rest


def encode_numbered_path(word: str, number: int, path: Iterable[bytes], rest: bytes) -> bytes:
    return b"\n".join([f"{word} {number}".encode(), *map(b64encode, path), b"", rest])
