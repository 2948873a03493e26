"""Accepting connections for aiohttp, and deciding which to let go.

A connection is either being served or waiting on its peer: for a handshake, a head, more of a
body, or room to write. When a limit is reached, the one that has kept the server waiting longest
makes room, so holding connections open starves nobody.
"""

import asyncio
import errno
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http.client import responses
from typing import Any, cast

from aiohttp import EMPTY_PAYLOAD, HttpVersion11, StreamReader, web
from aiohttp.http import StreamWriter

from underseal_core.errors import Refusal
from underseal_core.ohttp import media
from underseal_core.schema import to_json
from underseal_net import sockets
from underseal_net.process.events import ServerEvent, emit

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

MAX_SURPLUS = 32 << 10  # Of an unfinished head, or of requests sent ahead of their turn.

_SILENT = logging.Logger("silent", logging.CRITICAL + 1)
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_BUSY = Refusal(503, "overloaded", "the server has too many requests in flight")
_DRAINING = Refusal(503, "draining", "the server is stopping, and did not read this request")
_MALFORMED = Refusal(400, "bad_request", "the request is not valid HTTP/1.1, or its head too large")
_FAILED = Refusal(500, "internal_error", "the server failed")


@dataclass(frozen=True)
class Limits:
    connections: int
    requests: int
    head_time: float
    idle_time: float
    stall_time: float
    grace_time: float
    linger_time: float
    backed_up: int


def problem(refusal: Refusal, headers: Mapping[str, str] | None = None) -> web.Response:
    """An RFC 9457 answer in the clear."""
    status = refusal.status
    document = {
        "title": responses.get(status, "Error"),
        "status": status,
        "code": refusal.code,
        "detail": refusal.message,
    }
    fields = {"Content-Type": media.PROBLEM, "Cache-Control": "no-store", **(headers or {})}
    return web.Response(status=status, body=to_json(document), headers=fields)


def connection_of(request: web.BaseRequest) -> "Connection":
    return cast(Connection, request.protocol)


def abort(request: web.BaseRequest) -> None:
    """Ends the connection so that the peer cannot take what it got for a whole answer.

    The handler may then return its response as usual: nothing more is written.
    """
    connection = connection_of(request)
    if request.version >= HttpVersion11:
        connection.force_close()
    else:  # In HTTP/1.0 an orderly close is how a body ends.
        connection.drop()


