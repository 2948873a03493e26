"""The draws of calls that failed at no cost, for an app that sends the same content again."""

import threading
from collections import OrderedDict
from hashlib import sha256
from typing import NamedTuple

from msgspec import json

from underseal_core import minimal

MAX_KEPT = 16384  # Different contents.


class Kept(NamedTuple):
    name: str
    spent: int  # Of the prompt's purse.


class KeptDraws:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._draws: OrderedDict[bytes, list[Kept]] = OrderedDict()

    def take(self, call: minimal.Call) -> Kept | None:
        if not self._draws:
            return None
        content = _identity(call)
        with self._lock:
            draws = self._draws.pop(content, [])
            if len(draws) > 1:
                self._draws[content] = draws
            return draws.pop() if draws else None

    def put(self, call: minimal.Call, kept: Kept) -> None:
        content = _identity(call)
        with self._lock:
            self._draws.setdefault(content, []).append(kept)
            if len(self._draws) > MAX_KEPT:
                self._draws.popitem(last=False)


def _identity(call: minimal.Call) -> bytes:
    return sha256(json.encode([call.path, call.document])).digest()
