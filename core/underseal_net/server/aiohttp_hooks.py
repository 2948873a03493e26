"""All that overrides or reads aiohttp's internals. Its test fails when they change."""

import asyncio
import logging
import socket
import time
from contextlib import suppress
from email.utils import formatdate
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

from aiohttp import EMPTY_PAYLOAD, HttpVersion11, StreamReader, web
from aiohttp.http import HttpProcessingError, StreamWriter

from underseal_net import sockets
from underseal_net.server.refusals import FAILED, MALFORMED

if TYPE_CHECKING:
    from underseal_net.server.listener import Handler, Listener

Fields = tuple[tuple[str, str], ...]

FRAMING_ERRORS = (web.RequestPayloadError, HttpProcessingError)
MAX_SURPLUS = 32 << 10  # Of an unfinished head, or of requests sent ahead of their turn.

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"

_SILENT = logging.Logger("silent", logging.CRITICAL + 1)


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
        """Bounds the bytes outside bodies, as aiohttp would queue 32 heads or 32 whole reads."""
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

    def left_unseen(self) -> bool:
        """Whether the peer has hung up behind a body that the handler is not reading."""
        return not self.body.is_eof() and sockets.peer_left(self.sock)

    def dismiss(self) -> None:
        """Has the peer close an idle connection, which unlike the server it can do safely.

        A client closes one that speaks unasked (RFC 9112, section 9.2). If a request has crossed
        these bytes, they are an interim answer to it, which its sender skips.
        """
        if self.writer and self.wire and not self.wire.is_closing():
            self.wire.write(CONTINUE)

    def retire(self) -> None:
        """Ends an idle connection, flushing what TLS may hold where `has_unsent` cannot see."""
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
        """Answers with a fixed refusal, since aiohttp's own page would quote the request."""
        response = self.listener.refuse(MALFORMED if status == 400 else FAILED)
        response.force_close()
        return response


class _Writer(StreamWriter):
    async def write_headers(self, status_line: str, headers: Any) -> None:
        connection = cast(Connection, self.protocol)
        connection.answering = True
        del headers["Server"]
        headers.update(connection.listener.fields)
        await super().write_headers(status_line, headers)


def whole(request: web.BaseRequest, fields: Fields, body: bytes) -> web.StreamResponse:
    """Returns a 200 answer, as `web.Response` would. `fields` must be constants of the program."""
    if request.keep_alive and request.version == HttpVersion11 and request.method != "HEAD":
        return _Whole(fields, body)
    return web.Response(headers=fields, body=body)


class _Whole(web.StreamResponse):
    """Leaves when it is prepared. aiohttp would put the same head together for each request."""

    def __init__(self, fields: Fields, body: bytes) -> None:
        super().__init__()
        self._keep_alive = True
        self._unsent = fields, body

    async def prepare(self, request: web.BaseRequest) -> None:
        if not self._eof_sent:
            (fields, body), self._unsent, self._eof_sent = self._unsent, ((), b""), True
            connection = connection_of(request)
            connection.answering = True
            head = _head(fields, connection.listener.fields, int(time.time()))
            await request.writer.write_eof(b"%b%d\r\n\r\n%b" % (head, len(body), body))


@lru_cache(maxsize=16)
def _head(fields: Fields, on_every_reply: Fields, now: int) -> bytes:
    """Returns a head up to the value of its length."""
    date = "Date", formatdate(now, usegmt=True)
    lines = "".join(f"{name}: {value}\r\n" for name, value in (*fields, date, *on_every_reply))
    return f"HTTP/1.1 200 OK\r\n{lines}Content-Length: ".encode()


def new_manager(handler: "Handler") -> web.Server:
    return web.Server(handler, request_factory=_request, handler_cancellation=True)


def _request(message: Any, payload: Any, protocol: Any, _: Any, task: Any) -> web.BaseRequest:
    protocol.body, protocol.surplus = payload, 0
    # aiohttp reads the body of a CONNECT as the next request. HTTP/1.0: RFC 9112, section 6.1.
    if message.method == "CONNECT" or (message.chunked and message.version < HttpVersion11):
        message = message._replace(should_close=True)
    writer = protocol.writer = _Writer(protocol, protocol.listener.loop)
    return web.BaseRequest(message, payload, protocol, writer, task, protocol.listener.loop)
