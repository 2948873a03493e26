"""Connections to the relay or the issuer, which close unless their exchange ends whole.

httpcore's own cleanup waits for a lock before it closes a socket. A cancellation that lands there
leaves the socket open for good, and the model running. So one exchange at a time owns a connection,
and every way out of it passes through `cut`, which closes the socket before it waits for anything.
"""

import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import httpcore

from underseal._io import sockets

_MAX_IDLE = 32
_IDLE_TIME = 5.0

TIMEOUTS = (TimeoutError, httpcore.TimeoutException)
# OSError is for the TLS errors that httpcore's async streams let through.
FAILURES = (*TIMEOUTS, OSError, httpcore.NetworkError, httpcore.ProtocolError, httpcore.ProxyError)
_RESET = (httpcore.ReadError, httpcore.WriteError, httpcore.RemoteProtocolError)


class Interrupted(Exception):
    """The connections were interrupted, so the work that uses them must end."""


class HttpReply(NamedTuple):
    status: int
    headers: dict[bytes, bytes]
    read: Callable[[float], Awaitable[bytes]]  # Takes a deadline. Empty at the end.
    close: Callable[[], Awaitable[None]]
    resent: bool = False  # An earlier try may have delivered the request too.

    async def read_past(self, limit: int, deadline: float) -> bytes:
        """Reads the body until it ends or is longer than `limit`."""
        body = bytearray()
        while len(body) <= limit and (piece := await self.read(deadline)):
            body += piece
        return bytes(body)


class _Started(NamedTuple):
    response: httpcore.Response
    read: Callable[[], Awaitable[bytes]]
    close: Callable[[], Awaitable[None]]


class OwnedConnection(Protocol):
    """A bare httpcore pool of one. It adds no header, keeps no cookie and follows no redirect."""

    async def send(self, request: httpcore.Request) -> _Started: ...
    async def cut(self) -> None: ...
    def interrupt(self) -> None: ...


class BlockingConnection:
    def __init__(self, **settings: Any) -> None:
        self._backend = sockets.BlockingBackend()
        self._pool = httpcore.ConnectionPool(network_backend=self._backend, **settings)

    async def send(self, request: httpcore.Request) -> _Started:
        response = self._pool.handle_request(request)
        pieces = response.iter_stream()

        async def read() -> bytes:
            return next(pieces, b"")

        async def close() -> None:
            response.close()

        return _Started(response, read, close)

    async def cut(self) -> None:
        if self._backend.stream:
            self._backend.stream.close()

    def interrupt(self) -> None:
        self._backend.interrupt()


class AsyncConnection:
    def __init__(self, **settings: Any) -> None:
        self._backend = sockets.AsyncBackend()
        self._pool = httpcore.AsyncConnectionPool(network_backend=self._backend, **settings)

    async def send(self, request: httpcore.Request) -> _Started:
        response = await self._pool.handle_async_request(request)
        pieces = response.aiter_stream()
        return _Started(response, lambda: anext(pieces, b""), response.aclose)

    async def cut(self) -> None:
        if self._backend.stream:
            await self._backend.stream.aclose()

    def interrupt(self) -> None:
        pass  # A task is cancelled instead.


class Connections:
    """Lends a connection to each exchange, and keeps some for the next. Threads may share it."""

    _connection: Callable[..., OwnedConnection]

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._interrupted = False
        self._lock = threading.Lock()  # Never held across a wait.
        self._all: WeakSet[OwnedConnection] = WeakSet()
        self._idle: deque[tuple[float, OwnedConnection]] = deque()  # With its expiry, oldest first.

    async def send(self, request: httpcore.Request, deadline: float) -> HttpReply:
        while expired := self._expired():
            await expired.cut()
        connection, started, resent = await self._start(request, deadline)
        whole = closed = False

        async def read(deadline: float) -> bytes:
            nonlocal whole
            sockets.until(deadline)
            piece = await started.read()
            whole = not piece
            return piece

        async def close() -> None:
            nonlocal closed
            if closed:  # The connection may be another exchange's by now.
                return
            closed, kept = True, False
            try:
                await started.close()
                kept = whole and self._keep(connection)
            finally:
                if not kept:
                    await connection.cut()

        headers = {name.lower(): value for name, value in started.response.headers}
        return HttpReply(started.response.status, headers, read, close, resent)

    async def close(self) -> None:
        async with AsyncExitStack() as cuts:  # It makes every cut, even if one is cancelled.
            with self._lock:
                for connection in self._all:
                    cuts.push_async_callback(connection.cut)
                self._idle.clear()

    def interrupt(self) -> None:
        """Fails every exchange of other threads, now and from now on."""
        with self._lock:
            self._interrupted = True
            for connection in self._all:
                connection.interrupt()

    def expire_idle(self) -> None:
        """Gives up the idle connections, since whatever broke one may have broken them all."""
        with self._lock:
            self._idle = deque((0.0, connection) for _, connection in self._idle)

    async def _start(
        self, request: httpcore.Request, deadline: float
    ) -> tuple[OwnedConnection, _Started, bool]:
        connection, reused = self._take(reuse=True)
        resent = False
        while True:
            try:
                sockets.until(deadline)
                return connection, await connection.send(request), resent
            except BaseException as error:
                await connection.cut()
                self.expire_idle()
                if not (reused and isinstance(error, _RESET)):
                    raise
            # A NAT or the peer dropped it while it was idle. A gateway refuses a second copy.
            connection, reused = self._take(reuse=False)
            resent = True

    def _expired(self) -> OwnedConnection | None:
        with self._lock:
            if self._idle and self._idle[0][0] < time.monotonic():
                return self._idle.popleft()[1]
        return None

    def _take(self, *, reuse: bool) -> tuple[OwnedConnection, bool]:
        with self._lock:
            if self._interrupted:
                raise Interrupted("the client was closed")
            reused = reuse and bool(self._idle)
            connection = self._idle.pop()[1] if reused else self._connection(**self._settings)
            self._all.add(connection)
        return connection, reused

    def _keep(self, connection: OwnedConnection) -> bool:
        with self._lock:
            if room := len(self._idle) < _MAX_IDLE:
                self._idle.append((time.monotonic() + _IDLE_TIME, connection))
        return room
