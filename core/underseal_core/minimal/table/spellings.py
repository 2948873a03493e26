"""The rules that choose one of several ways to say the same thing, so that none tells of an SDK."""

import re
from collections.abc import Mapping
from typing import Any

from underseal_core.minimal import json_body
from underseal_core.minimal.long_texts import is_raw_text

from .rules import DROPPED, OMIT, Rule


class Usual(Rule, tag="usual"):
    """Leaves out a value that every server assumes."""

    inner: Rule
    assumed: tuple[Any, ...]

    def apply(self, value: Any) -> Any:
        kept = self.inner.apply(value)
        return OMIT if kept in self.assumed else kept


class Plain(Rule, tag="plain"):
    """Writes a list that holds one text, and nothing more, as that text, unless it is empty."""

    inner: Rule
    kind: str | None = None  # The `type` of a part that has only a `text`.

    def apply(self, value: Any) -> Any:
        if type(value) is str or is_raw_text(value):
            return value
        kept = self.inner.apply(value)
        if len(kept) != 1:
            return kept
        only = kept[0]
        if type(only) is dict and len(only) == 2 and only.get("type") == self.kind:
            only = only.get("text")
        return only if only and type(only) is str else kept


class Filled(Rule, tag="filled"):
    """Gives an object the keys that it may leave out, where some server needs them."""

    inner: Rule
    defaults: Mapping[str, str]

    def apply(self, value: Any) -> Any:
        if type(value) is dict:
            for name, default in self.defaults.items():
                if value.get(name) is None:
                    value = {**value, name: default}
        return self.inner.apply(value)


class UserTurn(Rule, tag="user_turn"):
    """Writes a string as the list of one message from the user."""

    inner: Rule

    def apply(self, value: Any) -> Any:
        turns = [{"role": "user", "content": value}] if type(value) is str else value
        return self.inner.apply(turns)


class Arguments(Rule, tag="arguments"):
    """Takes the white space out of a string of JSON, apart from that in its own strings."""

    inner: Rule

    def apply(self, value: Any) -> Any:
        kept = self.inner.apply(value)
        return json_body.compact(kept) if type(kept) is str else kept


class Numbered(Rule, tag="numbered"):
    """Names the tool calls in a list of messages `call00001` and so on, as each id first appears.

    Mistral's templates demand nine letters or digits.
    """

    inner: Rule
    keys: tuple[str, ...]  # A message's own keys that hold an id.
    parts: str = ""  # A message's list of objects that hold ids,
    part_keys: tuple[str, ...] = ()  # and their keys that do.
    keeps: str = "|[^:]*:[0-9]+"  # Kimi's models read the tool's name from ids such as `f:0`.

    def apply(self, value: Any) -> Any:
        messages = self.inner.apply(value)
        names: dict[str, str] = {}
        for message in messages:
            for key in self.keys:
                if key in message:
                    self._rename(message, key, names)
            if type(parts := message.get(self.parts)) is list:
                for part in parts:
                    for key in self.part_keys:
                        if key in part:
                            self._rename(part, key, names)
        return messages

    def _rename(self, holder: dict[str, Any], key: str, names: dict[str, str]) -> None:
        if (old := holder[key]) in names or not re.fullmatch(self.keeps, old):
            holder[key] = names.setdefault(old, f"call{len(names) + 1:05}")


class ChatTurns(Rule, tag="chat_turns"):
    """Drops the `name` of each speaker, and writes no text beside tool calls as null."""

    inner: Rule
    named: tuple[str, ...]  # The roles that keep their `name`.

    def apply(self, value: Any) -> Any:
        messages = self.inner.apply(value)
        for place, message in enumerate(messages):
            if "name" in message and message.get("role") not in self.named:
                del message["name"]
                DROPPED.get().append(["name"])
            if "tool_calls" in message and not message.get("content"):
                messages[place] = dict(sorted({**message, "content": None}.items()))
        return messages


class Instructions(Rule, tag="instructions"):
    """Moves the text of a system message that leads a request's `input` to its `instructions`."""

    def apply(self, value: Any) -> Any:
        match value.get("input"):
            case [{"role": "system", "content": str(text)}, *rest] if text and rest:
                if "instructions" not in value:
                    return {**value, "instructions": text, "input": rest}
        return value
