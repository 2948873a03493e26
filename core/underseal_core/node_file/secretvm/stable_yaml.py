"""Writes YAML that SecretVM's deployment leaves as it is, byte for byte.

The platform parses a compose file and dumps it again before it is measured, as the npm package
`yaml` does at its defaults. This writes what that would. Text that it would fold or escape is
refused instead, since `Document` reads neither.
"""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from underseal_core.errors import ConfigError
from underseal_core.node_file.common.yaml_source import Document, Place, entries, spell

_WIDTH = 80
_LONG_KEY = 58  # After a longer key, a long value moves to the next line.
# What YAML 1.2's core schema reads as null, a boolean or a number.
_NOT_TEXT = re.compile(
    r"|~|null|Null|NULL|true|True|TRUE|false|False|FALSE|0o[0-7]+|0x[0-9a-fA-F]+"
    r"|[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"
)
_SYNTAX = re.compile(r"""\A[ ,\[\]{}#&*!|>'"%@`]|\A[?-]( |\Z)|: | #|[ :]\Z""")
_BREAK = re.compile(r"[^ ] [^ ]")
_REWRITTEN = "SecretVM would rewrite this file before it is measured, and clients would refuse it"


class _UnwritableError(Exception):
    def __init__(self, place: Place, reason: str) -> None:
        self.place, self.reason = place, f"SecretVM would rewrite this text, as {reason}"


def dump(root: dict[str, Any]) -> bytes:
    try:
        return _text(root).encode()
    except _UnwritableError as error:
        raise ConfigError(f"{spell(error.place)}: {error.reason}") from None


def require_stable(data: bytes, document: Document) -> None:
    """Raises `ConfigError` unless the platform would measure these very bytes."""
    try:
        wanted = _text(document.root)
    except _UnwritableError as error:
        raise document.refusal(error.place, error.reason) from None
    pairs = zip_longest(data.decode().splitlines(True), wanted.splitlines(True), fillvalue="")
    for number, (found, line) in enumerate(pairs, 1):
        if found != line:
            raise ConfigError(
                f"{document.source}:{number}: {_REWRITTEN}: {_change(found, line)}\n"
                "hint: `underseal-publisher check-compose --rewrite` prints the form that it keeps"
            )


def _change(found: str, wanted: str) -> str:
    if found.startswith("\ufeff"):
        return "it drops the byte order mark"
    if found.endswith("\r\n"):
        return "it ends lines with LF, not CRLF"
    if not found.strip() or found.lstrip().startswith("#"):
        return "it drops comments and blank lines"
    if f"{found}\n" == wanted:
        return "it ends the last line"
    return f"this line becomes `{wanted.rstrip():.200}`"


def _text(root: dict[str, Any]) -> str:
    return "".join(f"{line}\n" for line in _lines(root, ()))


def _lines(collection: Any, place: Place) -> Iterator[str]:
    for key, item in entries(collection):
        inner = (*place, key)
        head = "-" if isinstance(key, int) else f"{_one_line(key, inner)}:"
        if isinstance(item, dict | list) and item:
            rest = list(_lines(item, inner))
            yield f"- {rest.pop(0)}" if isinstance(key, int) else head
        else:
            first, *rest = _scalar(item, inner)
            yield f"{head} {first}"
        yield from (line and f"  {line}" for line in rest)


def _scalar(value: Any, place: Place) -> list[str]:
    if not isinstance(value, str):
        return ["null" if value is None else str(value).lower()]
    if not value.replace("\n", "").isprintable():
        raise _UnwritableError(place, "it holds an invisible character")
    room = _WIDTH - 2 * len(place)
    if "\n" in value:
        return ["|", *_block(value, place, room)]
    text = _one_line(value, place)
    breaks = text != value or " " in text or len(str(place[-1])) > _LONG_KEY
    if breaks and _length(text) > room + 1:
        raise _UnwritableError(place, "it is long, and has spaces or needs quotes")
    return [text]


def _one_line(text: str, place: Place) -> str:
    if not _NOT_TEXT.fullmatch(text) and not _SYNTAX.search(text):
        return text
    if '"' in text and "'" not in text:
        return f"'{text}'"
    if '"' in text or "\\" in text:
        raise _UnwritableError(place, "it needs escapes")
    return f'"{text}"'


def _block(text: str, place: Place, room: int) -> list[str]:
    *lines, last = text.split("\n")
    if last or text[0] in " \n" or not lines[-1].strip():
        raise _UnwritableError(place, "it does not start with a word and end with one line break")
    fits = all(_length(line) <= room for line in lines)
    # The dumper gives up folding a block in which a line has no place to break.
    stuck = (
        len(line) > room + 1 and line[0] != " " and not _BREAK.search(line[: room + 2])
        for line in lines
    )
    if not fits and not any(stuck):
        raise _UnwritableError(
            place,
            f"it folds lines of over {room} characters, unless one starts with a word "
            f"of {room + 2} or more",
        )
    return lines


def _length(text: str) -> int:
    """Returns a text's length in UTF-16 code units, as JavaScript counts."""
    return len(text.encode("utf-16-le")) // 2
