"""httpx clients whose every request is sealed to a verified node."""

from functools import partial
from typing import TYPE_CHECKING, Unpack

import httpx

from underseal._io.blocking import complete
from underseal._library_errors import twin
from underseal._options import DEFAULT_TIMEOUT, Options, ServicePath
from underseal._report import Report
from underseal._transport import Sessions, client_settings

if TYPE_CHECKING:
    from underseal_core.protocol.manifest import Manifest

TimeoutTypes = float | httpx.Timeout | None

_AS_HTTPX = partial(twin, timeout=httpx.ReadTimeout, broken=httpx.NetworkError, other=Exception)


class Client(httpx.Client):
    def __init__(
        self,
        service: ServicePath,
        *,
        timeout: TimeoutTypes = DEFAULT_TIMEOUT,
        **options: Unpack[Options],
    ) -> None:
        self._sessions = Sessions(service, options, blocking=True)
        self.simulated = self._sessions.service.simulated is not None
        super().__init__(timeout=timeout, **client_settings(httpx, self._sessions, _AS_HTTPX))

    def verify(self) -> Report:
        """Challenges every node, and raises what a prompt would if too few of them pass."""
        return complete(_verify(self._sessions))

    def report(self) -> Report:
        """Like `verify`, for display: a failure is in the report and is not raised."""
        return complete(self._sessions.current().report())[0]

    def manifest(self) -> "Manifest":
        """The newest verified manifest."""
        return complete(self._sessions.current().manifest())


class AsyncClient(httpx.AsyncClient):
    def __init__(
        self,
        service: ServicePath,
        *,
        timeout: TimeoutTypes = DEFAULT_TIMEOUT,
        **options: Unpack[Options],
    ) -> None:
        self._sessions = Sessions(service, options, blocking=False)
        self.simulated = self._sessions.service.simulated is not None
        super().__init__(timeout=timeout, **client_settings(httpx, self._sessions, _AS_HTTPX))

    async def verify(self) -> Report:
        return await _verify(self._sessions)

    async def report(self) -> Report:
        return (await self._sessions.current().report())[0]

    async def manifest(self) -> "Manifest":
        return await self._sessions.current().manifest()


async def _verify(sessions: Sessions) -> Report:
    report, failure = await sessions.current().report()
    if failure:
        raise failure
    return report
