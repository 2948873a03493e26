"""One HTTP/1.1 connection on h11. It adds no header, keeps no cookie and follows no redirect."""

import math
import ssl
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, cast
from urllib.parse import urlsplit

import h11
import httpcore

from underseal._io import socks
from underseal._io.sockets import Socket

_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_MAX_HEAD = 100 << 10
_SLICE = 1 << 18
_END = h11.EndOfMessage()

Headers = Sequence[tuple[bytes, bytes]]


class Request(NamedTuple):
    """A POST, or a GET if it has no content. `Host` and `Content-Length` are added."""

    url: str
    headers: Headers = ()
    content: bytes = b""
    connect_timeout: float = math.inf  # For each step of connecting.
    silence_timeout: float = math.inf  # For each write and read.


def _checked(method: str, target: str, *headers: tuple[bytes, bytes]) -> h11.Request:
    return h11.Request(method=method, target=target, headers=list(headers))


class Connection:
    """Serves one origin, and one exchange at a time. It connects when it first sends."""

    def __init__(
        self, socket: Socket, ssl_context: ssl.SSLContext, proxy: httpcore.Proxy | None = None
    ) -> None:
        self.socket = socket
        self._tls = ssl_context
        self._proxy = proxy
        self._http = h11.Connection(h11.CLIENT, _MAX_HEAD)
        self._checked = lru_cache(16)(_checked)  # Padding makes most heads alike.
        self._connected = False
        self._forwarder: httpcore.Proxy | None = None  # A proxy that reads the requests.

    async def send(self, request: Request, deadline: float) -> h11.Response:
        limits, url = self.socket.limits, urlsplit(request.url)
        limits.deadline = deadline
        if not self._connected:
            limits.each = request.connect_timeout
            await self._connect(url.scheme, url.hostname or "", url.port or _PORTS[url.scheme])
            self._connected = True
        limits.each = request.silence_timeout
        target, headers = url.path or "/", [(b"host", url.netloc.encode()), *request.headers]
        if request.content:
            headers.append((b"content-length", b"%d" % len(request.content)))
        if self._forwarder:
            target, headers = request.url, [*headers, *self._forwarder.headers]
        method = "POST" if request.content else "GET"
        return await self._ask(method, target, headers, request.content)

    async def read(self, deadline: float) -> bytes:
        """Returns the next piece of the answer's content, or none at its end."""
        self.socket.limits.deadline = deadline
        while self._http.their_state is h11.SEND_BODY:
            if type(event := await self._next()) is h11.Data and event.data:
                return bytes(event.data)
        return b""

    def renew(self) -> bool:
        """Readies it for another exchange, if this one ended whole with nothing after it."""
        http = self._http
        if reusable := http.our_state is http.their_state is h11.DONE and not http.trailing_data[0]:
            http.start_next_cycle()
        return reusable

    async def _connect(self, scheme: str, host: str, port: int) -> None:
        if (proxy := self._proxy) is None:
            await self.socket.connect(host, port)
        else:
            kind, own_host = proxy.url.scheme.decode(), proxy.url.host.decode()
            await self.socket.connect(own_host, proxy.url.port or _PORTS[kind])
            if kind == "https":
                await self._start_tls(httpcore.default_ssl_context(), own_host)
            if kind.startswith("socks"):
                await socks.connect(self.socket, host, port, proxy.auth)
            elif scheme == "https":
                await self._tunnel(host, port, proxy.headers)
            else:
                self._forwarder = proxy
        if scheme == "https":
            await self._start_tls(self._tls, host)

    async def _start_tls(self, context: ssl.SSLContext, host: str) -> None:
        context.set_alpn_protocols(["http/1.1"])
        await self.socket.start_tls(context, host)

    async def _tunnel(self, host: str, port: int, credentials: Headers) -> None:
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        answer = await self._ask("CONNECT", target, [(b"host", target.encode()), *credentials], b"")
        if not 200 <= answer.status_code < 300:
            raise httpcore.ProxyError(f"the proxy answered {answer.status_code}")
        self._http = h11.Connection(h11.CLIENT, _MAX_HEAD)  # Nothing from before TLS is kept.

    async def _ask(
        self, method: str, target: str, headers: Headers, content: bytes
    ) -> h11.Response:
        http = self._http
        head = http.send(self._checked(method, target, *headers))
        if content:  # Its length is stated, so it needs no framing, and h11 need not copy it.
            http.send_with_data_passthrough(h11.Data(data=content))
        http.send(_END)
        with suppress(httpcore.WriteError):  # The peer may have answered early, and closed.
            await self.socket.write(head + content[:_SLICE])
            for start in range(_SLICE, len(content), _SLICE):
                await self.socket.write(cast(bytes, memoryview(content)[start : start + _SLICE]))
        while type(event := await self._next()) is not h11.Response:
            pass  # A 1xx head.
        return event

    async def _next(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self.socket.read())
        except h11.RemoteProtocolError:  # Its text can quote the peer.
            raise httpcore.RemoteProtocolError("the answer is cut or malformed") from None
        return event
