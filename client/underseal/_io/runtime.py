"""The two ways to wait: by blocking a thread, or by suspending a task.

The client's logic is written once, as coroutines over a `Runtime`. Under `Blocking` none of them
ever suspends, so `blocking.complete` runs one to its end without an event loop.

Every wait has a deadline in monotonic time, and raises `TimeoutError` past it. A timeout for each
read would not do: a relay could send a byte, or a 1xx head, just often enough.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

import anyio
import httpcore

from underseal._io.pool import AsyncConnection, BlockingConnection, Connections, HttpReply

T = TypeVar("T")


class Lock(Protocol):
    async def acquire(self, deadline: float) -> None: ...
    def release(self) -> None: ...


class Runtime(Protocol):
    async def send(self, request: httpcore.Request, deadline: float) -> HttpReply: ...
    async def call(self, blocking: Callable[[], T], deadline: float = math.inf) -> T: ...
    async def sleep(self, seconds: float) -> None: ...
    def lock(self) -> Lock: ...
    async def close(self) -> None: ...


class Blocking(Connections):
    _connection = BlockingConnection

    async def call(self, blocking: Callable[[], T], deadline: float = math.inf) -> T:
        return blocking()  # A thread cannot be interrupted; each such call has its own limit.

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def lock(self) -> Lock:
        return _ThreadLock()


class Suspending(Connections):
    _connection = AsyncConnection

    async def call(self, blocking: Callable[[], T], deadline: float = math.inf) -> T:
        with anyio.fail_after(deadline - time.monotonic()):
            return await anyio.to_thread.run_sync(blocking, abandon_on_cancel=True)

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    def lock(self) -> Lock:
        return _TaskLock()


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def acquire(self, deadline: float) -> None:
        seconds = min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
        if not self._lock.acquire(timeout=seconds):
            raise TimeoutError

    def release(self) -> None:
        self._lock.release()


class _TaskLock:
    def __init__(self) -> None:
        self._lock = anyio.Lock()

    async def acquire(self, deadline: float) -> None:
        with anyio.fail_after(deadline - time.monotonic()):
            await self._lock.acquire()

    def release(self) -> None:
        self._lock.release()
