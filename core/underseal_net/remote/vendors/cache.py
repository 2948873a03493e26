"""Signed documents that expire: renewed early in the background, and kept while renewal fails."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from underseal_core.errors import NetworkError
from underseal_net.remote.vendors.http import Clock, Throttled

T = TypeVar("T")

# A newer verdict reaches clients within this time, however long the older one would last.
_LONGEST_USE = 86400
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 120
_CLOCK_SKEW = 60
_MAX_ENTRIES = 256  # The keys come from quotes that nobody has verified yet.


@dataclass(frozen=True)
class Dated(Generic[T]):
    value: T
    issued: float
    expires: float
    longest_use: float = _LONGEST_USE


@dataclass
class _Entry:
    held: Dated[Any] | None = None
    due: float = 0  # No fetch starts before this time.
    fetch: asyncio.Task[None] | None = None
    failure: NetworkError | None = None
    pause: float = _FIRST_PAUSE


class Cache:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._entries: dict[Hashable, _Entry] = {}  # The least recently used comes first.
        self._fetches: set[asyncio.Task[None]] = set()

    async def get(self, key: Hashable, what: str, fetch: Callable[[], Awaitable[Dated[T]]]) -> T:
        """Returns a valid document. It waits for the vendor only when none is held."""
        entry = self._entries[key] = self._entries.pop(key, _Entry())
        if len(self._entries) > _MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]
        if entry.fetch is None and self._clock() >= entry.due:
            entry.fetch = asyncio.create_task(self._renew(entry, fetch))
            self._fetches.add(entry.fetch)
            entry.fetch.add_done_callback(self._fetches.discard)
        if entry.fetch is not None and self._valid(entry) is None:
            await asyncio.wait([entry.fetch])  # Cancelling one waiter leaves the fetch running.
        held: Dated[T] | None = self._valid(entry)
        if held is not None:
            return held.value
        if isinstance(entry.failure, Throttled):
            raise Throttled(str(entry.failure), entry.due - self._clock())
        raise NetworkError(f"cannot get {what}: {entry.failure or 'the fetch was stopped'}")

    async def aclose(self) -> None:
        for task in self._fetches:
            task.cancel()
        await asyncio.gather(*self._fetches, return_exceptions=True)

    def _valid(self, entry: _Entry) -> Dated[Any] | None:
        return entry.held if entry.held and self._clock() < entry.held.expires else None

    async def _renew(self, entry: _Entry, fetch: Callable[[], Awaitable[Dated[Any]]]) -> None:
        try:
            fresh = await fetch()
            now = self._clock()
            if not fresh.issued - _CLOCK_SKEW <= now < fresh.expires:
                raise NetworkError("what the vendor sent is not valid now; is this clock right?")
            if (held := self._valid(entry)) and fresh.issued < held.issued:
                raise NetworkError("the vendor sent an older document than before")
        except Throttled as error:
            entry.failure, entry.due = error, self._clock() + error.seconds
        except Exception as error:
            # Whatever a parser makes of a vendor's bytes, what is held must survive it.
            known = isinstance(error, NetworkError)
            entry.failure = NetworkError(
                error if known else "the vendor's answer is malformed or badly signed"
            )
            entry.due = self._clock() + entry.pause
            entry.pause = min(2 * entry.pause, _LONGEST_PAUSE)
        else:
            entry.held, entry.failure, entry.pause = fresh, None, _FIRST_PAUSE
            entry.due = now + min((fresh.expires - now) / 2, fresh.longest_use)
        finally:
            entry.fetch = None
