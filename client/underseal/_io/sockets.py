"""Sockets for httpcore, blocking and async, on which no wait passes the caller's deadline.

Small writes are gathered until the next read, so that a request's head and body leave together.
"""

import socket
import ssl
import time
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar

import httpcore

Stream = TypeVar("Stream", httpcore.NetworkStream, httpcore.AsyncNetworkStream)

_GATHERED = 64 << 10
_LONGEST = 2_000_000.0  # Seconds. Windows counts the milliseconds of a wait in 31 bits.
_deadline: ContextVar[float] = ContextVar("deadline")


def until(deadline: float) -> None:
    """Sets the deadline for the calling thread or task."""
    _deadline.set(deadline)


def _left(timeout: float | None) -> float:
    seconds = _deadline.get() - time.monotonic()
    if seconds <= 0:
        raise TimeoutError
    return min(seconds, timeout or _LONGEST)


class BlockingBackend(httpcore.SyncBackend):
    stream: httpcore.NetworkStream | None = None  # The latest.
    _interrupted = False

    def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *args: Any, **kwargs: Any
    ) -> httpcore.NetworkStream:
        self.stream = _Blocking(super().connect_tcp(host, port, _left(timeout), *args, **kwargs))
        if self._interrupted:
            self.interrupt()
        return self.stream

    def interrupt(self) -> None:
        """Wakes another thread that waits on the socket, which closing it would not."""
        self._interrupted = True
        if self.stream:
            with suppress(OSError):  # Not TLS's own shutdown, which is not safe across threads.
                socket.socket.shutdown(self.stream.get_extra_info("socket"), socket.SHUT_RDWR)


class AsyncBackend(httpcore.AnyIOBackend):
    stream: httpcore.AsyncNetworkStream | None = None  # The latest.

    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *args: Any, **kwargs: Any
    ) -> httpcore.AsyncNetworkStream:
        self.stream = _Async(await super().connect_tcp(host, port, _left(timeout), *args, **kwargs))
        return self.stream


class _Gathering(Generic[Stream]):
    def __init__(self, stream: Stream) -> None:
        self._stream: Stream = stream
        self._unsent = b""

    def _take(self) -> bytes:
        data, self._unsent = self._unsent, b""
        return data

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)


class _Blocking(_Gathering[httpcore.NetworkStream], httpcore.NetworkStream):
    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._unsent += buffer
        if len(self._unsent) > _GATHERED:
            self._stream.write(self._take(), _left(timeout))

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._unsent:
            with suppress(httpcore.WriteError):  # The peer may have answered early, and closed.
                self._stream.write(self._take(), _left(timeout))
        return self._stream.read(max_bytes, _left(timeout))

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> Self:
        self._stream = self._stream.start_tls(ssl_context, server_hostname, _left(timeout))
        return self

    def close(self) -> None:
        self._stream.close()


class _Async(_Gathering[httpcore.AsyncNetworkStream], httpcore.AsyncNetworkStream):
    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._unsent += buffer
        if len(self._unsent) > _GATHERED:
            await self._stream.write(self._take(), _left(timeout))

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._unsent:
            with suppress(httpcore.WriteError):
                await self._stream.write(self._take(), _left(timeout))
        return await self._stream.read(max_bytes, _left(timeout))

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> Self:
        self._stream = await self._stream.start_tls(ssl_context, server_hostname, _left(timeout))
        return self

    async def aclose(self) -> None:
        await self._stream.aclose()
