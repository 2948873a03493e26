"""Waits for a model server that can be ended from outside. A timer for each would cost more."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


class Waits:
    def __init__(self) -> None:
        self._since: dict[asyncio.Task[Any], float] = {}

    async def wait_for(self, work: Awaitable[T]) -> T:
        """Returns the work's result, or cancels it and raises `TimeoutError` if `end` says so."""
        task = asyncio.current_task()
        assert task is not None
        self._since[task], cancelling = time.monotonic(), task.cancelling()
        try:
            return await work
        except asyncio.CancelledError:
            # As in `asyncio.timeout`, a cancellation from elsewhere goes on.
            if task not in self._since and task.uncancel() <= cancelling:
                raise TimeoutError from None
            raise
        finally:
            self._since.pop(task, None)

    def end(self, after: float = 0.0) -> None:
        """Ends each wait that has lasted so many seconds."""
        latest = time.monotonic() - after
        for task in [task for task, since in self._since.items() if since <= latest]:
            del self._since[task]
            task.cancel()
