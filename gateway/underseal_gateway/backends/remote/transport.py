"""Bounded GETs over kept-alive connections."""

import asyncio
from collections.abc import Sequence

from underseal_core.errors import NetworkError
from underseal_net.remote.secretvm import MAX_DOCUMENT, TIMEOUT, Answer, tls_context
from underseal_net.upstream.pool import Pool


async def fetch(pool: Pool, path: str, headers: Sequence[tuple[str, str]] = ()) -> Answer:
    try:
        async with asyncio.timeout(TIMEOUT):
            with await pool.request("GET", path, headers) as response:
                body = await response.read_all(MAX_DOCUMENT)
                return Answer(response.status, body, response.certificate)
    except TimeoutError:
        raise NetworkError(f"the server did not deliver {path} in time") from None


class PoolTransport:
    """Unpinned, since a rebooted backend brings a new key. It carries nothing secret."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._pool: Pool | None = None

    async def get(self, path: str) -> Answer:
        if self._pool is None:
            self._pool = Pool(self.url, tls=tls_context())
        return await fetch(self._pool, path)

    def disconnect(self) -> None:
        """After a failure, kept connections may be dead or an interceptor's."""
        if self._pool is not None:
            self._pool.close()
            self._pool = None
