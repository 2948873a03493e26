"""TLS over blocking calls, which may themselves be TLS with a proxy."""

import ssl
from collections.abc import Callable
from functools import partial
from typing import TypeVar

T = TypeVar("T")

_RECORD = 16 << 10


class Tls:
    """Shakes hands as it is made. It waits only in the `receive` and `send` that it is given."""

    def __init__(
        self,
        context: ssl.SSLContext,
        host: str,
        receive: Callable[[], bytes],
        send: Callable[[bytes], None],
    ) -> None:
        self._receive = receive
        self._send = send
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._complete(self._tls.do_handshake)

    def receive(self) -> bytes:
        try:
            return self._complete(partial(self._tls.read, _RECORD))
        except ssl.SSLEOFError:  # Many servers just hang up. HTTP and the seal notice a cut.
            return b""

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._complete(partial(self._tls.write, rest)) :]

    def _complete(self, step: Callable[[], T]) -> T:
        while True:
            try:
                result = step()
            except ssl.SSLWantReadError:
                self._send(self._outgoing.read())
                if data := self._receive():
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()
            else:
                self._send(self._outgoing.read())
                return result
