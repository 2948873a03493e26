"""The draws of calls that failed at no cost, for an app that sends the same content again."""

import threading
from collections import Counter, OrderedDict
from hashlib import sha256
from typing import NamedTuple

from msgspec import json

from underseal._session.roster import Candidates
from underseal_core import minimal

MAX_KEPT = 16384  # Different contents.


class Kept(NamedTuple):
    name: str
    spent: int  # Of the prompt's purse.
    among: Candidates


class _Content(NamedTuple):
    size: int
    sha256: bytes


class KeptDraws:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._draws: OrderedDict[_Content, list[Kept]] = OrderedDict()
        self._sizes = Counter[int]()  # Of the contents, so that few calls need hashing.

    def take(self, call: minimal.Call) -> Kept | None:
        if call.size not in self._sizes:
            return None
        content = _identity(call)
        with self._lock:
            if not (draws := self._draws.get(content)):
                return None
            if len(draws) == 1:
                self._forget(content)
            return draws.pop()

    def put(self, call: minimal.Call, kept: Kept) -> None:
        content = _identity(call)
        with self._lock:
            self._sizes[call.size] += content not in self._draws
            self._draws.setdefault(content, []).append(kept)
            if len(self._draws) > MAX_KEPT:
                self._forget(next(iter(self._draws)))

    def _forget(self, content: _Content) -> None:
        del self._draws[content]
        self._sizes[content.size] -= 1
        if not self._sizes[content.size]:
            del self._sizes[content.size]


def _identity(call: minimal.Call) -> _Content:
    return _Content(call.size, sha256(json.encode([call.path, call.document])).digest())
