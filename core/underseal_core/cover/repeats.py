"""Finds where the Responses API repeats an item's deltas, which it does four times for each item.

A string is compared only with the deltas of its own item. So a match says that the server repeated
itself, and never that two texts are alike.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from underseal_core.cover import coding

STRING = rb'(?:[^"\\]++|\\.)*+'  # Between a JSON string's quotes.

_MAX_ITEMS = 1024
_strings = re.compile(rb'"(?:text|arguments|refusal)": ?"(%b)"' % STRING).finditer
_as_json = re.compile(rb"(?:event: response\.[\w.]++\n)?data: (?=\{)").match


class _Item(msgspec.Struct):
    id: str | None = None


class _Response(msgspec.Struct):
    output: list[Raw] = []


class _Event(msgspec.Struct):
    type: str
    item_id: str | None = None
    output_index: int | None = None
    item: _Item | None = None
    response: _Response | None = None


def is_repeat(members: dict[str, Any]) -> bool:
    return str(members.get("type")).endswith(".done")


class Repeats:
    """Keeps the texts so far, as the decoder does, and which of them belong to each item."""

    def __init__(self) -> None:
        self._texts = bytearray()
        self._copied = 0
        self._spans: dict[str | int, list[int]] = {}  # By an item's id, and by its place.
        self._places = 0  # How many items the stream has shown.
        self._span = [0, 0]  # The start and end of the item that the latest envelope names.

    def begin(self, envelope: dict[str, Any]) -> None:
        item, place = envelope.get("item_id"), envelope.get("output_index")
        self._span = [len(self._texts)] * 2
        if isinstance(item, str) and len(self._spans) < _MAX_ITEMS:
            self._span = self._spans.setdefault(item, self._span)
            if isinstance(place, int):
                self._spans[place] = self._span
                self._places = max(self._places, place + 1)

    def add(self, text: bytes) -> None:
        texts, span = self._texts, self._span
        follows = span[1] == len(texts)  # Or another item's text lies between.
        texts += text[: coding.MAX_TEXTS - len(texts)]
        if follows:
            span[1] = len(texts)

    def find(self, event: bytes) -> Iterator[tuple[int, int, int]]:
        """Yields each repeat's offset in `event`, its start in the texts, and its length."""
        for (start, end), first, last in self._items(event) if self._spans else ():
            for string in _strings(event, first, last):
                size = end - start
                allowed = self._copied + size <= coding.MAX_COPIES * len(self._texts)
                sized = size and size == string.end(1) - string.start(1)
                if allowed and sized and string[1] == self._texts[start:end]:
                    self._copied += size
                    yield string.start(1), start, size

    def _items(self, event: bytes) -> Iterator[tuple[list[int], int, int]]:
        """Yields the span of each item's deltas, and where that item starts and ends in `event`."""
        if not (found := _as_json(event)):
            return
        try:
            parsed = msgspec.json.decode(memoryview(event)[found.end() :], type=_Event)
            output = [bytes(item) for item in parsed.response.output] if parsed.response else []
            names = [msgspec.json.decode(item, type=_Item).id for item in output]
        except (ValueError, RecursionError):
            return
        if parsed.output_index is not None:
            self._places = max(self._places, parsed.output_index + 1)
        if parsed.response is None and parsed.type.endswith(".done"):
            name = parsed.item.id if parsed.item else parsed.item_id
            if span := self._spans.get(name or ""):
                yield span, 0, len(event)
        end = 0
        for place, (item, name) in enumerate(zip(output, names, strict=True)):
            start = event.index(item, end)
            end = start + len(item)
            # Some servers give an item a new id in their last event. If they also add or drop an
            # item, its place may be another's.
            in_place = self._spans.get(place) if len(output) == self._places else None
            if span := self._spans.get(name or "") or in_place:
                yield span, start, end
