"""Reads JSON that jq, serde and Python must all understand alike.

dstack reads `app-compose.json` with the first two. So only one spelling of a document is
released: the one that `jq .` prints.
"""

import json
from codecs import BOM_UTF8
from collections import Counter
from itertools import zip_longest
from typing import Any

from underseal_core.errors import ConfigError
from underseal_core.node_file.common import yaml_source
from underseal_core.node_file.common.compare import Problems, refuse
from underseal_core.node_file.common.yaml_source import Place, entries, spell
from underseal_core.schema import printable

MAX_SIZE = 2 * yaml_source.MAX_SIZE  # Room for the escapes in the largest compose text.
_MAX_DEPTH = 4
REWRITE_HINT = (
    "hint: `underseal-publisher check-compose --rewrite` prints the one form that is released"
)


def dump(root: dict[str, Any]) -> bytes:
    return f"{json.dumps(root, indent=2, ensure_ascii=False)}\n".encode()


def first_difference(found: bytes, wanted: bytes) -> int | None:
    """Returns the number of the first line that differs."""
    lines = zip_longest(found.splitlines(True), wanted.splitlines(True))
    return next((number for number, (one, other) in enumerate(lines, 1) if one != other), None)


class JsonDocument:
    def __init__(self, data: bytes, source: str) -> None:
        self.source, self._data = source, data
        if len(data) > MAX_SIZE:
            raise ConfigError(f"{source}: larger than {MAX_SIZE:,} bytes")
        try:
            root = json.loads(data.decode("utf-8-sig"), object_pairs_hook=self._object)
        except UnicodeDecodeError:
            raise ConfigError(f"{source}: not UTF-8 text; save it as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{source}: not valid JSON: {error}") from None
        if not isinstance(root, dict):
            raise ConfigError(f"{source}: not a JSON object")
        self.root: dict[str, Any] = root
        refuse(self, _unclear(root, ()))

    def refusal(self, place: Place, reason: str) -> ConfigError:
        return ConfigError(f"{self.source}: {printable(spell(place))}: {reason}")

    def require_canonical(self) -> None:
        if number := first_difference(self._data, dump(self.root)):
            line = b"".join(self._data.splitlines(True)[number - 1 : number])
            raise ConfigError(
                f"{self.source}:{number}: not allowed: {_difference(line)}\n{REWRITE_HINT}"
            )

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        counts = Counter(key for key, _ in pairs)
        twice = (key for key, count in counts.items() if count > 1)
        refuse(self, (((key,), "this key is given twice, and parsers differ") for key in twice))
        return dict(pairs)


def _unclear(value: Any, place: Place) -> Problems:
    if value is None:
        yield place, "null is not allowed: to jq the key is there, and to serde it is not"
    elif len(place) > _MAX_DEPTH:
        yield place, "nested too deeply"
    else:
        for key, item in entries(value):
            yield from _unclear(item, (*place, key))


def _difference(line: bytes) -> str:
    if line.startswith(BOM_UTF8):
        return "a byte order mark, which dstack cannot read"
    if line.endswith(b"\r\n"):
        return "lines that end with CRLF, not LF"
    return "other spacing, escapes or numbers than `jq .` prints"
