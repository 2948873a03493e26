"""The two ways to wait: by blocking a thread, or by suspending a task.

The client's logic is written once, as coroutines over a `Runtime`. Under `Blocking` none of them
ever suspends, so `complete` runs one to its end without an event loop.
"""

import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import httpx

T = TypeVar("T")
Lock = AbstractAsyncContextManager[Any]


class Reply(NamedTuple):
    status: int
    headers: httpx.Headers
    pieces: AsyncIterator[bytes]
    close: Callable[[], Awaitable[None]]


class Runtime(Protocol):
    async def send(self, request: httpx.Request) -> Reply: ...
    async def call(self, blocking: Callable[[], T]) -> T: ...
    async def sleep(self, seconds: float) -> None: ...
    def lock(self) -> Lock: ...
    async def close(self) -> None: ...


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("a coroutine suspended under the blocking runtime")


# Both use a bare transport: it adds no header, keeps no cookie and follows no redirect.
class Blocking:
    def __init__(self, **connection: Any) -> None:
        self._transport = httpx.HTTPTransport(**connection)

    async def send(self, request: httpx.Request) -> Reply:
        response = self._transport.handle_request(request)
        stream = response.stream
        assert isinstance(stream, httpx.SyncByteStream)

        async def pieces() -> AsyncIterator[bytes]:
            for piece in stream:
                yield piece

        async def close() -> None:
            stream.close()

        return Reply(response.status_code, response.headers, pieces(), close)

    async def call(self, blocking: Callable[[], T]) -> T:
        return blocking()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def lock(self) -> Lock:
        return _ThreadLock()

    async def close(self) -> None:
        self._transport.close()


class Suspending:
    def __init__(self, **connection: Any) -> None:
        import anyio.to_thread

        self._anyio = anyio
        self._transport = httpx.AsyncHTTPTransport(**connection)

    async def send(self, request: httpx.Request) -> Reply:
        response = await self._transport.handle_async_request(request)
        stream = response.stream
        assert isinstance(stream, httpx.AsyncByteStream)
        return Reply(response.status_code, response.headers, aiter(stream), stream.aclose)

    async def call(self, blocking: Callable[[], T]) -> T:
        return await self._anyio.to_thread.run_sync(blocking)

    async def sleep(self, seconds: float) -> None:
        await self._anyio.sleep(seconds)

    def lock(self) -> Lock:
        return self._anyio.Lock()

    async def close(self) -> None:
        await self._transport.aclose()


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()
