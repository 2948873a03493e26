"""The bounded fetch on httpx, for commands that run in a plain install."""

import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx

from underseal_net.fetch import Fetched, Fetcher, Fields, Read, public_roots


class HttpxFetcher(Fetcher):
    failures = (httpx.HTTPError, httpx.InvalidURL)

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self._http = httpx.AsyncClient(verify=tls or public_roots(), trust_env=False, timeout=None)
        self._http.headers["accept-encoding"] = "identity"
        self._sockets = AsyncExitStack()

    @asynccontextmanager
    async def _open(
        self, method: str, url: str, headers: Fields, body: bytes
    ) -> AsyncIterator[tuple[Fetched, Read]]:
        async with self._http.stream(
            method, url, headers=headers, content=body, extensions={"trace": self._keep_socket}
        ) as response:
            tls = response.extensions["network_stream"].get_extra_info("ssl_object")
            head = Fetched(response.status_code, response.headers, tls and tls.getpeercert(True))
            pieces = response.aiter_raw()
            yield head, lambda: anext(pieces, b"")

    async def _keep_socket(self, event: str, info: dict[str, Any]) -> None:
        """Notes each socket for `aclose`, since httpx can lose one when asyncio cancels it."""
        if event == "connection.connect_tcp.complete":
            self._sockets.push_async_callback(info["return_value"].aclose)

    async def aclose(self) -> None:
        async with self._sockets:
            await self._http.aclose()
