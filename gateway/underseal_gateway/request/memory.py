"""One bound on the bytes that all requests together hold in memory, and who gives way at it.

A request that needs room takes it from those that have had more of the budget than it has, counted
as bytes times seconds. By size alone, a hundred idle uploads could shut out any larger prompt.
Those that still grow briskly go last, the longest and then the newest first. Otherwise, under
overload, newcomers would evict each upload just before its end, and none would be served.
"""

import asyncio
import gc
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from underseal_core.errors import Refusal

MAX_BUFFERED = 128 << 20  # A request takes about four times its size while it is checked.
# So much of each request is free, so that ordinary prompts never compete for room.
# The limit on connections bounds the sum.
FREE = 64 << 10
# A share is brisk while it grows by this factor in so many seconds. A steady upload does for half a
# minute, and nothing can for long.
_BRISK, BRISK_TIME = 1 + 1 / 32, 1.0


class Peer(Protocol):
    @property
    def awaited(self) -> bool:
        """Whether its request waits for it to send or to read."""

    def drop(self) -> None: ...


class Budget:
    def __init__(self) -> None:
        self.used = 0
        self.holders: set[Share] = set()
        self._uncollected = 0

    def make_room(self, size: int, asking: "Share") -> bool:
        """Displaces the heaviest holders until `size` more bytes fit, or none if that cannot be."""
        now = time.monotonic()
        own = asking.weight(now, size)
        heavier = [share for share in self.holders if share.unfinished and share.weight(now) > own]
        if self.used + size - sum(share.charged for share in heavier) > MAX_BUFFERED:
            return False
        heavier.sort(key=lambda share: share.weight(now))
        while self.used + size > MAX_BUFFERED:
            heavier.pop().displace()
        return True

    def give_back(self, size: int) -> None:
        """Frees room, and collects now and then: a failed request's buffers can hang in a cycle."""
        self.used -= size
        self._uncollected += size
        if self._uncollected > MAX_BUFFERED // 4:  # The collector counts objects, not their bytes.
            self._uncollected = 0
            gc.collect()


class Share:
    """One request's part of the budget."""

    def __init__(self, budget: Budget, peer: Peer) -> None:
        self.owes_token = False  # It then gives way to all that do not.
        self.declared = math.inf  # The length of its request, if that is known.
        self._budget = budget
        self._peer = peer
        self._held = 0
        self._since = 0.0
        self._mark = 0  # What it held when it had last grown by `_BRISK`.
        self._marked_at = 0.0
        self._upload: asyncio.Timeout | None = None
        self._displaced = False

    @property
    def charged(self) -> int:
        """The bytes that count against the budget."""
        return self._held - FREE if self._held > FREE else 0

    @property
    def unfinished(self) -> bool:
        """Whether its peer decides when it ends. One that waits for the node keeps its room."""
        return self._upload is not None or self._peer.awaited

    def weight(self, now: float, more: int = 0) -> tuple[float, ...]:
        """Its place in the order of giving way, if it were charged `more`."""
        since = self._since if self.charged else now
        if now - self._marked_at < BRISK_TIME:
            return self.owes_token, False, self.declared, since
        return self.owes_token, True, (self.charged + more) * (now - since)

    def take(self, size: int) -> None:
        if self._displaced:
            raise _overloaded()
        if self._held + size > self._mark * _BRISK:
            self._mark, self._marked_at = self._held + size, time.monotonic()
        if (charge := self._held + size - FREE - self.charged) > 0:
            budget = self._budget
            if budget.used + charge > MAX_BUFFERED and not budget.make_room(charge, self):
                raise _overloaded()
            if not self.charged:
                self._since = time.monotonic()
                budget.holders.add(self)
            budget.used += charge
        self._held += size

    def release(self, keep: int = 0) -> None:
        """Gives back what it holds above `keep` bytes."""
        before = self.charged
        self._held = self._mark = min(self._held, keep)
        if before:
            if not self.charged:
                self._budget.holders.remove(self)
            self._budget.give_back(before - self.charged)

    def resize(self, size: int) -> None:
        """Takes or gives back room, so that it holds `size` bytes."""
        if size > self._held:
            self.take(size - self._held)
        else:
            self.release(keep=size)

    def displace(self) -> None:
        """Frees its room. An upload is refused; an answer has begun, and can only be cut."""
        self._displaced = True
        self.release()
        if self._upload:
            self._upload.reschedule(0)
        else:
            self._peer.drop()

    @asynccontextmanager
    async def uploading(self) -> AsyncIterator[None]:
        """Marks the block that receives the request. It ends in a `Refusal` if displaced."""
        try:
            async with asyncio.timeout(None) as self._upload:
                yield
        except TimeoutError:
            raise _overloaded() from None
        finally:
            self._upload = None
        if self._displaced:  # Its last bytes came before the interruption could.
            raise _overloaded()


def _overloaded() -> Refusal:
    return Refusal(503, "overloaded", "the node holds too many large requests; try later")
