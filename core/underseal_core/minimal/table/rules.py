"""The words in which the table is written.

A rule takes a decoded JSON value and returns what to send in its place, or raises `Unfit`. Objects
that belong to the API are allow-lists of exact names, so no other spelling of a key gets through
to a server that matches keys loosely. Only `data` lets an object pass unread.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Raw

Rule = Callable[[Any], Any]

# What a rule returns for a field that is not to be sent.
OMIT: Any = object()

_DATA_URL = re.compile(r"data:([\w.+-]{1,80}/[\w.+-]{1,80})(?:;[^;,]{0,300}){0,8};base64,", re.A)
# Any other ending could be part of a name, as in `letter.alice`.
_EXTENSION = re.compile(r"\.(?:pdf|txt|md|csv|tsv|json|xml|html|rtf|odt|docx?|pptx?|xlsx?)\Z")


class Unfit(Exception):
    """Gathers the place of the value, innermost first, while it unwinds."""

    def __init__(self, reason: str, code: str = "invalid_field") -> None:
        self.reason = reason
        self.code = code
        self.place: list[str | int] = []


def data(value: Any) -> Any:
    """The user's own JSON, such as a schema or a tool's arguments: kept as it is."""
    return value


def drop(value: Any) -> Any:
    return OMIT


def text(value: Any) -> str:
    if type(value) is not str:
        raise Unfit("must be a string")
    return value


def flag(value: Any) -> bool:
    if type(value) is not bool:
        raise Unfit("must be true or false")
    return value


def number(value: Any) -> int | float:
    """Python writes 1.0 where JavaScript writes 1, so both leave as 1."""
    if type(value) is int:
        return value
    if type(value) is not Raw or not math.isfinite(real := float(bytes(value))):
        raise Unfit("must be a number")
    return int(real) if real.is_integer() and abs(real) < 2**53 else real


def integer(value: Any) -> int:
    if type(whole := number(value)) is not int:
        raise Unfit("must be a whole number")
    return whole


def count(value: Any) -> int:
    if (whole := integer(value)) < 1:
        raise Unfit("must be at least 1")
    return whole


def between(least: int, most: int) -> Rule:
    def rule(value: Any) -> int:
        if not least <= (whole := integer(value)) <= most:
            raise Unfit(f"must be from {least} to {most:,}")
        return whole

    return rule


def tokens(value: Any) -> Any:
    if type(value) is not list or not set(map(type, value)) <= {int}:
        raise Unfit("must be a list of token numbers")
    return value


def prompts(value: Any) -> Any:
    """A string or a list of tokens, or a batch of either."""
    if type(value) is not list:
        return text(value)
    if value and type(value[0]) is int:
        return tokens(value)
    return Each(tokens if value and type(value[0]) is list else text)(value)


def _not_inline() -> Unfit:
    return Unfit("must hold the media itself, in base64; nothing is fetched", "media_not_inline")


def data_url(value: Any) -> str:
    found = _DATA_URL.match(text(value))
    if not found:
        raise _not_inline()
    head = f"data:{found[1]};base64,"
    # A parameter can hold the file's name.
    return text(value) if found[0] == head else head + text(value)[found.end() :]


def inline(value: Any) -> str:
    """Bare base64, or a data URL. Every other address has a colon, and base64 has none."""
    return data_url(value) if ":" in text(value) else text(value)


def file_name(value: Any) -> str:
    extension = _EXTENSION.search(text(value)[-6:].lower())
    return "file" + (extension[0] if extension else "")


class Refuse:
    """A field that cannot be honoured. Values that ask for nothing are dropped instead."""

    def __init__(self, reason: str, harmless: tuple[Any, ...] = ()) -> None:
        self.reason = reason
        # Go's clients write what is unset as empty. An empty object can turn a feature on.
        self.harmless = ("", [], *harmless)

    def __call__(self, value: Any) -> Any:
        if value in self.harmless:
            return OMIT
        raise Unfit(f"is refused: {self.reason}", "unsupported_field")


class Each:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def __call__(self, value: Any) -> list[Any]:
        if type(value) is not list:
            raise Unfit("must be a list")
        rule = self.rule
        kept: list[Any] = []
        try:
            for item in value:
                kept.append(rule(item))
        except Unfit as unfit:
            unfit.place.append(len(kept))
            raise
        return kept


class Either:
    """A shorthand string, or the longer form."""

    def __init__(self, rule: Rule, string: Rule = text) -> None:
        self.rule = rule
        self.string = string

    def __call__(self, value: Any) -> Any:
        return self.string(value) if type(value) is str else self.rule(value)


class Shape:
    """An object of the API. Its keys leave sorted, and a null is the same as an absent key.

    `verbatim` keeps their order, for objects that a chat template prints into the prompt.
    `nullable` names the keys for which a null means something.
    """

    def __init__(
        self, rules: Mapping[str, Rule], *, verbatim: bool = False, nullable: tuple[str, ...] = ()
    ) -> None:
        self.rules = rules
        self.verbatim = verbatim
        self.nullable = nullable

    def __call__(self, value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            raise Unfit("must be an object")
        rules = self.rules
        kept: dict[str, Any] = {}
        try:
            for name in value if self.verbatim else sorted(value):
                item = value[name]
                if item is None:
                    if name in self.nullable:
                        kept[name] = None
                elif name not in rules:
                    raise Unfit("is not a field that this service takes", "unknown_field")
                elif (item := rules[name](item)) is not OMIT:
                    kept[name] = item
        except Unfit as unfit:
            unfit.place.append(name)
            raise
        return kept


class ByType:
    """One of several objects, told apart by their `type`."""

    def __init__(
        self,
        kinds: Mapping[str, Mapping[str, Rule]],
        *,
        common: Mapping[str, Rule] | None = None,
        default: str | None = None,
        verbatim: bool = False,
        code: str = "unsupported_field",
    ) -> None:
        self.shapes = {
            kind: Shape({"type": text, **(common or {}), **rules}, verbatim=verbatim)
            for kind, rules in kinds.items()
        }
        self.default = default
        self.code = code

    def __call__(self, value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            raise Unfit("must be an object")
        kind = value.get("type")
        kind = self.default if kind is None else kind
        if type(kind) is not str or kind not in self.shapes:
            unfit = Unfit(f"must be one of: {', '.join(self.shapes)}", self.code)
            unfit.place.append("type")
            raise unfit
        return self.shapes[kind](value)
