"""Whether a local model server can take a prompt: one that is dead, loading or hung cannot."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from underseal_core.errors import NetworkError, TooLarge
from underseal_core.protocol.manifest import Server
from underseal_gateway.backends.single_flight import SingleFlight
from underseal_gateway.backends.waits import Waits
from underseal_net.upstream.pool import Pool, Response, UpstreamError

INTERVAL = 2.0
PROBE_TIME = 5.0
RECHECK_TIME = 0.5  # How long a caller waits to see if a server has come back.
HUNG_AFTER = 3  # Scheduled probes in a row that got no answer in time.

# llama.cpp answers 503 while it loads, and vLLM 5xx once its engine is dead.
_PATHS = {"llama.cpp": "/health", "vllm": "/health", "ollama": "/api/version"}


class Health:
    """Probes one server.

    `up` is public, so only a scheduled probe lowers it: else its time would tell of a prompt's.
    """

    def __init__(self, url: str, server: Server) -> None:
        self.up = True
        self.doubted = False  # The latest probe or connection failed.
        self._pool = Pool(url)
        self._path = _PATHS[server]
        self._probes = SingleFlight(self._probe)
        self._silences = 0
        self._waits = Waits()

    async def refresh(self) -> None:
        answer = await self._probes.join()
        self.up = bool(answer)
        self._silences = self._silences + 1 if answer is None else 0
        if self._silences >= HUNG_AFTER:
            self._waits.end()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            await self.refresh()

    async def recheck(self) -> None:
        """Probes a server that is in doubt, so that it serves as soon as it is back."""
        if self.doubted:
            with suppress(TimeoutError):
                async with asyncio.timeout(RECHECK_TIME):
                    await self._probes.join()

    async def unless_hung(self, answer: Awaitable[Response]) -> Response:
        """Waits for an answer, or raises `UpstreamError` if the server is found to hang."""
        try:
            return await self._waits.wait_for(answer)
        except TimeoutError:
            raise UpstreamError("connection_terminated", "it has stopped answering") from None

    def close(self) -> None:
        self._probes.close()
        self._pool.close()

    async def _probe(self) -> bool | None:
        """Returns whether the server is well, or None if it is silent."""
        well: bool | None
        try:
            async with asyncio.timeout(PROBE_TIME):
                response = await self._pool.request("GET", self._path, (), resend=True)
                await response.read_all(64 << 10)
            well = response.status < 500
        except TimeoutError:
            well = None
        except (NetworkError, TooLarge):
            well = False
        self.doubted = not well
        self.up |= bool(well)
        return well
