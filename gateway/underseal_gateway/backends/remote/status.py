"""Scheduled attestations, which renew the evidence and are all that the public status shows.

A check that a prompt set off never reaches the status: its time would tell when the prompt came.
"""

import asyncio
from collections.abc import Callable

from underseal_core.dates import rfc3339
from underseal_gateway.backends.remote.machine import RemoteBackend

INTERVAL = 15.0


class BackendStatus:
    def __init__(self, remote: RemoteBackend, clock: Callable[[], float]) -> None:
        self._remote = remote
        self._clock = clock
        self._verified_at: dict[str, str] = {}
        self.entries = [{"modelId": model.name, "status": "pending"} for model in remote.models]

    async def maintain(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            await self.refresh()

    async def refresh(self) -> None:
        began = rfc3339(int(self._clock()))
        outcome = await self._remote.attest()
        self.entries = []
        for model in self._remote.models:
            entry = {"modelId": model.name, "status": "verified", **outcome.found}
            if failure := outcome.failure or outcome.missing.get(model.name):
                entry |= {"status": "failed", "error": failure.value}
            else:
                self._verified_at[model.name] = began
            if model.name in self._verified_at:
                entry["verifiedAt"] = self._verified_at[model.name]
            self.entries.append(entry)
