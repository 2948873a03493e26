"""Remembers answers on the Responses API, so that an app can refer to them and no node stores any.

A model server's ids can be guessed, and a node can repeat them. So each id gets a random ending on
its way to the app. Only the caller that got an answer can then name it, even at a shared proxy.
"""

import re
import secrets
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec

from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.minimal import json_body

PATH = "/v1/responses"
MAX_BYTES = 64 << 20
ENTRY_BYTES = 512  # What each entry counts for beside its items.
MAX_IDS = 4096  # Of one answer.

_encode = msgspec.json.encode
_is_id = re.compile(r"[!#-\[\]-~]{1,128}").fullmatch
# In a string a quote is escaped, so this finds only members, and never the model's text.
_ID_MEMBER = re.compile(rb'("(?:id|item_id|response_id)": ?")([!#-\[\]-~]{1,128})"')
_HOLDS_IDS = re.compile(rb'"(?:response|item)": ?\{').search
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class _Entry(NamedTuple):
    items: bytes  # JSON values, with commas between.
    previous: str | None = None


class Memory:
    """Keeps entries in this process alone, and forgets those that were used longest ago."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[tuple[str, str], _Entry] = OrderedDict()
        self._size = 0

    def recall(self, call: minimal.Call) -> tuple[minimal.Call, "Recorder | None"]:
        """Returns the call with all its history written out, and what will remember its answer."""
        if call.path != PATH:
            return call, None
        asked = call.document
        previous, items = asked.get("previous_response_id") or None, asked.get("input")
        if type(items) is str:
            items = [{"role": "user", "content": items}]
        elif items is None:
            items = []
        if type(items) is not list or not (previous is None or type(previous) is str):
            return call, None  # The table says what is wrong.
        refers, stores = any(map(_is_reference, items)), asked.get("store") is not False
        if not (previous or refers or stores):
            return call, None
        own = self._written_out(items) if refers else _encode(items)[1:-1]
        if previous or refers:
            whole = json_body.read(b'{"input":[%b]}' % _joined([*self._history(previous), own]))
            call = call.changed(**whole, previous_response_id=None)
        return call, Recorder(self, _Entry(own, previous), call.stream) if stores else None

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._size = 0

    def keep(self, kind: str, name: str, entry: _Entry) -> None:
        with self._lock:
            if (kind, name) in self._entries or _cost(entry) > minimal.MAX_REQUEST_BYTES:
                return
            self._entries[kind, name] = entry
            self._size += _cost(entry)
            while self._size > MAX_BYTES:
                self._size -= _cost(self._entries.popitem(last=False)[1])

    def _get(self, kind: str, name: str, field: str) -> _Entry:
        with self._lock:
            if entry := self._entries.get((kind, name)):
                self._entries.move_to_end((kind, name))
                return entry
        raise Refusal(
            400,
            f"{kind}_not_found",
            f"`{field}` names an answer that this client does not remember: it keeps only its own "
            f"latest {MAX_BYTES >> 20} MiB, until it is closed, and none with `store: false`; "
            "send the whole conversation as `input`",
        )

    def _written_out(self, items: list[Any]) -> bytes:
        return _joined(
            [
                self._get("item", item["id"], f"input[{place}].id").items
                if _is_reference(item)
                else _encode(item)
                for place, item in enumerate(items)
            ]
        )

    def _history(self, name: str | None) -> list[bytes]:
        turns = []
        while name:
            items, name = self._get("previous_response", name, "previous_response_id")
            turns.append(items)
        return turns[::-1]


class Recorder:
    """Gives one answer's ids their ending, and hands the answer to the memory as it ends."""

    def __init__(self, memory: Memory, asked: _Entry, stream: bool) -> None:
        self._memory, self._asked, self._stream = memory, asked, stream
        self.ending = "_" + secrets.token_hex(16)
        self._ids: dict[bytes, bytes] = {}

    def feed(self, data: bytes) -> bytes:
        """Takes whole events, or all of an unstreamed answer."""
        if not self._stream:
            self._note({"type": _ENDS[0], "response": _object(data)})
        elif _HOLDS_IDS(data):
            for line in data.split(b"\n"):
                if line.startswith(b"data:") and _HOLDS_IDS(line):
                    self._note(_object(line[5:]))
        ids = self._ids
        return _ID_MEMBER.sub(
            lambda found: b'%b%b"' % (found[1], ids.get(found[2], found[2])), data
        )

    def _note(self, event: dict[str, Any]) -> None:
        kind, response, output = event.get("type"), event.get("response"), [event.get("item")]
        if type(response) is dict:
            output = found if type(found := response.get("output")) is list else []
        ended, name = kind in _ENDS, self._named(response)
        for item in output:
            if (own := self._named(item)) and (ended or kind == "response.output_item.done"):
                self._memory.keep("item", own, _Entry(_encode(item)))
        if ended and name:
            turn = b",".join(filter(None, (self._asked.items, _encode(output)[1:-1])))
            self._memory.keep("previous_response", name, self._asked._replace(items=turn))

    def _named(self, holder: Any) -> str | None:
        """Returns the id by which the app will know an answer or an item."""
        name = holder.get("id") if type(holder) is dict else None
        if type(name) is not str or not _is_id(name) or len(self._ids) >= MAX_IDS:
            return None
        self._ids[name.encode()] = (name + self.ending).encode()
        return name + self.ending


def _is_reference(item: Any) -> bool:
    if type(item) is not dict or type(item.get("id")) is not str:
        return False
    return item.get("type") == "item_reference" or item.get("type") is item.get("role") is None


def _joined(pieces: list[bytes]) -> bytes:
    if sum(map(len, pieces)) > minimal.MAX_REQUEST_BYTES:
        limit = minimal.MAX_REQUEST_BYTES >> 20
        raise Refusal(413, "too_large", f"with its history, the request is over {limit} MiB")
    return b",".join(filter(None, pieces))


def _cost(entry: _Entry) -> int:
    return len(entry.items) + ENTRY_BYTES


def _object(data: bytes) -> dict[str, Any]:
    """Reads what can be remembered. The app still gets an answer that cannot."""
    try:
        return json_body.read(data)
    except Refusal:
        return {}
