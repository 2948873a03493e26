"""Bounds a peer's bytes, and tames the errors of the libraries that read them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from underseal_core.errors import Check, Error, FormatError, TooLarge, VerificationError
from underseal_core.schema import printable

T = TypeVar("T")

_QUOTATION = re.compile(r"""["`]| '""")


def excerpt(text: object) -> str:
    """Shortens text that a peer may have chosen to one printable line."""
    return printable(" ".join(str(text)[:400].split()))


def limit(data: bytes | str, most: int, what: str) -> None:
    if len(data) > most:
        raise TooLarge(f"{what} is larger than {most:,} bytes")


@contextmanager
def failing_as(error: Callable[[str], Error]) -> Iterator[None]:
    """Turns whatever a library raises into `error(reason)`.

    The parsers behind these calls raise many undocumented types on hostile input, and a panic in
    Rust arrives as a `BaseException` of a class that cannot be imported.
    """
    try:
        yield
    except Error:
        raise
    except BaseException as cause:
        if not isinstance(cause, Exception) and type(cause).__name__ != "PanicException":
            raise
        raise error(excerpt(cause) or type(cause).__name__) from None


@contextmanager
def parsing(what: str) -> Iterator[None]:
    with failing_as(lambda reason: FormatError(f"{what} is malformed: '{reason}'")):
        yield


@contextmanager
def checking(check: Check) -> Iterator[None]:
    """Reports a failure inside the block, of a verifier or a parser, as a failure of `check`.

    Its text ends before any quotation. A relay can rewrite evidence, and would pose in the error.
    """
    try:
        yield
    except FormatError as error:
        raise VerificationError(check, _unquoted(str(error))) from None
    except VerificationError as error:
        raise VerificationError(check, _unquoted(error.detail)) from None


def _unquoted(text: str) -> str:
    return _QUOTATION.split(text, maxsplit=1)[0].rstrip(" :(")


def read_json(data: bytes, kind: type[T], what: str) -> T:
    """Reads a vendor's document, which may gain keys but is never large."""
    limit(data, 1 << 20, what)
    with parsing(what):
        return msgspec.json.decode(data, type=kind)
