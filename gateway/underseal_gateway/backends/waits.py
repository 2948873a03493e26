"""Waits for a model server that can be ended from outside. A timer for each would cost more."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


class Waits:
    def __init__(self) -> None:
        self._since: dict[asyncio.Timeout, float] = {}

    async def wait_for(self, work: Awaitable[T]) -> T:
        """Returns the work's result, or cancels it and raises `TimeoutError` if `end` says so."""
        async with asyncio.timeout(None) as wait:
            self._since[wait] = time.monotonic()
            try:
                return await work
            finally:
                self._since.pop(wait, None)

    def end(self, after: float = 0.0) -> None:
        """Ends each wait that has lasted so many seconds."""
        latest = time.monotonic() - after
        for wait in [wait for wait, since in self._since.items() if since <= latest]:
            del self._since[wait]
            wait.reschedule(0)
