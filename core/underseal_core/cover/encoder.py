"""Codes a stream's events so that their size depends on how long their text is, not what it says.

An event is an envelope with a hole for its text. Text is always sent as it is, and is never
compared with other text, but for the server's own copy of it. Only envelopes are, and no part that
a prompt or a model can choose. An event that does not split in that way is sent whole.
"""

import re
from binascii import unhexlify
from collections.abc import Iterator

import msgspec

from underseal_core.cover import coding
from underseal_core.cover.coding import STAMP_HOLE, TEXT_HOLE
from underseal_core.cover.repeats import STRING, Repeats, is_repeat

_find_text = re.compile(
    rb'"(?:content|delta|text|arguments|partial_json|reasoning|reasoning_content|thinking|response'
    rb'|refusal)": ?"(?!")(%b)"' % STRING
).search
# Some versions of vLLM give each piece of reasoning under both names.
_find_copy = re.compile(rb'"reasoning": ?"(%b)", ?"reasoning_content": ?"(\1)"' % STRING).match
# Digits that differ in each event: its number, or the fraction of its second.
_find_stamp = re.compile(rb'"(?:sequence_number": ?|created_at": ?"[^".]*+\.)(\d{1,20})').search
_as_json = re.compile(rb"(?:event: [\w.]++\n)?(?:data: )?(\{.*\})\n\n?").fullmatch

# The members whose own members the API names, and those whose strings the server chooses.
_CONTAINERS = frozenset({"choices", "delta", "tool_calls", "function", "message", "usage"})
_LABELS = frozenset(
    {"id", "item_id", "model", "object", "type", "role", "created_at", "finish_reason"}
)
_SHORT = [bytes([coding.SHORT_TEXT | size]) for size in range(coding.SHORT_TEXT)]


class Encoder:
    """Appends records to `out`."""

    def __init__(self, separator: bytes, out: bytearray) -> None:
        self._separator = separator
        self._out = out
        self._envelope = b""
        self._calls: list[object] = []
        self._repeats = Repeats()

    def encode(self, data: bytes) -> None:
        """Takes any bytes, but makes only whole events smaller."""
        if TEXT_HOLE[0] in data or STAMP_HOLE[0] in data:  # A number is found far faster.
            self._literal(data)
            return
        separator = self._separator
        *events, rest = data.split(separator)
        for event in events:
            event += separator
            if not self._in_envelope(event):
                self._whole(event)
        if rest:
            self._literal(rest)

    def _in_envelope(self, event: bytes) -> bool:
        envelope, text, out = event, b"", self._out
        if found := _find_text(event):
            start, end = found.span(1)
            envelope, text = event[:start] + TEXT_HOLE + event[end:], found[1]
            if copy := _find_copy(event, found.start()):
                between, after = event[end : copy.start(2)], event[copy.end(2) :]
                envelope = TEXT_HOLE.join((event[:start], between, after))
        if len(envelope) > coding.MAX_ENVELOPE or len(text) > coding.MAX_PAYLOAD:
            return False
        if envelope != self._envelope:
            if stamp := _find_stamp(envelope):
                envelope = envelope[: stamp.start(1)] + STAMP_HOLE + envelope[stamp.end(1) :]
            if envelope != self._envelope and not self._change_envelope(envelope):
                return False
            if stamp:
                digits = stamp[1]
                out.append(coding.STAMP | len(digits))
                out += unhexlify(digits + b"0" * (len(digits) % 2))
        if len(text) < coding.SHORT_TEXT:
            out += _SHORT[len(text)] + text
        else:
            out += coding.record(coding.TEXT, text)
        self._repeats.add(text)
        return True

    def _change_envelope(self, new: bytes) -> bool:
        found = _as_json(new.replace(TEXT_HOLE, b"").replace(STAMP_HOLE, b"0"))
        try:
            members = msgspec.json.decode(found[1]) if found else None
        except (ValueError, RecursionError):
            return False
        if members is None or not _is_the_servers(members) or is_repeat(members):
            return False
        old, self._envelope = self._envelope, new
        # Some models write a call's id themselves, so what two ids share must save nothing.
        if (calls := [members.get("item_id"), *_inner_ids(members)]) != self._calls:
            old, self._calls = b"", calls
        start = _alike(old, new)
        end = _alike(old[start:][::-1], new[start:][::-1])
        change = coding.KEPT.pack(start, end) + new[start : len(new) - end]
        self._out += coding.record(coding.ENVELOPE, change)
        self._repeats.begin(members)
        return True

    def _whole(self, event: bytes) -> None:
        done = 0
        for offset, start, size in self._repeats.find(event):
            self._literal(event[done:offset])
            self._out += coding.record(coding.COPY, coding.SPAN.pack(start, size))
            done = offset + size
        self._literal(event[done:])

    def _literal(self, data: bytes) -> None:
        for part in coding.data_records(data):
            self._out += part


def _alike(one: bytes, other: bytes) -> int:
    """How many bytes the two have in common at their start."""
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return size - (difference.bit_length() + 7) // 8


def _inner_ids(value: object) -> Iterator[object]:
    """Yields the `id` of each object within a JSON value."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            if isinstance(inner, dict) and "id" in inner:
                yield inner["id"]
            yield from _inner_ids(inner)


def _is_the_servers(value: object, name: str = "message") -> bool:
    """Whether the server chose all of a JSON value, so that no prompt or model had a say in it."""
    if isinstance(value, dict):
        return not value or (
            name in _CONTAINERS and all(_is_the_servers(v, key) for key, v in value.items())
        )
    if isinstance(value, list):
        return not value or (name in _CONTAINERS and all(_is_the_servers(v, name) for v in value))
    return not isinstance(value, str) or not value or name in _LABELS
