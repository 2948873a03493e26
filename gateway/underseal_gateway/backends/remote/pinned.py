"""The connections to one boot of a remote model server."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from underseal_core.errors import NetworkError
from underseal_gateway.backends.failure import Failure, model_down
from underseal_net.remote.secretvm import (
    AttestServer,
    NotBound,
    Origin,
    body_of,
    key_of,
    tls_context,
)
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_net.upstream.pool import Pool, Response

_SLICE = 1 << 20  # Written at once, a large body would be copied whole into a send buffer.


class Pinned:
    """Sends requests only to the attested TLS key.

    `recheck` runs a fast verification that begins after the call, and raises if it fails.
    """

    def __init__(
        self,
        server: AttestServer,
        api_url: str,
        api_key: str | None,
        recheck: Callable[[], Awaitable[object]],
    ) -> None:
        self.server = server
        self.retired = False
        self._recheck = recheck
        self._credential = [("authorization", f"Bearer {api_key}")] if api_key else []
        self._pool = Pool(api_url, tls=tls_context(), check_certificate=self._pin)
        self._origin = Origin(api_url, PoolFetcher(through=self._pool))
        self._opened = 0  # How many connections have passed the pin.
        self._cleared = 0  # How many of them were open before a check that passed began.

    async def get(self, path: str) -> bytes:
        return body_of(await self._origin.get(path, self._credential), path)

    async def reach(self) -> None:
        try:
            await self._pool.reach()
        except NotBound:
            raise Failure.INTERCEPTED.refusal() from None
        except NetworkError:
            raise model_down() from None

    async def post(self, path: str, headers: Sequence[tuple[str, str]], body: bytes) -> Response:
        self._require_current()
        cleared = False

        async def pieces() -> AsyncIterator[bytes]:  # Runs once the connection is there.
            nonlocal cleared
            await self._clear()
            cleared = True
            for start in range(0, len(body), _SLICE):
                yield body[start : start + _SLICE]

        fields = [*headers, *self._credential]
        try:
            response = await self._pool.request("POST", path, fields, pieces(), length=len(body))
        except NotBound:
            raise Failure.INTERCEPTED.refusal() from None
        if not cleared:  # An answer that did not wait for the prompt may be another boot's too.
            try:
                await self._clear()
            except BaseException:
                response.close()
                raise
        return response

    def retire(self) -> None:
        self.retired = True
        self._pool.close()

    def _pin(self, certificate: bytes) -> None:
        if key_of(certificate) != self.server.key:
            raise NotBound
        self._opened += 1

    async def _clear(self) -> None:
        """Checks again if a connection is younger than the last check.

        A VM can reboot into another workload and keep its TLS key, so the pin alone does not say
        which boot answered. A connection does not survive a reboot: if the quote is still the
        same after it was opened, it leads to the attested one.
        """
        opened = self._opened
        if self._cleared < opened:
            await self._recheck()
            self._cleared = max(self._cleared, opened)
        self._require_current()

    def _require_current(self) -> None:
        if self.retired:
            raise Failure.CHANGED.refusal()
