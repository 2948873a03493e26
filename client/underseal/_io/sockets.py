"""Sockets, blocking and async, behind one interface. No wait passes the deadline."""

import math
import socket
import ssl
import time
from contextlib import suppress
from typing import Protocol

import httpcore

from underseal._io.tls import Tls

_PIECE = 64 << 10
_LONGEST = 2_000_000.0  # Seconds. Windows counts the milliseconds of a wait in 31 bits.


class Limits:
    """A deadline in monotonic time, and the seconds that any one wait may take."""

    deadline = each = math.inf

    def left(self) -> float:
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise TimeoutError
        return min(seconds, self.each, _LONGEST)


class Socket(Protocol):
    limits: Limits

    async def connect(self, host: str, port: int) -> None: ...
    async def start_tls(self, context: ssl.SSLContext, host: str) -> None: ...
    async def write(self, data: bytes) -> None: ...
    async def read(self) -> bytes: ...
    def readable(self) -> bool: ...
    async def close(self) -> None: ...
    def interrupt(self) -> None: ...


class BlockingSocket:
    """Asks for the time left before each call to the system.

    httpcore's blocking streams give the same timeout to any number of calls, so a peer that moves
    a few bytes now and then would never meet it.
    """

    _socket: socket.socket

    def __init__(self) -> None:
        self.limits = Limits()
        self._tls: Tls | None = None
        self._connected = self._interrupted = False

    async def connect(self, host: str, port: int) -> None:
        try:
            # Only the resolver's own timeouts bound this call.
            *others, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            for family, _, _, _, address in others:
                with suppress(OSError):
                    return self._connect(family, address)
            self._connect(last[0], last[4])
        except OSError as error:
            raise _as(httpcore.ConnectError, error) from None

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        try:
            if outer := self._tls:
                self._tls = Tls(context, host, outer.receive, outer.send)
            else:
                self._tls = Tls(context, host, self._receive, self._send)
        except OSError as error:
            raise _as(httpcore.ConnectError, error) from None

    async def write(self, data: bytes) -> None:
        try:
            (self._tls.send if self._tls else self._send)(data)
        except OSError as error:
            raise _as(httpcore.WriteError, error) from None

    async def read(self) -> bytes:
        try:
            return self._tls.receive() if self._tls else self._receive()
        except OSError as error:
            raise _as(httpcore.ReadError, error) from None

    def readable(self) -> bool:
        try:
            self._socket.settimeout(0)
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    async def close(self) -> None:
        if self._connected:
            self._socket.close()

    def interrupt(self) -> None:
        """Wakes another thread that waits on the socket, which closing it would not."""
        self._interrupted = True
        if self._connected:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _connect(self, family: int, address: tuple[object, ...]) -> None:
        self._socket = socket.socket(family)
        try:
            self._limited().connect(address)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except BaseException:
            self._socket.close()
            raise
        self._connected = True
        if self._interrupted:
            self.interrupt()

    def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._limited().send(rest) :]

    def _receive(self) -> bytes:
        return self._limited().recv(_PIECE)

    def _limited(self) -> socket.socket:
        self._socket.settimeout(self.limits.left())
        return self._socket


def _as(kind: type[httpcore.NetworkError], error: OSError) -> Exception:
    """Gives a failure the class that it has on an async socket."""
    return error if isinstance(error, TimeoutError) else kind(error)


class AsyncSocket:
    _stream: httpcore.AsyncNetworkStream

    def __init__(self) -> None:
        self.limits = Limits()
        self._connected = False

    async def connect(self, host: str, port: int) -> None:
        self._stream = await httpcore.AnyIOBackend().connect_tcp(host, port, self.limits.left())
        self._connected = True

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self._stream = await self._stream.start_tls(context, host, self.limits.left())

    async def write(self, data: bytes) -> None:
        await self._stream.write(data, self.limits.left())

    async def read(self) -> bytes:
        return await self._stream.read(_PIECE, self.limits.left())

    def readable(self) -> bool:
        return bool(self._stream.get_extra_info("is_readable"))

    async def close(self) -> None:
        if self._connected:
            await self._stream.aclose()

    def interrupt(self) -> None:
        pass  # A task is cancelled instead.
