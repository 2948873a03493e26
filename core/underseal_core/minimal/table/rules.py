"""The rules in which the table is written. Each is a tagged record, so the table can be exported.

Objects that belong to the API are allow-lists of exact names, so no other spelling of a key gets
through to a server that matches keys loosely. A key that is not listed is dropped, and noted in
`DROPPED`. Only `Data` lets other objects pass.
"""

import math
import re
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from msgspec import Raw, field

from underseal_core.minimal.long_texts import is_raw_text
from underseal_core.schema import Record

OMIT: Any = object()  # What a rule returns for a field that is not to be sent.
# The place of each thing that the rules have dropped from one request, innermost name first.
DROPPED: ContextVar[list[list[str]]] = ContextVar("dropped")
MEDIA: ContextVar[list[str]] = ContextVar("media")  # Each image, sound and video that they kept.


class Unfit(Exception):
    """Says why a value breaks its rule. It gathers the value's place, innermost step first."""

    def __init__(self, reason: str, code: str = "invalid_field", *place: str | int) -> None:
        self.reason = reason
        self.code = code
        self.place = list(place)


class Rule(Record, tag_field="rule"):
    def apply(self, value: Any) -> Any:
        """Returns what to send in place of a decoded JSON value, or raises `Unfit`."""
        raise NotImplementedError


def applied(rule: Rule, value: Any, dropped: list[list[str]], media: list[str]) -> Any:
    """Applies a request's outermost rule, and notes what it drops and the media that it keeps."""
    noting, collecting = DROPPED.set(dropped), MEDIA.set(media)
    try:
        return rule.apply(value)
    finally:
        DROPPED.reset(noting)
        MEDIA.reset(collecting)


Rules = Mapping[str, Rule]  # By the name of the field.


def same(rule: Rule, names: str) -> Rules:
    """Gives one rule to several fields, whose names are separated by spaces."""
    return dict.fromkeys(names.split(), rule)


class Data(Rule, tag="data"):
    """Keeps the user's own JSON, such as a tool's arguments, as it is."""

    def apply(self, value: Any) -> Any:
        return value


class Drop(Rule, tag="drop"):
    """Marks a field as known and unwanted. The object that holds it notes its name."""

    def apply(self, value: Any) -> Any:
        return OMIT


class Text(Rule, tag="text"):
    def apply(self, value: Any) -> Any:
        if type(value) is not str and not is_raw_text(value):
            raise Unfit("must be a string")
        return value


class Flag(Rule, tag="flag"):
    def apply(self, value: Any) -> bool:
        if type(value) is not bool:
            raise Unfit("must be true or false")
        return value


class Number(Rule, tag="number"):
    """Takes a finite number, and writes 1.0 as 1, since Python and JavaScript differ in that."""

    def apply(self, value: Any) -> int | float:
        if type(value) is int:
            return value
        if type(value) is not Raw or not math.isfinite(real := float(bytes(value))):
            raise Unfit("must be a number")
        return int(real) if real.is_integer() and abs(real) < 2**53 else real


class Integer(Rule, tag="integer"):
    bounds: tuple[int, int | None] | None = None  # The least and, if there is one, the most.

    def apply(self, value: Any) -> int:
        if type(whole := number.apply(value)) is not int:
            raise Unfit("must be a whole number")
        match self.bounds:
            case (least, None) if whole < least:
                raise Unfit(f"must be at least {least}")
            case (least, int(most)) if not least <= whole <= most:
                raise Unfit(f"must be from {least} to {most:,}")
        return whole


class Tokens(Rule, tag="tokens"):
    def apply(self, value: Any) -> Any:
        if type(value) is not list or not set(map(type, value)) <= {int}:
            raise Unfit("must be a list of token numbers")
        return value


data, drop, text, flag, tokens = Data(), Drop(), Text(), Flag(), Tokens()
number, integer, count = Number(), Integer(), Integer((1, None))
# A model server compiles these. The gateway checks them further, as it knows the server.
schema, grammar = Data(), Text()


class Prompts(Rule, tag="prompts"):
    """Takes a string or a list of tokens, or a batch of either."""

    def apply(self, value: Any) -> Any:
        if type(value) is not list:
            return text.apply(value)
        if value and type(value[0]) is int:
            return tokens.apply(value)
        return Each(tokens if value and type(value[0]) is list else text).apply(value)


class Media(Rule, tag="media"):
    """Takes a data URL and cuts its parameters, since one can hold the file's name."""

    head: str  # A pattern for the URL up to its content. Its group is the media type.
    bare: bool = False  # Takes bare base64 too. Every address has a colon, and base64 has none.

    def apply(self, value: Any) -> str:
        url = self._inline(text.apply(value))
        MEDIA.get().append(url)
        return url

    def _inline(self, url: str) -> str:
        if self.bare and ":" not in url:
            return url
        if not (found := re.match(self.head, url)):
            reason = "must hold the media itself, in base64; nothing is fetched"
            raise Unfit(reason, "media_not_inline")
        head = f"data:{found[1]};base64,"
        return url if found[0] == head else head + url[found.end() :]


