"""The parts of a message, and the rules that encoder and decoder both hold them to."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from underseal_core.errors import FormatError

Fields = Sequence[tuple[str, str]]  # Latin-1, with names in lower case.

# The framing indicator is the sum of these two bits.
RESPONSE = 1
INDETERMINATE = 2

# RFC 9110, section 5.6.2. A colon is no part of a token, so no pseudo-field passes.
_TOKEN = r"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
_NAME = re.compile(_TOKEN)
# RFC 9113, section 8.2.1.
_VALUE = re.compile(r"(?![ \t])[\x01-\x09\x0b\x0c\x0e-\xff]*(?<![ \t])")
# Method, scheme, authority and path. None may hold a space, so spaces can join them.
_CONTROL_DATA = re.compile(_TOKEN + r" [A-Za-z][-+.0-9A-Za-z]* [!-~]* (?:/[!-~]*|\*)")


class RequestHead(NamedTuple):
    method: str
    scheme: str
    authority: str
    path: str  # With the query.
    fields: Fields = ()


class ResponseHead(NamedTuple):
    status: int
    fields: Fields = ()


def check_control_data(parts: Sequence[str]) -> None:
    if not _CONTROL_DATA.fullmatch(" ".join(parts)):
        raise FormatError("the request's method, scheme, authority or path is not valid")


def check_final_status(status: int) -> None:
    if not 200 <= status <= 599:
        raise FormatError("the response's status is not valid")


def checked_field(name: str, value: str) -> tuple[str, str]:
    if not _NAME.fullmatch(name):
        raise FormatError("a field's name is not a token")
    if not _VALUE.fullmatch(value):
        raise FormatError("a field's value has a forbidden character, or space at one end")
    return name.lower(), value
