"""Accepting connections for aiohttp, and deciding which to let go.

A connection is either being served or waiting on its peer: for a handshake, a head, more of a
body, or room to write. When a limit is reached, the one that has kept the server waiting longest
makes room, so holding connections open starves nobody.
"""

import asyncio
import errno
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from aiohttp import web

from underseal_core.errors import Refusal
from underseal_net import sockets
from underseal_net.process.events import ServerEvent, emit
from underseal_net.process.lifetime import raise_file_limit
from underseal_net.server import cors
from underseal_net.server.aiohttp_hooks import Connection, Fields, abort, connection_of, new_manager
from underseal_net.server.refusals import BUSY, FAILED, problem

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
Refuser = Callable[[Refusal], web.StreamResponse]

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


@dataclass(frozen=True)
class Limits:
    """Says how many peers a server takes and how slow they may be. Times are in seconds."""

    connections: int = 8192
    requests: int = 4096
    backed_up: int = 64  # Connections with no room to write.
    head_time: float = 10.0
    body_time: float = 30.0  # Of waiting for the sender. The reader's own time does not count.
    body_rate: float = 8 << 10  # So many bytes buy one more second. With `inf`, none do.
    idle_time: float = 75.0
    stall_time: float = 120.0  # For a peer that takes no byte.
    grace_time: float = 1.0  # A peer that lags by less is never cut to make room.
    # If set, answers state `idle_time`, so that a relay keeps its connections. See `serve`.
    linger_time: float = 0.0


