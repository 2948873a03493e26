"""Reads YAML as Docker Compose does, with the line of each key.

What is checked here must be what Compose runs, and the two use different parsers. So `no` and
`443:8443` are text, as in YAML 1.2, and what parsers of that version differ on is refused.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from underseal_core.errors import ConfigError

Place = tuple[str | int, ...]

MAX_SIZE = 100 << 10  # The configuration is one variable, and Linux allows one 128 KiB.
MAX_DEPTH = 12

_CONSTANTS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"0|[1-9][0-9]{0,8}")
# Compose's parser takes more for a number than YAML 1.2 does, and it drops underscores first.
_NUMBER = re.compile(
    r"[-+]?(0x[0-9a-f]+|0o[-+]?[0-7]+|0b[-+]?[01]+|\.inf|\.nan"
    r"|(\.[0-9]+|[0-9]+(\.[0-9]*)?)(e[-+]?[0-9]+)?)",
    re.IGNORECASE,
)
_DATE = re.compile(r"[0-9]{4}-[0-9]{1,2}-[0-9]{1,2}([Tt ]+[0-9]{1,2}:.*)?")


def _plain_text(text: str) -> bool:
    """Whether Compose takes this, unquoted, for neither a number nor a date."""
    return not (_NUMBER.fullmatch(text.replace("_", "")) or _DATE.fullmatch(text))


def entries(value: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def spell(place: Place) -> str:
    """Writes a place as `key.key[index]`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place)[1:201]


class Document:
    def __init__(self, data: bytes, source: str) -> None:
        self.source = source
        self._lines: dict[Place, int] = {(): 1}
        self._text = _decode(data, source)
        try:
            self.root = self._read(yaml.parse(self._text, yaml.SafeLoader))
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise ConfigError(f"{source}:{line}: not valid YAML: {error.problem}") from None
        except (ValueError, OverflowError):  # PyYAML lets the errors of `int` and `chr` through.
            reason = "a number in an escape or a directive is too large"
            raise ConfigError(f"{source}: not valid YAML: {reason}") from None

    def get(self, place: Place) -> Any:
        """The value at a place, or None."""
        value = self.root
        for key in place:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def words(self, place: Place) -> list[str]:
        """The list at a place, or none."""
        value = self.get(place)
        return [str(item) for item in value] if isinstance(value, list) else []

    def name(self, place: Place) -> str:
        """Writes `file:line: key.key[index]`. A missing key has its nearest parent's line."""
        known = place
        while known not in self._lines:
            known = known[:-1]
        return f"{self.source}:{self._lines[known]}" + (f": {spell(place)}" if place else "")

    def refusal(self, place: Place, reason: str) -> ConfigError:
        return ConfigError(f"{self.name(place)}: {reason}")

    def _read(self, events: Iterator[Any]) -> Any:
        next(events)
        start = next(events)
        if not isinstance(start, yaml.DocumentStartEvent):
            raise self.refusal((), "the file is empty")
        if start.version or start.tags:
            raise self.refusal((), "YAML directives are not allowed")
        root = self._value(next(events), events, (), False)
        next(events)
        if not isinstance(event := next(events), yaml.StreamEndEvent):
            raise self._at(event, (), "only one YAML document is allowed: Compose would merge them")
        if not isinstance(root, dict):
            raise self.refusal((), "not a compose file: it must be a mapping with `services`")
        return root

    def _at(self, event: Any, place: Place, reason: str) -> ConfigError:
        self._lines[place] = event.start_mark.line + 1
        return self.refusal(place, reason)

    def _value(self, event: Any, events: Iterator[Any], place: Place, flow: bool) -> Any:
        self._lines.setdefault(place, event.start_mark.line + 1)
        if event.anchor is not None:
            raise self._at(event, place, "anchors and aliases are not allowed; write the value out")
        if event.tag is not None:
            raise self._at(event, place, "YAML tags are not allowed")
        if isinstance(event, yaml.ScalarEvent):
            return self._scalar(event, place, flow)
        if len(place) >= MAX_DEPTH:
            raise self._at(event, place, "nested too deeply")
        flow = bool(event.flow_style)
        if isinstance(event, yaml.SequenceStartEvent):
            items: list[Any] = []
            while not isinstance(event := next(events), yaml.SequenceEndEvent):
                items.append(self._value(event, events, (*place, len(items)), flow))
            return items
        mapping: dict[str, Any] = {}
        while not isinstance(event := next(events), yaml.MappingEndEvent):
            # A collection as a key has no place of its own, so its depth would not be counted.
            nested = isinstance(event, yaml.CollectionStartEvent)
            key = None if nested else self._value(event, events, place, flow)
            if not isinstance(key, str) or "\n" in key:
                raise self._at(event, place, "a key must be text")
            if key in mapping:
                raise self._at(event, (*place, key), "this key is given twice")
            self._lines[*place, key] = event.start_mark.line + 1
            mapping[key] = self._value(next(events), events, (*place, key), flow)
        return mapping

    def _scalar(self, event: Any, place: Place, flow: bool) -> str | int | bool | None:
        text: str = event.value
        if event.style == "|":
            return text
        if event.style == ">" or event.start_mark.line != event.end_mark.line:
            raise self._at(event, place, "folded text is not allowed; use one line, or `|`")
        if event.style == '"' and "\\" in self._text[event.start_mark.index : event.end_mark.index]:
            raise self._at(event, place, "escapes are not allowed; write the characters out")
        if event.style:
            return text
        if text == "<<":
            raise self._at(event, place, "merge keys (`<<`) are not allowed; write the keys out")
        if text in _CONSTANTS:
            return _CONSTANTS[text]
        if _INTEGER.fullmatch(text):
            return int(text)
        if not _plain_text(text) or (flow and re.search("[:?]", text)):
            reason = f"parsers differ on whether `{text:.80}` is text; quote it, or choose another"
            raise self._at(event, place, reason)
        return text


def _decode(data: bytes, source: str) -> str:
    if len(data) > MAX_SIZE:
        raise ConfigError(f"{source}: larger than {MAX_SIZE:,} bytes")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{source}: not UTF-8 text; save it as UTF-8") from None
    # YAML 1.1 has more line breaks than editors show, and one in a comment would hide a key.
    for number, line in enumerate(re.split(r"\r?\n", text), 1):
        if not line.isprintable():
            found = next(character for character in line if not character.isprintable())
            name = "a tab" if found == "\t" else f"the invisible character U+{ord(found):04X}"
            raise ConfigError(f"{source}:{number}: {name} is not allowed")
    return text
