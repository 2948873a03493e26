"""`/healthz` and `/metrics` for the log, the witness and the issuer."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Protocol

from aiohttp import web

from underseal_core.errors import Refusal
from underseal_net import server
from underseal_net.server.metrics import reporting


class Watched(Protocol):
    async def handle(self, request: web.BaseRequest) -> web.StreamResponse: ...

    def healthy(self) -> bool: ...

    def metrics(self) -> Iterator[str]: ...


@asynccontextmanager
async def serving(
    watched: Watched, listen: str, metrics_listen: str | None, **options: Any
) -> AsyncIterator[server.Listener]:
    """Serves `watched` with its health. Metrics can tell of users, so they have their own port."""

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        if request.path != "/healthz" or request.method not in ("GET", "HEAD"):
            return await watched.handle(request)
        if not watched.healthy():
            raise Refusal(503, "not_serving", "this server cannot do its work now")
        return web.Response(text="ok\n", headers={"Cache-Control": "no-store"})

    async with AsyncExitStack() as stack:
        if metrics_listen:
            private = reporting(metrics_listen, watched.metrics, watched.healthy)
            await stack.enter_async_context(private)
        yield await stack.enter_async_context(server.serve(handle, listen, **options))
