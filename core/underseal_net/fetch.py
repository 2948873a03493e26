"""Fetches one document, within a limit of bytes and a deadline.

Servers use `upstream.fetcher.PoolFetcher`. A plain install has no httptools, so commands use
`httpx_fetcher.HttpxFetcher`. Neither follows a redirect. The environment is not measured, so
neither takes a proxy or a trust store from it.
"""

import asyncio
import ssl
import zlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cache
from typing import NamedTuple

import certifi

from underseal_core.errors import NetworkError, TooLarge

Fields = Sequence[tuple[str, str]]
Read = Callable[[], Awaitable[bytes]]  # The next piece of a body as it was sent, or b"" at its end.

USER_AGENT = ("user-agent", "underseal")  # Public servers may turn away a request with none.


class Fetched(NamedTuple):
    status: int
    headers: Mapping[str, str]  # By lower-case name.
    certificate: bytes | None  # The leaf, as DER, of the very connection that delivered `body`.
    body: bytes = b""


class Unanswered(NetworkError):
    """No whole answer came."""

    @property
    def reason(self) -> str:
        """Names the cause in one word, without the address."""
        return getattr(self.__cause__, "failure", type(self.__cause__).__name__)


class Fetcher(ABC):
    """An HTTP client that keeps its connections until `aclose`."""

    failures: tuple[type[Exception], ...]  # What `_open` raises when an exchange breaks.

    async def fetch(
        self,
        url: str,
        *,
        limit: int,
        seconds: float,
        headers: Fields = (),
        body: bytes | None = None,
        gzip: bool = False,
        slowest: int | None = None,
    ) -> Fetched:
        """Sends a GET, or a POST if there is a body. Raises `NetworkError` or `TooLarge`.

        An error page past `limit` is cut instead, as its status says more. Nothing is unpacked
        unless `gzip` is set. With `slowest`, each so many bytes add a second to the deadline.
        """
        fields = [*headers, ("accept-encoding", "gzip")] if gzip else headers
        request = self._open("GET" if body is None else "POST", url, fields, body or b"")
        failures: tuple[type[Exception], ...] = (*self.failures, OSError, zlib.error)
        content = bytearray()
        try:
            async with asyncio.timeout(seconds) as deadline, request as (head, read):
                coding = head.headers.get("content-encoding", "identity").lower()
                if gzip and coding not in ("identity", "gzip"):
                    raise NetworkError(f"{url} has a content coding other than gzip")
                packed = zlib.decompressobj(wbits=31) if gzip and coding == "gzip" else None
                while len(content) <= limit and (piece := await read()):
                    if packed:
                        room = limit + 1 - len(content)
                        piece = b"" if packed.eof else packed.decompress(piece, room)
                    content += piece
                    if slowest:
                        deadline.reschedule((deadline.when() or 0) + len(piece) / slowest)
        except TimeoutError as error:
            raise Unanswered(f"{url} did not answer in time") from error
        except failures as error:
            raise Unanswered(f"cannot reach {url}: {type(error).__name__}: {error}") from error
        if len(content) > limit and 200 <= head.status < 300:
            raise TooLarge(f"{url} is larger than {limit:,} bytes")
        del content[limit:]
        return head._replace(body=bytes(content))

    @abstractmethod
    def _open(
        self, method: str, url: str, headers: Fields, body: bytes
    ) -> AbstractAsyncContextManager[tuple[Fetched, Read]]:
        """Sends a request, and gives the answer's head and the way to read its body."""

    @abstractmethod
    async def aclose(self) -> None: ...


@cache
def public_roots() -> ssl.SSLContext:
    """Trusts certifi's authorities alone. It is made once, as loading them is slow."""
    return ssl.create_default_context(cafile=certifi.where())