class Attachment(Media, tag="media"):
    """A document. No server reads one as an image, so it is left out of `MEDIA`."""

    def apply(self, value: Any) -> str:
        return self._inline(text.apply(value))


class FileName(Rule, tag="file_name"):
    """Renames a file to `file` and a known extension. Another could be a name: `letter.alice`."""

    extensions: tuple[str, ...]

    def apply(self, value: Any) -> str:
        _, dot, extension = text.apply(value).rpartition(".")
        return (
            f"file.{extension.lower()}" if dot and extension.lower() in self.extensions else "file"
        )


class Refuse(Rule, tag="refuse"):
    """Refuses a field that cannot be honoured, or drops it if its value asks for nothing."""

    reason: str
    advice: str = "leave it out"
    harmless: tuple[Any, ...] = ()  # Compared as Python does: 0 equals false, and 1 equals true.

    def apply(self, value: Any) -> Any:
        # Go's clients write what is unset as empty. An empty object can turn a feature on.
        if value in ("", [], *self.harmless):
            return OMIT
        raise Unfit(f"is refused: {self.reason}; {self.advice}", "unsupported_field")


class Each(Rule, tag="each"):
    item: Rule
    lone: bool = False  # Takes one item outside a list too.

    def apply(self, value: Any) -> Any:
        rule = self.item
        if type(value) is not list:
            if self.lone:
                return rule.apply(value)
            raise Unfit("must be a list")
        kept: list[Any] = []
        omitted = 0
        try:
            for item in value:
                if (item := rule.apply(item)) is OMIT:
                    omitted += 1
                else:
                    kept.append(item)
        except Unfit as unfit:
            unfit.place.append(len(kept) + omitted)
            raise
        return kept


class TextOr(Rule, tag="text_or"):
    """Takes a shorthand string, or the longer form."""

    longer: Rule
    string: Rule = text

    def apply(self, value: Any) -> Any:
        return (self.string if type(value) is str else self.longer).apply(value)


class Shape(Rule, tag="shape"):
    """Takes an object of the API. Its keys leave sorted, and a null counts as an absent key."""

    rules: Rules
    nullable: tuple[str, ...] = ()  # The keys for which a null means something.
    others: Rule = drop  # For a key that is not listed.

    def apply(self, value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            raise Unfit("must be an object")
        rules, others = self.rules, self.others
        kept: dict[str, Any] = {}
        try:
            for name in sorted(value):
                item, rule = value[name], rules.get(name, others)
                if rule is text and type(item) is str:
                    kept[name] = item
                elif item is None:
                    if name in self.nullable:
                        kept[name] = None
                elif type(rule) is Drop:
                    DROPPED.get().append([name])
                else:
                    noted = len(dropped := DROPPED.get())
                    if (item := rule.apply(item)) is not OMIT:
                        kept[name] = item
                    if len(dropped) > noted:
                        for place in dropped[noted:]:
                            place.append(name)
        except Unfit as unfit:
            unfit.place.append(name)
            raise
        return kept


class ByType(Rule, tag="by_type", dict=True):
    """Takes one of several objects, told apart by their `type`. `name_*` stands for any date."""

    kinds: Mapping[str, Rules]
    common: Rules = field(default_factory=dict)
    code: str | None = "unsupported_field"  # Refuses a type that is not listed. None drops it.
    dropped: tuple[str, ...] = ()  # Types that are dropped even so.
    # A type that is dropped unless this key, or the `type` of its object, has one of these values.
    only: Mapping[str, tuple[str, tuple[str | None, ...]]] = field(default_factory=dict)

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        common = {"type": text, **self.common}
        return {kind: Shape({**common, **own}) for kind, own in self.kinds.items()}

    def apply(self, value: Any) -> Any:
        if type(value) is not dict:
            raise Unfit("must be an object")
        if type(kind := value.get("type")) is str:
            shape = self._shapes.get(kind) or self._shapes.get(_DATE.sub("_*", kind))
            if shape and (kind not in self.only or _has(value, *self.only[kind])):
                return shape.apply(value)
            if shape or self.code is None or kind in self.dropped:
                DROPPED.get().append([kind])
                return OMIT
        raise Unfit(
            f"must be one of: {', '.join(self.kinds)}", self.code or "invalid_field", "type"
        )


_DATE = re.compile(r"_[0-9]{8}\Z")


def _has(holder: dict[str, Any], key: str, values: tuple[str | None, ...]) -> bool:
    found = holder.get(key)
    return (found.get("type") if type(found) is dict else found) in values
