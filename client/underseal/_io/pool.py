"""Connections to the relay or the issuer, which close unless their exchange ends whole.

httpcore's own pool waits for a lock before it closes a socket. A cancellation that lands there
leaves the socket open for good, and the model running. Here one exchange at a time owns a
connection, and every way out of it closes the socket before it waits for anything.
"""

import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, NamedTuple
from weakref import WeakSet

import h11
import httpcore

from underseal._io.connection import Connection, Request
from underseal._io.sockets import Socket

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


class Connections:
    """Lends a connection to each exchange, and keeps some for the next. Threads may share it."""

    _socket: Callable[..., Socket]

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._interrupted = False
        self._lock = threading.Lock()  # Never held across a wait.
        self._all: WeakSet[Connection] = WeakSet()
        self._idle: deque[tuple[float, Connection]] = deque()  # With its expiry, oldest first.

    async def send(self, request: Request, deadline: float) -> HttpReply:
        while expired := self._expired():
            await expired.socket.close()
        connection, response, resent = await self._start(request, deadline)
        closed = False

        async def read(deadline: float) -> bytes:
            if closed:  # The connection may be another exchange's by now.
                raise httpcore.ReadError("the answer was closed")
            return await connection.read(deadline)

        async def close() -> None:
            nonlocal closed
            if closed:
                return
            closed, kept = True, False
            try:
                kept = connection.renew() and self._keep(connection)
            finally:
                if not kept:
                    await connection.socket.close()

        return HttpReply(response.status_code, dict(response.headers), read, close, resent)

    async def close(self) -> None:
        async with AsyncExitStack() as closing:  # It closes each, even if one is cancelled.
            with self._lock:
                for connection in self._all:
                    closing.push_async_callback(connection.socket.close)
                self._idle.clear()

    def interrupt(self) -> None:
        """Fails every exchange of other threads, now and from now on."""
        with self._lock:
            self._interrupted = True
            for connection in self._all:
                connection.socket.interrupt()

    def expire_idle(self) -> None:
        """Gives up the idle connections, since whatever broke one may have broken them all."""
        with self._lock:
            self._idle = deque((0.0, connection) for _, connection in self._idle)

    async def _start(
        self, request: Request, deadline: float
    ) -> tuple[Connection, h11.Response, bool]:
        connection, reused = self._take(reuse=True)
        if reused and connection.socket.readable():  # The peer has closed it.
            await connection.socket.close()
            connection, reused = self._take(reuse=False)
        resent = False
        while True:
            try:
                return connection, await connection.send(request, deadline), resent
            except BaseException as error:
                await connection.socket.close()
                self.expire_idle()
                if not (reused and isinstance(error, _RESET)):
                    raise
            # A NAT or the peer dropped it while it was idle. A gateway refuses a second copy.
            connection, reused = self._take(reuse=False)
            resent = True

    def _expired(self) -> Connection | None:
        with self._lock:
            if self._idle and self._idle[0][0] < time.monotonic():
                return self._idle.popleft()[1]
        return None

    def _take(self, *, reuse: bool) -> tuple[Connection, bool]:
        with self._lock:
            if self._interrupted:
                raise Interrupted("the client was closed")
            if reuse and self._idle:
                return self._idle.pop()[1], True
            self._all.add(connection := Connection(self._socket(), **self._settings))
        return connection, False

    def _keep(self, connection: Connection) -> bool:
        with self._lock:
            if room := len(self._idle) < _MAX_IDLE:
                self._idle.append((time.monotonic() + _IDLE_TIME, connection))
        return room
