"""One job that many prompts wait for. It runs once at a time, and no waiter can cancel it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from underseal_gateway.backends.failure import Failure

T = TypeVar("T")


class SingleFlight(Generic[T]):
    def __init__(self, job: Callable[[], Awaitable[T]]) -> None:
        self._job = job
        self._running: asyncio.Task[T] | None = None
        self._queued: asyncio.Task[T] | None = None
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._running or self._queued)

    async def fresh(self) -> T:
        """Returns the result of a run that begins after this call."""
        if self._closed:
            raise Failure.CLOSED.refusal()
        if self._queued is None:
            self._queued = asyncio.create_task(self._run())
        return await self._result(self._queued)

    async def join(self) -> T:
        """Returns the result of the run under way, or else of a new one."""
        return await (self._result(self._running) if self._running else self.fresh())

    def close(self) -> None:
        self._closed = True
        for task in filter(None, (self._running, self._queued)):
            task.cancel()

    async def _run(self) -> T:
        if self._running:
            await asyncio.wait([self._running])
        self._running, self._queued = self._queued, None
        try:
            return await self._job()
        finally:
            self._running = None

    async def _result(self, task: asyncio.Task[T]) -> T:
        await asyncio.wait([task])
        if task.cancelled():
            raise Failure.CLOSED.refusal()
        return task.result()
