"""One HTTP/1.1 connection of a `Pool`, and the answer that is being read from it."""

import asyncio
import os
import re
import ssl
from collections.abc import AsyncIterable, Callable
from contextlib import suppress
from functools import lru_cache
from typing import Self, cast

import httptools

from underseal_core.errors import TooLarge
from underseal_net.upstream.failure import UpstreamError

MAX_HEAD = 64 << 10
MAX_UNREAD = 256 << 10
# Not every request may be sent twice, so a connection must be dropped well before its server would
# close it. llama.cpp, uvicorn and Node wait five seconds, and not all say so.
IDLE_TIME = 2.0

_KEEP_ALIVE = re.compile(r"\b(timeout|max)=([0-9]{1,9})")


class Response:
    """An answer, for one reader at a time. What came before a cut is read before it is raised."""

    __slots__ = (
        "_connection",
        "_error",
        "_pieces",
        "_unread",
        "_waiter",
        "certificate",
        "headers",
        "status",
    )

    def __init__(self, connection: "UpstreamConnection") -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.certificate = connection.certificate
        # None once the answer has ended: by then the connection may serve another request.
        self._connection: UpstreamConnection | None = connection
        self._pieces: list[bytes] = []
        self._unread = 0
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def arriving(self) -> bool:
        """Whether the server may still send more of it."""
        return self._connection is not None

    @property
    def done(self) -> bool:
        return self._connection is None and self._error is None and not self._pieces

    def read_nowait(self) -> bytes:
        if not self._pieces:
            if self._error is not None:
                raise self._error
            return b""
        data = b"".join(self._pieces)
        self._pieces.clear()
        if self._unread > MAX_UNREAD and self._connection is not None:
            self._connection.listen()
        self._unread = 0
        return data

    def poll(self) -> bytes:
        """Returns what has come. Until the next `read`, what arrives does not wake the loop."""
        if self._connection is not None:
            self._connection.poll()
        return self.read_nowait()

    async def read(self) -> bytes:
        if self._connection is not None and self._connection.polled:
            self._connection.listen()
        while not self._pieces and self._connection is not None:
            self._waiter = self._connection.loop.create_future()
            await self._waiter
        return self.read_nowait()

    async def read_all(self, limit: int) -> bytes:
        with self:
            body = bytearray()
            while piece := await self.read():
                body += piece
                if len(body) > limit:
                    raise TooLarge(f"the answer is larger than {limit:,} bytes")
            return bytes(body)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.fail(UpstreamError("connection_terminated", "the answer was closed"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wake(self) -> None:
        if (waiter := self._waiter) is not None:
            self._waiter = None
            if not waiter.done():
                waiter.set_result(None)


class UpstreamConnection(asyncio.Protocol):
    """Carries one exchange at a time. The `on_` methods are the callbacks of httptools."""

    transport: asyncio.Transport

    def __init__(
        self,
        release: Callable[["UpstreamConnection", float], None],
        send_time: float | None,
        keep_time: float | None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.certificate: bytes | None = None
        self.usable = True
        self.polled = False
        self.heard = False  # Whether any byte of the latest request's answer has come.
        self._send_time = send_time
        self._keep_time = keep_time
        self._release = release
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self._tls: ssl.SSLObject | None = None
        self._sender: asyncio.Task[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._head_size = 0
        self._without_content = 0
        self._keep_for = 0.0

    async def exchange(
        self, start: bytes, rest: AsyncIterable[bytes | memoryview] | None
    ) -> Response:
        """Writes a request and waits for the answer's head, which may come before `rest` ends."""
        self.heard = False
        if not self.usable or self.transport.is_closing():
            raise UpstreamError("connection_terminated", "the server closed the connection")
        response = self._response = Response(self)
        self._head_size = self._without_content = 0
        self._keep_for = 0.0
        try:
            self.transport.write(start)
            if rest is not None:
                self._sender = self.loop.create_task(self._send(rest))
            while not response.status:
                if response._error is not None:
                    raise response._error
                response._waiter = self.loop.create_future()
                await response._waiter
        except BaseException:
            response.close()
            raise
        return response

    async def _send(self, pieces: AsyncIterable[bytes | memoryview]) -> None:
        try:
            async for piece in pieces:
                if self.transport.is_closing():
                    return
                self.transport.write(piece)
                if not self._writable.is_set():
                    await self._room()
        except Exception as error:
            self._sender = None
            self.fail(error)
        else:
            self._sender = None

    async def _room(self) -> None:
        try:
            async with asyncio.timeout(self._send_time):
                await self._writable.wait()
        except TimeoutError:
            raise UpstreamError("connection_terminated", "the server stopped reading") from None

    def poll(self) -> None:
        """Takes what the kernel holds. Under TLS only the transport can, so it goes on reading."""
        if self.certificate is not None or self.transport.is_closing():
            return
        if not self.polled:
            self.polled = True
            self.transport.pause_reading()
            self._descriptor = self.transport.get_extra_info("socket").fileno()
        try:
            data = os.read(self._descriptor, MAX_UNREAD)
        except BlockingIOError:
            return
        except OSError:
            self.fail(UpstreamError("http_response_incomplete", "the answer was cut short"))
            return
        if data:
            self.data_received(data)
        else:
            self.listen()  # The transport finds the end for itself.

    def listen(self) -> None:
        self.polled = False
        self.transport.resume_reading()

    def fail(self, error: Exception) -> None:
        if (response := self._response) is not None:
            self._response = response._connection = None
            response._error = error
            response._wake()
        self.drop()

    def drop(self) -> None:
        self.usable = False
        if self._sender is not None:
            self._sender.cancel()
            self._sender = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._tls = transport.get_extra_info("ssl_object")

    def connection_lost(self, error: Exception | None) -> None:
        self.usable = False
        # The TLS layer reads ahead while we pause, and its transport forgets that on a cut.
        with suppress(ssl.SSLError):
            while self._tls and self._response and (data := self._tls.read(MAX_UNREAD)):
                self.data_received(data)
        self._parser = self._tls = None
        response = self._response
        if response is None or not response.status:
            self.fail(UpstreamError("connection_terminated", "the server closed without an answer"))
        elif error or response.headers.keys() & {"content-length", "transfer-encoding"}:
            self.fail(UpstreamError("http_response_incomplete", "the answer was cut short"))
        else:
            self._response = response._connection = None
            response._wake()
            self.drop()

    def eof_received(self) -> None:
        self.usable = False
        # Closing would first wait for the server to read what is left of the request.
        self.loop.call_soon(self.transport.abort)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        response = self._response
        if response is None or self._parser is None:
            self.drop()
            return
        self.heard = True
        # This bounds what httptools buffers unseen: an endless field, trailer or chunk extension.
        self._without_content += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(UpstreamError("http_protocol_error", "the answer is not valid HTTP/1.1"))
        if self._response is None:
            self._reuse_or_drop(response)
        elif self._without_content > MAX_HEAD:
            self._refuse_head()
        elif response._unread > MAX_UNREAD and self.usable:
            self.transport.pause_reading()
        response._wake()

    def _reuse_or_drop(self, response: Response) -> None:
        sent = self._sender is None and not self.transport.get_write_buffer_size()
        if self.usable and sent and self._keep_for:
            if self.polled or response._unread > MAX_UNREAD:
                self.listen()
            self._release(self, self._keep_for)
        else:
            self.drop()

    def _refuse_head(self) -> None:
        message = f"the answer's head is larger than {MAX_HEAD:,} bytes"
        self.fail(UpstreamError("http_response_header_section_size", message))

    def on_message_begin(self) -> None:
        if self._response is None:  # A second answer, which must not reach the next request.
            self.usable = False

    def on_header(self, name: bytes, value: bytes) -> None:
        response = self._response
        if response is None or response.status:  # Trailers are dropped.
            return
        self._head_size += len(name) + len(value) + 4
        if self._head_size > MAX_HEAD:
            self._refuse_head()
            return
        headers = response.headers
        key, text = name.decode("latin-1").lower(), value.decode("latin-1").rstrip(" \t")
        headers[key] = f"{headers[key]}, {text}" if key in headers else text

    def on_headers_complete(self) -> None:
        if (response := self._response) is None or self._parser is None:
            return
        status = self._parser.get_status_code()
        coding = response.headers.get("transfer-encoding")
        if not 100 <= status <= 599 or status == 101 or (coding and coding.lower() != "chunked"):
            raise httptools.HttpParserError
        if status < 200:
            response.headers.clear()
            return
        response.status = status
        self._without_content = 0
        # After a 500, uvicorn closes the connection without having said that it would.
        if status < 500 and self._parser.should_keep_alive():
            terms = response.headers.get("keep-alive")
            most = self._keep_time or IDLE_TIME
            self._keep_for = _idle_time(terms, bool(coding), most) if terms else IDLE_TIME

    def on_body(self, piece: bytes) -> None:
        if (response := self._response) is not None:
            self._without_content = 0
            response._pieces.append(piece)
            # A piece also costs its object, which matters when a peer sends a byte at a time.
            response._unread += len(piece) + 48

    def on_message_complete(self) -> None:
        if (response := self._response) is not None and response.status:
            self._response = response._connection = None


@lru_cache(maxsize=8)
def _idle_time(keep_alive: str, streamed: bool, most: float) -> float:
    terms = {name: int(value) for name, value in _KEEP_ALIVE.findall(keep_alive.lower())}
    # llama.cpp, which sends `max`, may close after a streamed answer whatever its head promised.
    if "max" in terms and (streamed or terms["max"] <= 1):
        return 0.0
    return min(most, terms.get("timeout", 2 * IDLE_TIME) / 2)
