"""httpx clients whose every request is sealed to a verified node."""

from types import ModuleType
from typing import TYPE_CHECKING, Any, Unpack, cast

import httpx

from underseal._io.blocking import complete
from underseal._options import DEFAULT_TIMEOUT, Options, ServicePath
from underseal._report import Report
from underseal._transport import BASE_URL, Sessions, transports

if TYPE_CHECKING:
    import httpx2

    from underseal_core.protocol.manifest import Manifest


class SealedClient:
    """Goes before a client class of `_library`, which is httpx or httpx2."""

    _library: ModuleType = httpx
    _merged: tuple[object, str, Any] = None, "", None  # The last base URL, path and whole URL.

    def __init__(
        self,
        service: ServicePath,
        *,
        timeout: "float | httpx.Timeout | httpx2.Timeout | None" = DEFAULT_TIMEOUT,
        **options: Unpack[Options],
    ) -> None:
        blocking = isinstance(self, BlockingCalls)
        self._sessions = Sessions(service, options, blocking=blocking)
        self.simulated = self._sessions.simulated
        transport = transports(self._library)[0 if blocking else 1](self._sessions)
        # Without `trust_env`, no proxy of the environment is mounted before the transport.
        cast(Any, super()).__init__(
            transport=transport, base_url=BASE_URL, trust_env=False, timeout=timeout
        )
        # No sealed answer has a cookie, and looking for one costs as much as opening it.
        cast(Any, self).cookies.extract_cookies = lambda response: None

    def _merge_url(self, url: Any) -> Any:
        """Spares the library from parsing the same path for each request."""
        base = cast(httpx.Client, self).base_url
        last_base, last_path, merged = self._merged
        if not (type(url) is str and url == last_path and base is last_base):
            merged = cast(Any, super())._merge_url(url)
            if type(url) is str:
                self._merged = base, url, merged
        return merged

    @property
    def _seconds(self) -> float:
        seconds = cast(httpx.Client, self).timeout.read
        return float("inf") if seconds is None else seconds

    async def _verify(self) -> Report:
        report, failure = await self._sessions.current().report(self._seconds)
        if failure:
            raise failure
        return report


class BlockingCalls(SealedClient):
    def verify(self) -> Report:
        """Challenges every node, and raises what a prompt would if too few of them pass."""
        return complete(self._verify())

    def report(self) -> Report:
        """Challenges every node, and puts a failure in the report instead of raising it."""
        return complete(self._sessions.current().report(self._seconds))[0]

    def manifest(self) -> "Manifest":
        """Returns the newest verified manifest."""
        return complete(self._sessions.current().manifest(self._seconds))


class AsyncCalls(SealedClient):
    async def verify(self) -> Report:
        return await self._verify()

    async def report(self) -> Report:
        return (await self._sessions.current().report(self._seconds))[0]

    async def manifest(self) -> "Manifest":
        return await self._sessions.current().manifest(self._seconds)


class Client(BlockingCalls, httpx.Client):
    pass


class AsyncClient(AsyncCalls, httpx.AsyncClient):
    pass
