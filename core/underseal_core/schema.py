"""Typed records: JSON on the wire, TOML in files that people write. Unknown keys are refused."""

import re
import tomllib
from hashlib import sha256
from typing import Annotated, TypeVar, dataclass_transform

import msgspec

from underseal_core.errors import ConfigError, FormatError

T = TypeVar("T")

_FORMS: dict[str, str] = {}  # The words for each pattern, by how msgspec quotes it.


def form(pattern: str, words: str) -> msgspec.Meta:
    """Requires a whole text to match `pattern`. An error gives `words` in its place."""
    whole = rf"\A{pattern}\Z"
    _FORMS[repr(whole)] = words
    return msgspec.Meta(pattern=whole)


Sha256 = Annotated[str, form("[0-9a-f]{64}", "64 hex digits in lower case")]
Sha384 = Annotated[str, form("[0-9a-f]{96}", "96 hex digits in lower case")]
# A node's name is a path segment at the relay.
NodeName = Annotated[
    str,
    form(
        "[A-Za-z0-9][A-Za-z0-9._-]{0,62}",
        "1 to 63 letters, digits, dots, dashes and underscores, starting with a letter or digit",
    ),
]
# Names reach terminals and reports, so they are printable ASCII.
Label = Annotated[str, form("[!-~]{1,200}", "1 to 200 printable ASCII characters, with no space")]
Time = Annotated[int, msgspec.Meta(ge=0, le=253402300799)]  # POSIX seconds, up to the year 9999.

# tomllib's time and memory grow with the square of a key's parts, and monitors read others' files.
_MOST_DOTS = 64
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = rf"(?<![^\n\[{{,])(?:{_KEY_PART}\.){{{_MOST_DOTS + 1}}}"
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


def explain(error: Exception) -> str:
    """Returns msgspec's message, with words in place of a pattern."""
    return re.sub(
        r"\AExpected `str` matching regex (.*?)(?= - at `|\Z)",
        lambda found: f"Expected {_FORMS.get(found[1], 'text of another form')}",
        str(error),
    )


def to_json(record: object) -> bytes:
    return msgspec.json.encode(record)


def from_json(data: bytes, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        # The message can quote a key that the peer chose.
        raise FormatError(f"{what} is malformed: {explain(error)[:200]!a}") from None


def from_toml(data: bytes, kind: type[T], source: str) -> T:
    """Reads a record from TOML. A `ValueError` of its own is reported with its place."""
    try:
        text = data.decode("utf-8-sig")
        if re.search(_DEEP_KEY, text):
            raise ConfigError(f"{source}: a key has more than {_MOST_DOTS} dots")
        return msgspec.convert(tomllib.loads(text), kind)
    except UnicodeDecodeError:
        raise ConfigError(f"{source}: not UTF-8 text; save it as UTF-8") from None
    except msgspec.ValidationError as error:
        # It can quote a key, and TOML has escapes.
        problem, _, key = printable(explain(error)).partition(" - at `$.")
        place = f"{source}: {key.rstrip('`')}" if key else source
        fix = next((f"; {fix}" for pattern, fix in _FIXES if re.match(pattern, problem)), "")
        raise ConfigError(f"{place}: {problem}{fix}") from None
    except (ValueError, RecursionError) as error:  # tomllib lets the errors of `int` through.
        raise ConfigError(f"{source}: not valid TOML: {error}") from None
