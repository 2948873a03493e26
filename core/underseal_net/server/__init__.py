"""What every server is built from. It never prints an address, a request or a traceback."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from underseal_core.errors import Refusal
from underseal_net import sockets
from underseal_net.process.lifetime import raise_file_limit, run, terminated
from underseal_net.server.listener import Handler, Limits, Listener, abort, connection_of, problem
from underseal_net.server.tls import tls_context

__all__ = [
    "Body",
    "Handler",
    "Listener",
    "abort",
    "break_off",
    "connection_of",
    "problem",
    "run",
    "serve",
    "terminated",
    "tls_context",
]

BODY_TIME = 30.0
BODY_RATE = 8 << 10


@asynccontextmanager
async def serve(
    handler: Handler,
    listen: str | socket.socket,
    tls: ssl.SSLContext | None = None,
    *,
    reuse_port: bool = False,
    max_connections: int = 8192,
    max_requests: int = 4096,
    head_time: float = 10.0,
    idle_time: float = 75.0,
    stall_time: float = 120.0,
    grace_time: float = 1.0,
    drain_time: float = 25.0,
    linger_time: float = 0.0,
    max_backed_up: int = 64,
    refuse: Callable[[Refusal], web.StreamResponse] = problem,
) -> AsyncIterator[Listener]:
    """Serves `HOST:PORT`, or a listening socket, and drains on leaving.

    The handler is cancelled when its peer hangs up. If it raises before its head is sent, `refuse`
    makes the answer (a 500 unless it raised a `Refusal`); after that, the connection is aborted.

    A peer cannot tell if a request that crossed the closing of its connection was run. So while
    draining, connections used within `linger_time` stay open, and their requests are refused.
    """
    # A request may need a second descriptor, for its upstream.
    connections = max(2, min(max_connections, (raise_file_limit() - 64) // 2))
    requests = min(max_requests, connections * 3 // 4)
    limits = Limits(
        connections,
        requests,
        head_time,
        idle_time,
        stall_time,
        grace_time,
        linger_time,
        max_backed_up,
    )
    sock = sockets.bind(listen, reuse_port=reuse_port) if isinstance(listen, str) else listen
    listener = Listener(handler, sock, tls, limits, refuse)
    try:
        yield listener
    finally:
        await listener.drain(drain_time)


async def break_off(request: web.BaseRequest) -> None:
    """Aborts an answer, but lets the peer have all that was written.

    HTTP/1.0 needs a reset to show a cut, and a reset discards what has not left. The wait is
    bounded like any other for a slow reader.
    """
    connection = connection_of(request)
    if request.version < HttpVersion11:
        connection.wait_since(connection.listener.loop.time())
        while connection.has_unsent():  # The kernel has no event for this.
            await asyncio.sleep(0.02)
    abort(request)


class Body:
    """A request's body under limits: `async for piece in body`, or `await body.read_all()`.

    It raises `Refusal`: 413 past `limit` bytes (at once, if the length says so), and 408 once the
    sender has kept us waiting for `seconds` plus a second for each `BODY_RATE` bytes that it has
    sent. Time that the reader takes does not count. Broken framing is a 400 if aiohttp reports it;
    its C parser just stops delivering, which ends in the 408.
    """

    __slots__ = ("_content", "_lag", "_limit", "_request", "_seconds", "length", "size")

    def __init__(self, request: web.BaseRequest, limit: int, seconds: float = BODY_TIME) -> None:
        self._request = request
        self._content = request.content
        self._limit = limit
        self._seconds = seconds
        self._lag = 0.0
        self.size = 0
        try:
            self.length = request.content_length
        except ValueError:  # Thousands of leading zeros.
            raise Refusal(400, "bad_request", "the body's length is malformed") from None
        if (self.length or 0) > limit:
            raise self._too_large()

    @property
    def done(self) -> bool:
        """Whether it has ended and all of it was read."""
        return self._content.at_eof()

    def read_nowait(self) -> bytes:
        try:
            piece = self._content.read_nowait()
        except (web.RequestPayloadError, HttpProcessingError):
            raise Refusal(400, "bad_request", "the body's framing is broken") from None
        return self._count(piece)

    async def read(self) -> bytes:
        """All that has arrived, or nothing at the end."""
        while not (piece := self.read_nowait()) and not self.done:
            if piece := await self._wait():
                return self._count(piece)
        return piece

    async def read_all(self) -> bytes:
        body = bytearray()
        while piece := await self.read():
            body += piece
        return bytes(body)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self.starting_with(b"")

    async def starting_with(self, piece: bytes) -> AsyncIterator[bytes]:
        """Yields a piece that was already read, and then the rest."""
        while piece := piece or await self.read():
            yield piece
            piece = b""

    async def _wait(self) -> bytes:
        request = self._request
        connection = connection_of(request)
        if (transport := request.transport) is None:
            raise ConnectionResetError
        if not self.size and not connection.answering and _expects_continue(request):
            transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        clock = connection.listener.loop.time
        start = clock()
        # A fast start does not buy a longer silence.
        since = start - max(self._lag - self.size / BODY_RATE, 0)
        connection.wait_since(since)
        try:
            async with asyncio.timeout_at(since + self._seconds):
                return await self._content.readany()
        except TimeoutError:
            raise Refusal(408, "request_timeout", "the body came too slowly") from None
        except (web.RequestPayloadError, HttpProcessingError):
            return b""  # The next read reports it.
        finally:
            self._lag += clock() - start
            connection.stop_waiting()

    def _count(self, piece: bytes) -> bytes:
        self.size += len(piece)
        if self.size > self._limit:
            raise self._too_large()
        return piece

    def _too_large(self) -> Refusal:
        return Refusal(413, "too_large", f"the body is larger than {self._limit:,} bytes")


def _expects_continue(request: web.BaseRequest) -> bool:
    expect = request.headers.get("Expect", "")
    return expect.lower() == "100-continue" and request.version >= HttpVersion11