@asynccontextmanager
async def serve(
    handler: Handler,
    listen: str | socket.socket,
    tls: ssl.SSLContext | None = None,
    *,
    limits: Limits = Limits(),
    drain_time: float = 25.0,
    refuse: Refuser = problem,
    cors_fields: str | None = None,
) -> AsyncIterator["Listener"]:
    """Serves `HOST:PORT`, or a listening socket, and drains on leaving.

    The handler is cancelled when its peer hangs up. If it raises before its head is sent, `refuse`
    makes the answer (a 500 unless it raised a `Refusal`); after that, the connection is aborted.

    A peer cannot tell if a request that crossed the closing of its connection was run. So with a
    `linger_time`, a drain asks the peer to close, and serves what comes for so long afterwards.

    With `cors_fields`, a page of any origin may send those fields and read every reply.
    """
    # A request may need a second descriptor, for its upstream.
    most = max(2, min(limits.connections, (raise_file_limit() - 64) // 2))
    limits = replace(limits, connections=most, requests=min(limits.requests, most * 3 // 4))
    sock = sockets.bind(listen) if isinstance(listen, str) else listen
    listener = Listener(handler, sock, tls, limits, refuse, cors_fields)
    try:
        yield listener
    finally:
        await listener.drain(drain_time)


class Listener:
    """Accepts and tracks connections. Setting `tls` changes the certificate for later ones."""

    def __init__(
        self,
        handler: Handler,
        sock: socket.socket,
        tls: ssl.SSLContext | None,
        limits: Limits,
        refuse: Refuser,
        cors_fields: str | None,
    ) -> None:
        self.port: int = sock.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://{sockets.address_of(sock)}"
        self.tls = tls
        self.limits = limits
        self.refuse = refuse
        self.cors_fields = cors_fields
        self._cors: Fields = cors.ON_EVERY_REPLY if cors_fields else ()
        self.fields: Fields = self._cors  # On every reply.
        if limits.linger_time:
            self.fields += (("Keep-Alive", f"timeout={limits.idle_time:.0f}"),)
        self.loop = asyncio.get_running_loop()
        self.manager = new_manager(self._serve)
        # Each connection is idle or active. The times say since when it has kept us waiting.
        self.idle: dict[Connection, float] = {}
        self.active: set[Connection] = set()
        self.lagging: dict[Connection, float] = {}
        self.backed_up: dict[Connection, None] = {}  # Those with no room to write, oldest first.
        self._handler = handler
        self._socket = sock
        self._tasks: set[asyncio.Task[None]] = set()
        self._reported = False
        sock.setblocking(False)
        self._sweep()

    def forget(self, connection: Connection) -> None:
        self.idle.pop(connection, None)
        self.active.discard(connection)
        self.lagging.pop(connection, None)

    async def drain(self, seconds: float) -> None:
        self.fields = (*self._cors, ("Connection", "close"))
        self._sweeper.cancel()
        self.loop.remove_reader(self._socket.fileno())
        # Closing would reset those that the kernel has already accepted.
        self._accept(sockets.BACKLOG)
        self._socket.close()
        deadline = self.loop.time() + seconds
        dismissed: dict[Connection, float] = {}  # Until when each may stay.
        try:
            while True:
                now, linger_time = self.loop.time(), self.limits.linger_time
                for connection in list(self.idle):
                    if linger_time and connection not in dismissed:
                        dismissed[connection] = now + linger_time
                        connection.dismiss()
                    elif dismissed.get(connection, now) <= now and not connection.has_unsent():
                        connection.retire()
                if not (self.idle or self.active) or self.loop.time() >= deadline:
                    break
                await asyncio.sleep(0.02)
        finally:
            for connection in [*self.idle, *self.active]:
                connection.drop()
        # The handlers that were just cut off get a moment to clean up.
        await asyncio.sleep(0)
        await self.manager.shutdown(1.0)

    def _sweep(self) -> None:
        period = min(1.0, self.limits.head_time / 4, self.limits.idle_time / 4)
        self._sweeper = self.loop.call_later(period, self._sweep)
        self.loop.add_reader(self._socket.fileno(), self._accept)
        for connection in [c for c in self.active if c.left_unseen()]:
            connection.drop()
        now = self.loop.time()
        for connection in [c for c, since in self.idle.items() if now - since > c.patience]:
            if connection.has_unsent():  # A slow reader; the kernel drops one that has stopped.
                del self.idle[connection]
                self.idle[connection] = now
            else:
                connection.retire()

    def _accept(self, most: int = 16) -> None:
        for _ in range(most):
            try:
                sock = self._socket.accept()[0]
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    if self.idle:
                        next(iter(self.idle)).drop()
                    else:  # Rather than spin, wait for the next sweep.
                        self.loop.remove_reader(self._socket.fileno())
                return
            # There are fewer requests than connections, so some connection is idle.
            if len(self.idle) + len(self.active) >= self.limits.connections:
                next(iter(self.idle)).drop()
            connection = Connection(self, sock)
            self.idle[connection] = self.loop.time()
            task = connection.opening = self.loop.create_task(self._open(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _open(self, connection: Connection) -> None:
        try:
            sockets.drop_when_stalled(connection.sock, self.limits.stall_time)
            # Otherwise the kernel would hold megabytes for each slow reader before we noticed.
            sockets.limit_unsent(connection.sock, 256 << 10)
            await self.loop.connect_accepted_socket(
                lambda: connection,
                connection.sock,
                ssl=self.tls,
                ssl_shutdown_timeout=self.limits.stall_time if self.tls else None,
            )
        except Exception as error:
            self.forget(connection)
            sockets.hang_up(connection.sock)
            if not isinstance(error, OSError):
                self._report_failure()
        finally:
            connection.opening = None

    def _report_failure(self) -> None:
        if not self._reported:
            self._reported = True  # Once only, so that the log gives no request's time.
            emit(ServerEvent.INTERNAL_ERROR)

    def make_room(self, among: Container[object]) -> bool:
        """Drops the slowest of some peers, unless it lags by less than the grace time."""
        lagging = (connection for connection in self.lagging if connection in among)
        slowest = min(lagging, key=self.lagging.__getitem__, default=None)
        if slowest is None or self.loop.time() - self.lagging[slowest] < self.limits.grace_time:
            return False
        slowest.drop()
        return True

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = connection_of(request)
        if connection not in self.idle:
            raise asyncio.CancelledError  # It was dropped while this request was on its way.
        if len(self.active) >= self.limits.requests and not self.make_room(self.active):
            return self.refuse(BUSY)
        del self.idle[connection]
        self.active.add(connection)
        connection.answering = False
        try:
            if self.cors_fields and request.method == "OPTIONS":
                return cors.preflight(self.cors_fields)
            return await self._handler(request)
        except BaseException as error:
            expected = isinstance(error, Refusal | web.HTTPException | ConnectionError)
            if isinstance(error, Exception) and not expected:
                self._report_failure()
            if connection.answering or not isinstance(error, Exception):
                abort(request)
                raise asyncio.CancelledError from None
            if isinstance(error, web.HTTPException):
                raise
            return self.refuse(error if isinstance(error, Refusal) else FAILED)
        finally:
            if connection in self.active:
                self.forget(connection)
                connection.answering = False
                connection.patience = self.limits.idle_time
                self.idle[connection] = self.loop.time()
