"""The two ways to wait: by blocking a thread, or by suspending a task.

The client's logic is written once, as coroutines over a `Runtime`. Under `Blocking` none of them
ever suspends, so `blocking.complete` runs one to its end without an event loop.

Every wait has a deadline in monotonic time, and raises `TimeoutError` past it. A timeout for each
read would not do: a relay could send a byte, or a 1xx head, just often enough.
"""

import math
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import anyio
import httpcore

from underseal import network

T = TypeVar("T")

_POOL: dict[str, Any] = {
    "max_connections": None,
    "max_keepalive_connections": 32,
    "keepalive_expiry": 5.0,
}


class Reply(NamedTuple):
    status: int
    headers: dict[bytes, bytes]
    read: Callable[[float], Awaitable[bytes]]  # Takes a deadline. Empty at the end.
    close: Callable[[], Awaitable[None]]


class Lock(Protocol):
    async def acquire(self, deadline: float) -> None: ...
    def release(self) -> None: ...


class Runtime(Protocol):
    async def send(self, request: httpcore.Request, deadline: float) -> Reply: ...
    async def call(self, blocking: Callable[[], T], deadline: float = math.inf) -> T: ...
    async def sleep(self, seconds: float) -> None: ...
    def lock(self) -> Lock: ...
    async def close(self) -> None: ...


def _headers(response: httpcore.Response) -> dict[bytes, bytes]:
    return {name.lower(): value for name, value in response.headers}


# Both use httpcore bare: it adds no header, keeps no cookie and follows no redirect.
class Blocking:
    def __init__(self, **connection: Any) -> None:
        backend = network.Backend()
        self._pool = httpcore.ConnectionPool(network_backend=backend, **_POOL, **connection)

    async def send(self, request: httpcore.Request, deadline: float) -> Reply:
        network.until(deadline)
        response = self._pool.handle_request(request)
        pieces = response.iter_stream()

        async def read(deadline: float) -> bytes:
            network.until(deadline)
            return next(pieces, b"")

        async def close() -> None:
            response.close()

        return Reply(response.status, _headers(response), read, close)

    async def call(self, blocking: Callable[[], T], deadline: float = math.inf) -> T:
        return blocking()  # A thread cannot be interrupted; each such call has its own limit.

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def lock(self) -> Lock:
        return _ThreadLock()

    async def close(self) -> None:
        self._pool.close()


class Suspending:
    def __init__(self, **connection: Any) -> None:
        backend = network.AsyncBackend()
        self._pool = httpcore.AsyncConnectionPool(network_backend=backend, **_POOL, **connection)

    async def send(self, request: httpcore.Request, deadline: float) -> Reply:
        network.until(deadline)
        response = await self._pool.handle_async_request(request)
        pieces = response.aiter_stream()

        async def read(deadline: float) -> bytes:
            network.until(deadline)
            return await anext(pieces, b"")

        return Reply(response.status, _headers(response), read, response.aclose)

    async def call(self, blocking: Callable[[], T], deadline: float = math.inf) -> T:
        with anyio.fail_after(deadline - time.monotonic()):
            return await anyio.to_thread.run_sync(blocking, abandon_on_cancel=True)

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    def lock(self) -> Lock:
        return _TaskLock()

    async def close(self) -> None:
        await self._pool.aclose()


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
