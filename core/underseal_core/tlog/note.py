"""C2SP signed-note: a text and its signature lines. `keys` checks and makes the signatures."""

import re
from base64 import b64encode
from collections.abc import Iterable
from typing import NamedTuple

from underseal_core.errors import FormatError, TooLarge
from underseal_core.tlog import text

MAX_SIZE = 256 << 10  # Room for 64 ML-DSA-44 lines.
MAX_SIGNATURES = 100
KEY_ID_SIZE = 4

_DASH = "\N{EM DASH} ".encode()
_CONTROL = re.compile(rb"[\x00-\x09\x0b-\x1f]")
_NAME = re.compile(r"[^\s+\x00-\x1f\ud800-\udfff]+")


class Signature(NamedTuple):
    name: str
    key_id: bytes
    value: bytes

    def encode(self) -> bytes:
        return b"%s%s %s\n" % (_DASH, self.name.encode(), b64encode(self.key_id + self.value))


class Note(NamedTuple):
    text: bytes  # With its final newline.
    signatures: tuple[Signature, ...]

    def encode(self) -> bytes:
        return self.text + b"\n" + b"".join(line.encode() for line in self.signatures)

    def signed(self, signatures: Iterable[Signature]) -> "Note":
        """Returns a copy with more signatures, each in place of any earlier one by its key."""
        by_key = {(line.name, line.key_id): line for line in (*self.signatures, *signatures)}
        return Note(self.text, tuple(by_key.values()))


def parse(data: bytes) -> Note:
    if len(data) > MAX_SIZE:
        raise TooLarge(f"a signed note is larger than {MAX_SIZE:,} bytes")
    body, blank, lines = data.rpartition(b"\n\n")
    if not blank:
        raise FormatError("a signed note has no empty line before its signatures")
    _decode(body)
    return Note(body + b"\n", parse_signatures(lines))


def parse_signatures(data: bytes) -> tuple[Signature, ...]:
    *lines, rest = data.split(b"\n", MAX_SIGNATURES)
    if rest or not lines:
        raise FormatError(f"a signed note must end with 1 to {MAX_SIGNATURES} signature lines")
    signatures = tuple(map(_signature, lines))
    if len({(line.name, line.key_id) for line in signatures}) < len(signatures):
        raise FormatError("a signed note has two lines by one key")
    return signatures


def key_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise FormatError("a key's name must not be empty or hold a space or a plus sign")
    return name


def _signature(line: bytes) -> Signature:
    name, _, encoded = line.removeprefix(_DASH).partition(b" ")
    value = text.base64(encoded, "a signature")
    if not line.startswith(_DASH) or len(value) <= KEY_ID_SIZE:
        raise FormatError("a signature line is malformed")
    return Signature(key_name(_decode(name)), value[:KEY_ID_SIZE], value[KEY_ID_SIZE:])


def _decode(data: bytes) -> str:
    if _CONTROL.search(data):
        raise FormatError("a signed note holds a control character")
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise FormatError("a signed note is not UTF-8") from None
