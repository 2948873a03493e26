"""Typed records: JSON on the wire, TOML in files that people write. Unknown keys are refused."""

import re
import tomllib
from hashlib import sha256
from typing import Annotated, TypeVar, dataclass_transform

import msgspec

from underseal_core.errors import ConfigError, FormatError

T = TypeVar("T")

Sha256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Sha384 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{96}\Z")]
# A node's name is a path segment at the relay.
NodeName = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,62}\Z")]
# Names reach terminals and reports, so they are printable ASCII.
Label = Annotated[str, msgspec.Meta(pattern=r"\A[!-~]{1,200}\Z")]
Time = Annotated[int, msgspec.Meta(ge=0, le=253402300799)]  # POSIX seconds, up to the year 9999.

_FIXES = (
    (r"Expected `(int|float|bool)[^`]*`, got `str`", "write it without quotes"),
    (r"Expected `str[^`]*`, got `(int|float|bool)`", "put it in quotes"),
    (r"Expected `array[^`]*`, got `str`", 'write a list, like ["one"]'),
    (r"Object missing required field", "add it"),
    (r"Object contains unknown field", "check its spelling, and which [table] it stands under"),
)


@dataclass_transform(frozen_default=True)
class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()


def printable(text: str) -> str:
    """Escapes whatever in a peer's text could break a line or steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def to_json(record: object) -> bytes:
    return msgspec.json.encode(record)


def from_json(data: bytes, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        # The message can quote a key that the peer chose.
        raise FormatError(f"{what} is malformed: {str(error)[:200]!a}") from None


def from_toml(data: bytes, kind: type[T], source: str) -> T:
    """Reads a record from TOML. A `ValueError` of its own is reported with its place."""
    try:
        return msgspec.convert(tomllib.loads(data.decode("utf-8-sig")), kind)
    except UnicodeDecodeError:
        raise ConfigError(f"{source}: not UTF-8 text; save it as UTF-8") from None
    except msgspec.ValidationError as error:
        # It can quote a key, and TOML has escapes.
        message = printable(str(error))
        problem, _, key = re.sub(r"\\+[AZ]", "", message).partition(" - at `$.")
        place = f"{source}: {key.rstrip('`')}" if key else source
        fix = next((f"; {fix}" for pattern, fix in _FIXES if re.match(pattern, problem)), "")
        raise ConfigError(f"{place}: {problem}{fix}") from None
    except (ValueError, RecursionError) as error:  # tomllib lets the errors of `int` through.
        raise ConfigError(f"{source}: not valid TOML: {error}") from None
