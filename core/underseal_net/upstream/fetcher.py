"""The bounded fetch on `Pool`, so that a server needs no second HTTP client."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from underseal_net.fetch import Fetched, Fetcher, Fields, Read, public_roots
from underseal_net.upstream.pool import Pool, UpstreamError


class PoolFetcher(Fetcher):
    """Keeps a pool for each origin, or sends everything `through` a pool of the caller's."""

    failures = (UpstreamError,)

    def __init__(self, tls: ssl.SSLContext | None = None, *, through: Pool | None = None) -> None:
        self._tls = tls
        self._through = through
        self._pools: dict[str, Pool] = {}

    @asynccontextmanager
    async def _open(
        self, method: str, url: str, headers: Fields, body: bytes
    ) -> AsyncIterator[tuple[Fetched, Read]]:
        parts = urlsplit(url)
        origin = f"{parts.scheme}://{parts.netloc}"
        pool = self._through or self._pools.get(origin)
        if pool is None:
            tls = (self._tls or public_roots()) if parts.scheme == "https" else None
            pool = self._pools[origin] = Pool(origin, tls=tls, connect_time=None)
        with await pool.request(method, url[len(origin) :] or "/", headers, body) as response:
            yield Fetched(response.status, response.headers, response.certificate), response.read

    def disconnect(self) -> None:
        """Drops the kept connections. A later fetch opens new ones."""
        while self._pools:
            self._pools.popitem()[1].close()

    async def aclose(self) -> None:
        self.disconnect()
