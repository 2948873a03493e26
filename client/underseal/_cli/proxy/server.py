"""A small HTTP/1.1 server on h11, since a plain install has no other."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from io import BytesIO

import h11

from underseal_core import minimal
from underseal_core.errors import Refusal

_PIECE = 1 << 18
_MAX_HEAD = 64 << 10  # Browsers send every localhost app's cookies, whatever its port.
_IDLE_TIME = 300.0
_LINGER_TIME = 5.0
_PHRASES = {status.value: status.phrase for status in HTTPStatus}

Headers = Sequence[tuple[str, str]]


class ProxyExchange:
    """One connection, and the request that is now on it.

    A handler that returns before `end` cuts its answer: the connection closes without a last chunk.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD)
        self._received = asyncio.Event()
        self.method = self.target = ""
        self.headers: dict[str, str] = {}
        self.shared_with: str | None = None  # Another origin, whose page may read the answer.

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    def gets(self, *paths: str) -> bool:
        return self.method in ("GET", "HEAD") and self.path in paths

    async def read(self) -> bytes:
        """Reads the request's body. From then on, a hang-up cancels the handler."""
        limit = minimal.MAX_REQUEST_BYTES
        too_large = Refusal(413, "too_large", f"the request is over {limit >> 20} MiB")
        if int(self.headers.get("content-length", 0)) > limit:
            raise too_large
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body = BytesIO()
        while isinstance(event := await self._next(), h11.Data):
            body.write(event.data)
            if body.tell() > limit:
                raise too_large
        self._received.set()
        return body.getvalue()

    async def start(self, status: int, headers: Headers) -> None:
        fields = [*headers, ("cache-control", "no-store"), ("x-content-type-options", "nosniff")]
        if self.shared_with:
            fields.append(("access-control-allow-origin", self.shared_with))
            fields.append(("access-control-expose-headers", ", ".join(dict(headers))))
        if not self._received.is_set():
            fields.append(("connection", "close"))
        reason = _PHRASES.get(status, "")
        await self._send(h11.Response(status_code=status, reason=reason, headers=fields))

    async def write(self, data: bytes) -> None:
        if data and self.method != "HEAD":
            await self._send(h11.Data(data=data))

    async def end(self) -> None:
        await self._send(h11.EndOfMessage())

    async def answer(self, status: int, headers: Headers, body: bytes) -> None:
        await self.start(status, [*headers, ("content-length", str(len(body)))])
        for start in range(0, len(body), _PIECE):  # The transport would copy all of it.
            await self.write(body[start : start + _PIECE])
        await self.end()

    async def refuse(self, refusal: Refusal, more: Headers = ()) -> None:
        if self._http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return  # Another answer has begun.
        headers = [("content-type", "application/json"), ("x-should-retry", "false"), *more]
        await self.answer(refusal.status, headers, minimal.error_body(self.path, refusal))

    async def run(self, handler: "Handler") -> None:
        try:
            while await self._serve_request(handler):
                self._http.start_next_cycle()
        except h11.RemoteProtocolError as error:
            await self.refuse(Refusal(error.error_status_hint, "bad_request", "malformed HTTP"))
        # Closing on unread bytes resets the connection, and the app would lose a refusal.
        self._writer.write_eof()
        async with asyncio.timeout(_LINGER_TIME):
            while await self._reader.read(_PIECE):
                pass

    async def _serve_request(self, handler: "Handler") -> bool:
        """Serves one request, and returns whether the connection can take another."""
        self._received.clear()
        self.method = self.target = ""
        self.shared_with = None
        request = await self._next()
        if not isinstance(request, h11.Request):
            return False
        self.method, self.target = request.method.decode(), request.target.decode()
        self.headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        tasks = asyncio.ensure_future(handler(self)), asyncio.create_task(self._wait_for_hang_up())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if not tasks[0].cancelled():
            tasks[0].result()
        return self._http.our_state is self._http.their_state is h11.DONE

    async def _wait_for_hang_up(self) -> None:
        await self._received.wait()
        ahead = 0
        while ahead <= minimal.MAX_REQUEST_BYTES and (data := await self._reader.read(_PIECE)):
            self._http.receive_data(data)  # The next request, sent early.
            ahead += len(data)

    async def _next(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            async with asyncio.timeout(_IDLE_TIME):
                self._http.receive_data(await self._reader.read(_PIECE))
        return event

    async def _send(self, event: h11.Event) -> None:
        self._writer.write(self._http.send(event) or b"")
        await self._writer.drain()


Handler = Callable[[ProxyExchange], Awaitable[None]]


@asynccontextmanager
async def serve(sock: socket.socket, handler: Handler) -> AsyncIterator[None]:
    """Serves a listening socket. Leaving cuts the answers in progress."""
    connections: set[asyncio.Task[None]] = set()

    async def connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):  # Timeouts too.
            # Without this, a token can wait 40 ms for the one before it to be acknowledged.
            peer = writer.get_extra_info("socket")
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await ProxyExchange(reader, writer).run(handler)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(connection(reader, writer))
        connections.add(task)
        task.add_done_callback(connections.discard)
        task.add_done_callback(lambda _: writer.close())  # Even if it is cancelled before it runs.

    def protocol() -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(_PIECE), accept)

    listening = asyncio.create_task(_listen(sock, protocol))
    try:
        yield
    finally:
        tasks = [listening, *connections]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        sock.close()


async def _listen(sock: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
    """Accepts connections. On Windows, asyncio's own server stops at the first that fails."""
    loop = asyncio.get_running_loop()
    sock.setblocking(False)
    while True:
        try:
            peer, _ = await loop.sock_accept(sock)
            await loop.connect_accepted_socket(protocol, peer)
        except OSError:  # The peer has left already, or no descriptor is free.
            await asyncio.sleep(0.01)
