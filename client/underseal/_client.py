"""httpx clients whose every request is sealed to a verified node."""

from typing import TYPE_CHECKING, Unpack, cast

import httpx

from underseal._io.blocking import complete
from underseal._options import DEFAULT_TIMEOUT, Options, ServicePath
from underseal._report import Report
from underseal._transport import Sessions, client_settings

if TYPE_CHECKING:
    from underseal_core.protocol.manifest import Manifest

_ERRORS = {"timeout": httpx.ReadTimeout, "broken": httpx.NetworkError, "other": Exception}


class _SealedClient:
    def __init__(
        self,
        service: ServicePath,
        *,
        timeout: float | httpx.Timeout | None = DEFAULT_TIMEOUT,
        **options: Unpack[Options],
    ) -> None:
        self._sessions = Sessions(service, options, blocking=isinstance(self, httpx.Client))
        self.simulated = self._sessions.service.simulated is not None
        super().__init__(**client_settings(httpx, self._sessions, _ERRORS) | {"timeout": timeout})

    @property
    def _seconds(self) -> float:
        seconds = cast(httpx.Client, self).timeout.read
        return float("inf") if seconds is None else seconds

    async def _verify(self) -> Report:
        report, failure = await self._sessions.current().report(self._seconds)
        if failure:
            raise failure
        return report


class Client(_SealedClient, httpx.Client):
    def verify(self) -> Report:
        """Challenges every node, and raises what a prompt would if too few of them pass."""
        return complete(self._verify())

    def report(self) -> Report:
        """Challenges every node, and puts a failure in the report instead of raising it."""
        return complete(self._sessions.current().report(self._seconds))[0]

    def manifest(self) -> "Manifest":
        """Returns the newest verified manifest."""
        return complete(self._sessions.current().manifest(self._seconds))


class AsyncClient(_SealedClient, httpx.AsyncClient):
    async def verify(self) -> Report:
        return await self._verify()

    async def report(self) -> Report:
        return (await self._sessions.current().report(self._seconds))[0]

    async def manifest(self) -> "Manifest":
        return await self._sessions.current().manifest(self._seconds)