class Connection(web.RequestHandler):
    def __init__(self, listener: "Listener", sock: socket.socket) -> None:
        super().__init__(
            listener.manager,
            loop=listener.loop,
            keepalive_timeout=1e9,  # The listener's sweep does this.
            tcp_keepalive=False,
            logger=_SILENT,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_headers=64,
            max_line_size=8190,
            max_field_size=8190,
            read_bufsize=128 << 10,
        )
        self.listener = listener
        self.sock = sock
        self.patience = listener.limits.head_time
        self.opening: asyncio.Task[None] | None = None
        # aiohttp forgets its transport on closing, though the socket may stay open for long.
        self.wire: asyncio.Transport | None = None
        self.answering = False
        self.body: StreamReader = EMPTY_PAYLOAD  # Of the latest request.
        self.writer: StreamWriter | None = None
        self.surplus = 0  # Bytes that came since, and belong to no body.

    def data_received(self, data: bytes) -> None:
        """aiohttp would queue 32 pipelined heads, or 32 errors that each quote a whole read."""
        body = self.body
        before = body.total_bytes
        super().data_received(data)
        self.surplus = 0 if body.total_bytes > before else self.surplus + len(data)
        if self.surplus > MAX_SURPLUS + (1 << 20):
            self.drop()
        elif self.surplus > MAX_SURPLUS:
            # If this was a head with the start of its body, the request is taken up before then.
            self.listener.loop.call_later(0.1, self._limit_surplus, self.writer)

    def _limit_surplus(self, latest: StreamWriter | None) -> None:
        if self.writer is latest and self.surplus > MAX_SURPLUS:
            self.drop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.wire = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.listener.forget(self)
        self.listener.backed_up.pop(self, None)
        super().connection_lost(exc)
        # These point back here, and would keep their buffers until a collection.
        self.wire, self.writer, self.body = None, None, EMPTY_PAYLOAD

    def pause_writing(self) -> None:
        super().pause_writing()
        self.wait_since(self.listener.loop.time())
        # Only such connections hold full buffers, so their number bounds what all of them hold.
        backed_up = self.listener.backed_up
        backed_up[self] = None
        if len(backed_up) > self.listener.limits.backed_up:
            next(iter(backed_up)).drop()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.listener.backed_up.pop(self, None)
        self.stop_waiting()

    @property
    def awaited(self) -> bool:
        return self in self.listener.lagging

    def wait_since(self, since: float) -> None:
        if self in self.listener.active:
            self.listener.lagging[self] = since

    def stop_waiting(self) -> None:
        if not self.writing_paused:
            self.listener.lagging.pop(self, None)

    def has_unsent(self) -> bool:
        if self.wire is None:
            return False
        return sockets.has_unsent(self.sock) or self.wire.get_write_buffer_size() > 0

    def retire(self) -> None:
        """Under TLS, `has_unsent` cannot see the lower transport's buffer. Closing flushes it."""
        if self.listener.tls and self.writer and self.writer.output_size > 64 << 10:
            self.force_close()
        else:
            self.drop()

    def drop(self) -> None:
        self.listener.forget(self)
        self.listener.backed_up.pop(self, None)
        if self.wire is not None:
            if self.answering:
                with suppress(OSError):
                    sockets.reset_on_close(self.sock)
            self.wire.abort()
        elif self.opening is not None:
            self.opening.cancel()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own page would quote the request."""
        response = self.listener.refuse(_MALFORMED if status == 400 else _FAILED)
        response.force_close()
        return response


class _Writer(StreamWriter):
    async def write_headers(self, status_line: str, headers: Any) -> None:
        connection = cast(Connection, self.protocol)
        connection.answering = True
        del headers["Server"]
        if connection.listener.draining:
            headers["Connection"] = "close"
        await super().write_headers(status_line, headers)


class Listener:
    """Setting `tls` changes the certificate for the connections that come after."""

    def __init__(
        self,
        handler: Handler,
        sock: socket.socket,
        tls: ssl.SSLContext | None,
        limits: Limits,
        refuse: Callable[[Refusal], web.StreamResponse],
    ) -> None:
        self.port: int = sock.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://{sockets.address_of(sock)}"
        self.tls = tls
        self.limits = limits
        self.refuse = refuse
        self.loop = asyncio.get_running_loop()
        self.manager = web.Server(
            self._serve, request_factory=self._request, handler_cancellation=True
        )
        self.draining = False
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
        self.draining = True
        self._sweeper.cancel()
        self.loop.remove_reader(self._socket.fileno())
        self._accept()  # Closing would reset those that the kernel has already accepted.
        self._socket.close()
        deadline = self.loop.time() + seconds
        try:
            while True:
                lately = self.loop.time() - self.limits.linger_time
                for connection, since in list(self.idle.items()):
                    if since <= lately and not connection.has_unsent():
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
        now = self.loop.time()
        for connection in [c for c, since in self.idle.items() if now - since > c.patience]:
            if connection.has_unsent():  # A slow reader; the kernel drops one that has stopped.
                del self.idle[connection]
                self.idle[connection] = now
            else:
                connection.retire()

    def _accept(self) -> None:
        for _ in range(16):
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

    def _request(
        self, message: Any, payload: Any, protocol: Any, _: Any, task: Any
    ) -> web.BaseRequest:
        protocol.body, protocol.surplus = payload, 0
        # aiohttp reads the body of a CONNECT as the next request. HTTP/1.0: RFC 9112, section 6.1.
        if message.method == "CONNECT" or (message.chunked and message.version < HttpVersion11):
            message = message._replace(should_close=True)
        writer = protocol.writer = _Writer(protocol, self.loop)
        return web.BaseRequest(message, payload, protocol, writer, task, self.loop)

    def _make_room(self) -> bool:
        """A peer that lags by less than the grace time is taken to be honest, and is not cut."""
        slowest = min(self.lagging, key=self.lagging.__getitem__, default=None)
        if slowest is None or self.loop.time() - self.lagging[slowest] < self.limits.grace_time:
            return False
        slowest.drop()
        return True

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = connection_of(request)
        if connection not in self.idle:
            raise asyncio.CancelledError  # It was dropped while this request was on its way.
        if self.draining and self.limits.linger_time:
            return self.refuse(_DRAINING)
        if len(self.active) >= self.limits.requests and not self._make_room():
            return self.refuse(_BUSY)
        del self.idle[connection]
        self.active.add(connection)
        connection.answering = False
        try:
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
            return self.refuse(error if isinstance(error, Refusal) else _FAILED)
        finally:
            if connection in self.active:
                self.forget(connection)
                connection.answering = False
                connection.patience = self.limits.idle_time
                self.idle[connection] = self.loop.time()
