"""The border between a peer's bytes and the libraries that read them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from underseal_core.errors import Check, Error, FormatError, TooLarge, VerificationError

T = TypeVar("T")


def printable(text: object) -> str:
    """Text that a peer may have chosen, as one short line that is safe in a terminal."""
    return ascii(" ".join(str(text)[:400].split()))[1:-1]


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
        raise error(printable(cause) or type(cause).__name__) from None


@contextmanager
def parsing(what: str) -> Iterator[None]:
    with failing_as(lambda reason: FormatError(f"{what} is malformed: {reason}")):
        yield


@contextmanager
def checking(check: Check) -> Iterator[None]:
    """Whatever fails inside, a nested verifier or a parser, fails `check`."""
    try:
        yield
    except FormatError as error:
        raise VerificationError(check, str(error)) from None
    except VerificationError as error:
        raise VerificationError(check, error.detail) from None


def read_json(data: bytes, kind: type[T], what: str) -> T:
    """Reads a vendor's document, which may gain keys but is never large."""
    limit(data, 1 << 20, what)
    with parsing(what):
        return msgspec.json.decode(data, type=kind)
