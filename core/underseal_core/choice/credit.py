"""The credit that pays for draws, and the pause that follows when it runs out."""

from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from underseal_core.schema import Record

UNIT = 1000  # The cost of a draw among all machines. Integers keep implementations alike.
CEILING = 18 * UNIT
REFILL = CEILING // 2  # What returns after a pause.
FIRST_PAUSE, LONGEST_PAUSE = 10, 3600  # Seconds.
MEMORY = 86400  # Pauses start short again this long after the last one began.


class Credit(Record):
    version: Literal[1]
    balance: Annotated[int, Meta(ge=0, le=CEILING)] = CEILING
    paused: bool = False
    pause: Annotated[int, Meta(ge=0, le=LONGEST_PAUSE)] = 0  # The length of the last one.
    since: int = 0  # When it began.

    def at(self, now: int) -> "Credit":
        """Returns the credit as time has left it. A clock set back only restarts the pause."""
        if not self.pause:
            return self
        if now < self.since:
            return replace(self, since=now)
        if self.paused and now >= self.since + self.pause:
            return replace(self, balance=max(self.balance, REFILL), paused=False).at(now)
        return replace(self, pause=0, since=0) if now >= self.since + MEMORY else self

    def plus(self, amount: int) -> "Credit":
        return replace(self, balance=min(max(self.balance + amount, 0), CEILING))

    def pausing(self, now: int) -> "Credit":
        if self.paused:
            return self
        pause = min(2 * self.pause or FIRST_PAUSE, LONGEST_PAUSE)
        return replace(self, paused=True, pause=pause, since=now)


class Account:
    """Holds the credit in memory. A client's subclass keeps it on disk."""

    def __init__(self) -> None:
        self._credit = Credit(1)

    def change(self, change: Callable[[Credit], Credit]) -> Credit:
        """Applies `change` as one step, and returns the result. It may call it more than once."""
        self._credit = change(self._credit)
        return self._credit
