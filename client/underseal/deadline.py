"""Blocking sockets for httpcore on which no wait passes the calling thread's deadline."""

import ssl
import threading
import time
from typing import Any

import httpcore


class DeadlineBackend(httpcore.SyncBackend):
    def __init__(self) -> None:
        self._thread = threading.local()

    def until(self, deadline: float) -> None:
        self._thread.deadline = deadline

    def left(self, timeout: float | None) -> float:
        seconds: float = self._thread.deadline - time.monotonic()
        if seconds <= 0:
            raise TimeoutError
        return min(seconds, timeout or threading.TIMEOUT_MAX)

    def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *args: Any, **kwargs: Any
    ) -> httpcore.NetworkStream:
        return _Stream(super().connect_tcp(host, port, self.left(timeout), *args, **kwargs), self)


class _Stream(httpcore.NetworkStream):
    def __init__(self, stream: httpcore.NetworkStream, backend: DeadlineBackend) -> None:
        self._stream = stream
        self._backend = backend

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return self._stream.read(max_bytes, self._backend.left(timeout))

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._stream.write(buffer, self._backend.left(timeout))

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        secured = self._stream.start_tls(ssl_context, server_hostname, self._backend.left(timeout))
        return _Stream(secured, self._backend)

    def close(self) -> None:
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)
