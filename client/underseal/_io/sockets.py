"""httpcore's sockets, blocking and async, behind one interface. No wait passes the deadline."""

import math
import socket
import ssl
import time
from contextlib import suppress
from typing import Protocol

import httpcore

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
    _stream: httpcore.NetworkStream

    def __init__(self) -> None:
        self.limits = Limits()
        self._connected = self._interrupted = False

    async def connect(self, host: str, port: int) -> None:
        self._stream = httpcore.SyncBackend().connect_tcp(host, port, self.limits.left())
        self._connected = True
        if self._interrupted:
            self.interrupt()

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self._stream = self._stream.start_tls(context, host, self.limits.left())
        if self._interrupted:
            self.interrupt()

    async def write(self, data: bytes) -> None:
        self._stream.write(data, self.limits.left())

    async def read(self) -> bytes:
        return self._stream.read(_PIECE, self.limits.left())

    def readable(self) -> bool:
        return bool(self._stream.get_extra_info("is_readable"))

    async def close(self) -> None:
        if self._connected:
            self._stream.close()

    def interrupt(self) -> None:
        """Wakes another thread that waits on the socket, which closing it would not."""
        self._interrupted = True
        if self._connected:
            with suppress(OSError):  # Not TLS's own shutdown, which is not safe across threads.
                socket.socket.shutdown(self._stream.get_extra_info("socket"), socket.SHUT_RDWR)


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
