"""Mends an answer on Responses: the members that llama.cpp leaves out, and the kinds of calls."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

import msgspec
from msgspec import Raw

from underseal_core.minimal import AnswerFilter
from underseal_core.minimal.members import Members, of_answer, of_object
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting.calls import Calls
from underseal_gateway.request.fitting.functions import Presented

_MAX_ITEMS = 1024
_MAX_ID = 128
_DATA = re.compile(rb"(?m)(?<=^data: )\{.*")
_OPENING = b'"response.created"'
_IN_A_PART = re.compile(rb'"response\.(?:content_part|output_text|reasoning_text)\.').match
_encode = msgspec.json.Encoder().encode


def filter_for(
    model: Model, path: str, presented: Presented | None = None
) -> Callable[..., AnswerFilter]:
    if presented or (model.server, path) == ("llama.cpp", "/v1/responses"):
        return partial(_MendingFilter, model, presented)
    return AnswerFilter


class _MendingFilter(AnswerFilter):
    """Adds only members that SDKs require, and leaves alone what has an unexpected shape."""

    def __init__(
        self,
        model: Model,
        presented: Presented | None,
        path: str,
        status: int,
        content_type: str | None,
        *,
        stream: bool,
    ) -> None:
        super().__init__(path, status, content_type, stream=stream)
        self._succeeded = status == 200
        self._defaults = {"created_at": _raw(int(time.time())), "model": _raw(model.name)}
        self._calls = Calls(presented) if presented else None
        self._lacking: bool | None = None  # A stream's first event tells. Others cost nothing.
        self._numbers = count()
        self._places: dict[bytes, int] = {}  # Of each item in the output, by its id.

    def feed(self, data: bytes) -> bytes:
        return self._mended(super().feed(data))

    def finish(self) -> bytes:
        return self._mended(super().finish())

    def salvage(self) -> bytes:
        return self._mended(super().salvage())

    def _mended(self, filtered: bytes) -> bytes:
        if not (filtered and self._succeeded):
            return filtered
        completed = self._completed(filtered)
        if self._calls is None:
            return completed
        return (self._calls.in_events if self.streams else self._calls.in_response)(completed)

    def _completed(self, filtered: bytes) -> bytes:
        if self.streams:
            if self._lacking is None and (first := _DATA.search(filtered)):
                self._lacking = _OPENING in first[0] and b'"sequence_number"' not in first[0]
            return _DATA.sub(self._event_data, filtered) if self._lacking else filtered
        with suppress(ValueError):
            return _encode(self._response(filtered))
        return filtered

    def _event_data(self, found: re.Match[bytes]) -> bytes:
        try:
            return _encode(self._with_indexes(of_object(found[0])))
        except ValueError:
            return found[0]

    def _with_indexes(self, event: Members) -> Members:
        name = event.get("item_id")
        if "response" in event:
            event["response"] = _raw(self._response(event["response"]))
        if "item" in event:
            item = _item(of_object(event["item"]))
            event["item"], name = _raw(item), item.get("id")
        if name is not None and len(name) <= _MAX_ID and len(self._places) < _MAX_ITEMS:
            place = self._places.setdefault(bytes(name), len(self._places))
            event.setdefault("output_index", _raw(place))
        if _IN_A_PART(bytes(event.get("type", Raw()))):  # Its items have one part each.
            event.setdefault("content_index", _raw(0))
        event.setdefault("sequence_number", _raw(next(self._numbers)))
        return event

    def _response(self, data: bytes | Raw) -> Members:
        response = self._defaults | of_object(data)
        if isinstance(output := of_answer(bytes(response.get("output", Raw(b"[]")))), list):
            response["output"] = _raw([_item(item) for item in output])
        return response


def _item(item: Members) -> Members:
    if "call_id" in item:  # It is also the `item_id` of the call's deltas.
        item.setdefault("id", item["call_id"])
    return item


def _raw(value: object) -> Raw:
    return Raw(_encode(value))
