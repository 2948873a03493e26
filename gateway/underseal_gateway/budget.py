"""One bound on the bytes that all requests together hold in memory."""

import gc
import time
from typing import Protocol

from underseal_core.errors import Refusal

MAX_BUFFERED = 128 << 20  # A request takes about four times its size while it is checked.
# So much of each request is free, so that slow large uploads cannot lock ordinary prompts out.
# The limit on connections bounds the sum.
FREE = 64 << 10
# A peer that is so many seconds behind this pace may not keep what another request needs.
GRACE = 5.0
PACE = 64 << 10  # Bytes a second.


class Peer(Protocol):
    @property
    def awaited(self) -> bool:
        """Whether its request waits for it to send or to read."""

    @property
    def written(self) -> int:
        """The bytes of its answer that have left."""

    def drop(self) -> None: ...


class Budget:
    def __init__(self) -> None:
        self.used = 0
        self.holders: dict[Share, None] = {}  # Oldest first.
        self._uncollected = 0

    def make_room(self, size: int, asking: "Share") -> bool:
        """Otherwise a few senders or readers could sit on the whole budget at no cost."""
        for share in list(self.holders):
            if self.used + size <= MAX_BUFFERED:
                break
            if share is not asking and share.slow:
                share.peer.drop()
                share.release()
        return self.used + size <= MAX_BUFFERED

    def give_back(self, size: int) -> None:
        """A failed request's buffers can hang in a cycle, and the collector counts only objects."""
        self.used -= size
        self._uncollected += size
        if self._uncollected > MAX_BUFFERED:
            self._uncollected = 0
            gc.collect()


class Share:
    """One request's part of the budget."""

    def __init__(self, budget: Budget, peer: Peer) -> None:
        self.peer = peer
        self._budget = budget
        self._held = 0
        self._paid_until = 0.0  # A fast start buys no slowness later.

    @property
    def slow(self) -> bool:
        behind = time.monotonic() - self._paid_until - self.peer.written / PACE
        return self.peer.awaited and behind > GRACE

    @property
    def charged(self) -> bool:
        return self._held > FREE

    def take(self, size: int) -> None:
        charge = max(self._held + size, FREE) - max(self._held, FREE)
        if charge:
            budget = self._budget
            if budget.used + charge > MAX_BUFFERED and not budget.make_room(charge, self):
                message = "the node holds too many large requests; try later"
                raise Refusal(503, "overloaded", message)
            budget.used += charge
            budget.holders[self], now = None, time.monotonic()
            self._paid_until = min(self._paid_until + size / PACE, now) if self.charged else now
        self._held += size

    def release(self) -> None:
        if self.charged:
            del self._budget.holders[self]
            self._budget.give_back(self._held - FREE)
        self._held = 0
