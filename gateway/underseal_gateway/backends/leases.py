"""The conversations that may keep a cache. Only the device that chose a handle knows it."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from underseal_core.protocol.cache import IDLE

MAX_LEASES = 4096


@dataclass(eq=False)
class Lease:
    keyed: Callable[[], bool]  # Whether the gateway still has the key that it began under.
    used: float
    turns: int = 0
    running: int = 0
    ended: bool = False
    salt: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)


class Leases:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._live: dict[bytes, Lease] = {}  # The least recently used comes first.

    def __len__(self) -> int:
        return len(self._live)

    def begin_turn(self, handle: bytes, keyed: Callable[[], bool]) -> Lease:
        """Returns the handle's lease. A full table ends another, so nobody can hold it shut."""
        if (lease := self._live.get(handle)) and self._over(lease):
            self.end(handle)
        known = self._live.pop(handle, None)
        lease = self._live[handle] = known or Lease(keyed, self._clock())
        lease.turns += 1
        lease.running += 1
        if len(self._live) > MAX_LEASES:
            self.end(next(iter(self._live)))
        return lease

    def end_turn(self, lease: Lease) -> None:
        lease.running -= 1
        lease.used = self._clock()

    def end(self, handle: bytes) -> None:
        if lease := self._live.pop(handle, None):
            lease.ended, lease.salt = True, secrets.token_hex(32)

    def expire(self) -> None:
        for handle in [handle for handle, lease in self._live.items() if self._over(lease)]:
            self.end(handle)

    def _over(self, lease: Lease) -> bool:
        idle = not lease.running and self._clock() - lease.used >= IDLE
        return idle or not lease.keyed()
