"""A keep-alive HTTP/1.1 client for one origin.

It has no cookies, redirects, proxies, decompression or total timeout, and repeats a request only
if it is told that it may.
"""

import asyncio
import re
import socket
import ssl
from collections.abc import AsyncIterable, Callable, Sequence
from functools import cache, partial
from pathlib import Path
from urllib.parse import urlsplit

from underseal_core.errors import FormatError
from underseal_core.urls import host_of
from underseal_net import sockets
from underseal_net.upstream import bodies
from underseal_net.upstream.connection import IDLE_TIME, Response, UpstreamConnection
from underseal_net.upstream.failure import UpstreamError
from underseal_net.upstream.lookup import Lookup
from underseal_net.upstream.warmth import KEEP_TIME, Resuming, Spares

__all__ = ["Pool", "Response", "UpstreamError"]

CONNECT_TIME = 10.0
STALL_TIME = 120.0
_WITH_HEAD = 64 << 10  # A body up to this size leaves in one write with its head.

# HEAD and CONNECT are left out, as their answers are framed differently.
_METHODS = frozenset({"GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_OWN_FIELDS = frozenset({"host", "content-length", "transfer-encoding"})
_is_target = re.compile(r"/[!-~]*").fullmatch
_is_name = re.compile(r"[0-9A-Za-z!#$%&'*+.^_`|~-]+").fullmatch
_is_value = re.compile(r"[\t -~\x80-\xff]*").fullmatch


class Pool:
    """Sends requests to the origin of `url`. A request's target is the whole path.

    `check_certificate` gets the leaf's DER on each new connection, before a byte is written, and
    raises to refuse it. With `unix_socket`, connections go there and `url` only names the host.
    `send_time` bounds each wait for the server to take more of a body. With `spares`, the
    pool stays warm, as `warmth` describes.
    """

    def __init__(
        self,
        url: str,
        *,
        tls: ssl.SSLContext | None = None,
        check_certificate: Callable[[bytes], None] | None = None,
        connect_time: float | None = CONNECT_TIME,
        unix_socket: Path | None = None,
        send_time: float | None = None,
        spares: Spares | None = None,
    ) -> None:
        self._host = host_of(url, "an upstream address")
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        if check_certificate is not None and not secure:
            raise ValueError("a certificate can be checked only at an https:// address")
        self._port = parts.port or (443 if secure else 80)
        self._lookup = Lookup(self._host, self._port)
        self._authority = parts.netloc
        self._tls = (tls or _system_trust()) if secure else None
        self._check_certificate = check_certificate
        self._connect_time = connect_time
        self._unix_socket = unix_socket
        self._send_time = send_time
        self._spares = spares
        self._keep_time = KEEP_TIME if spares else None
        self._resuming: Resuming | None = None
        # Until when each may be used, newest last.
        self._idle: dict[UpstreamConnection, float] = {}
        self._reaper: asyncio.TimerHandle | None = None
        self._closed = False
        self._last_head: tuple[object, str] = None, ""

    async def request(
        self,
        method: str,
        target: str,
        headers: Sequence[tuple[str, str]],
        body: bytes | AsyncIterable[bytes] = b"",
        *,
        length: int | None = None,
        resend: bool = False,
    ) -> Response:
        """Sends a request, adding only `Host` and the framing field, and awaits the answer's head.

        A streamed body goes in chunks unless its `length` is given. What it raises drops the
        connection and is raised here or, once the head has come, by reading the answer.

        With `resend`, a request that meets the end of an idle connection goes once more, on a new
        one. The server may then see it twice, so this is never for a prompt, nor a streamed body.
        """
        head = self._head(method, target, headers)
        idle = self._take()
        try:
            if idle:
                return await self._send(idle, head, body, length)
            connection = await self._connect()
            tls = connection.transport.get_extra_info("ssl_object") if self._spares else None
            response = await self._send(connection, head, body, length)
            if tls and not tls.session_reused:
                self._remember(tls.session)  # In TLS 1.3 its ticket comes after the handshake.
            return response
        except UpstreamError as error:
            if not idle or idle.heard:
                raise
            self._drop_idle()  # If the server has restarted unseen, the older ones are dead too.
            if not resend:
                raise
            try:
                connection = await self._connect()
            except UpstreamError:
                raise error from None  # The first copy may have been seen.
        return await self._send(connection, head, body, length)

    async def reach(self) -> None:
        """Makes sure that a connection is open for the next request, or raises as that would."""
        if self._newest() is None:
            self._release(await self._connect(), IDLE_TIME)

    async def _send(
        self,
        connection: UpstreamConnection,
        head: str,
        body: bytes | AsyncIterable[bytes],
        length: int | None,
    ) -> Response:
        first = b""
        rest: AsyncIterable[bytes | memoryview] | None = None
        if isinstance(body, bytes):
            if body or not head.startswith("GET "):
                head += f"Content-Length: {len(body)}\r\n"
            if len(body) <= _WITH_HEAD:
                first = body
            else:
                rest = bodies.slices(body)
        elif length is None:
            head += "Transfer-Encoding: chunked\r\n"
            rest = bodies.chunks(body)
        else:
            head += f"Content-Length: {length:d}\r\n"
            rest = bodies.exactly(body, length)
        return await connection.exchange(f"{head}\r\n".encode("latin-1") + first, rest)

    def close(self) -> None:
        """Drops the idle connections and keeps no more. Answers under way run to their end."""
        self._closed = True
        if self._reaper is not None:
            self._reaper.cancel()
        self._drop_idle()

    def _head(self, method: str, target: str, headers: Sequence[tuple[str, str]]) -> str:
        # A relay or a gateway sends the same head again and again.
        arguments = (method, target, *headers)
        if arguments == self._last_head[0]:
            return self._last_head[1]
        if method not in _METHODS or not _is_target(target):
            raise FormatError("the request's method or target is not valid")
        head = f"{method} {target} HTTP/1.1\r\nHost: {self._authority}\r\n"
        for name, value in headers:
            if not _is_name(name) or not _is_value(value) or name.lower() in _OWN_FIELDS:
                raise FormatError("a header field of the request is not valid")
            head += f"{name}: {value}\r\n"
        self._last_head = arguments, head
        return head

    def _take(self) -> UpstreamConnection | None:
        if connection := self._newest():
            self._forget(connection)
        return connection

    def _forget(self, connection: UpstreamConnection) -> UpstreamConnection:
        del self._idle[connection]
        if self._spares:
            self._spares.remove(connection)
        return connection

    def _drop_idle(self) -> None:
        for connection in list(self._idle):
            self._forget(connection).drop()

    def _remember(self, session: ssl.SSLSession | None) -> None:
        if self._tls and session and session.has_ticket:
            self._resuming = Resuming(self._tls, session)

    def _newest(self) -> UpstreamConnection | None:
        """Returns the newest idle connection that is still good, and drops those after it."""
        while self._idle:
            connection = next(reversed(self._idle))
            is_open = connection.usable and not connection.transport.is_closing()
            if is_open and connection.loop.time() < self._idle[connection]:
                return connection
            self._forget(connection).drop()
        return None

    def _release(self, connection: UpstreamConnection, seconds: float) -> None:
        if self._closed:
            connection.drop()
            return
        self._idle[connection] = connection.loop.time() + seconds
        if self._spares:
            self._spares.add(connection)
        if self._reaper is None:
            self._reaper = connection.loop.call_later(seconds / 4, self._reap, seconds / 4)

    def _reap(self, period: float) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        for connection, until in list(self._idle.items()):
            if until <= now or not connection.usable:
                self._forget(connection).drop()
        self._reaper = loop.call_later(period, self._reap, period) if self._idle else None

    async def _open(self) -> tuple[asyncio.Transport, UpstreamConnection]:
        loop = asyncio.get_running_loop()
        protocol = partial(UpstreamConnection, self._release, self._send_time, self._keep_time)
        tls = self._resuming or self._tls
        if self._unix_socket:
            return await loop.create_unix_connection(protocol, str(self._unix_socket), ssl=tls)
        name, failure = self._host if tls else None, OSError()
        for address in await self._lookup.addresses():
            try:
                return await loop.create_connection(
                    protocol, address, self._port, ssl=tls, server_hostname=name
                )
            except ssl.SSLError:
                raise
            except OSError as error:
                failure = error
        raise failure

    async def _connect(self) -> UpstreamConnection:
        try:
            async with asyncio.timeout(self._connect_time):
                transport, connection = await self._open()
        except (OSError, UnicodeError) as error:
            raise _explain(error) from None
        try:
            if not connection.usable or transport.is_closing():
                raise UpstreamError("connection_terminated", "the server closed the connection")
            sockets.drop_when_stalled(transport.get_extra_info("socket"), STALL_TIME)
            if self._tls is not None:
                leaf = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
                connection.certificate = leaf
                if self._check_certificate is not None:
                    self._check_certificate(leaf)
        except BaseException:
            connection.drop()
            raise
        return connection


@cache
def _system_trust() -> ssl.SSLContext:
    return ssl.create_default_context()


def _explain(error: Exception) -> UpstreamError:
    match error:
        case TimeoutError():
            return UpstreamError("connection_timeout", "connecting took too long")
        case socket.gaierror() | UnicodeError():
            return UpstreamError("dns_error", "the host name does not resolve")
        case ConnectionRefusedError():
            return UpstreamError("connection_refused", "the connection was refused")
        case ssl.SSLCertVerificationError():
            return UpstreamError("tls_certificate_error", "the certificate is not trusted")
        case ssl.SSLError():
            return UpstreamError("tls_protocol_error", "the TLS handshake failed")
    return UpstreamError("destination_unavailable", "the server cannot be reached")
