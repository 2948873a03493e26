"""Finds the server of each model. A prompt's only way to one is `Backends.verified`."""

import asyncio
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from msgspec.structs import replace

from underseal_core.errors import ConfigError
from underseal_core.protocol.evidence import BackendEvidence
from underseal_core.protocol.gateway_config import ENV_BACKEND_API_KEY, GatewayConfig, ModelConfig
from underseal_gateway.backends.failure import Failure
from underseal_gateway.backends.local import ROUTES, LocalBackend
from underseal_gateway.backends.remote.attestation import Appraiser
from underseal_gateway.backends.remote.machine import RemoteBackend
from underseal_gateway.backends.remote.status import BackendStatus
from underseal_gateway.backends.slots import Slots
from underseal_gateway.evidence.attester import Platform
from underseal_net.remote.secretvm import PORTS
from underseal_net.upstream.pool import Response


class Upstream(Protocol):
    async def reach(self) -> None:
        """Raises `Refusal` unless the server can take a prompt, and a connection to it is open."""

    async def post(self, path: str, headers: Sequence[tuple[str, str]], body: bytes) -> Response:
        """Sends a prompt. Raises `NetworkError`, or `Refusal` if the backend has changed."""


class Backends:
    """All the model servers. Calls `on_change` when a remote one's models or quote change."""

    def __init__(
        self,
        config: GatewayConfig,
        platform: Platform,
        api_key: str | None,
        on_change: Callable[[], None],
        *,
        ports: Sequence[int] = PORTS,
        routes: Path = ROUTES,
        clock: Callable[[], float] = time.time,
    ) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError(f"{ENV_BACKEND_API_KEY} must be one line of printable ASCII")
        self._names = [model.name for model in config.models]
        self._local: dict[str, LocalBackend] = {}
        self._remote: dict[str, RemoteBackend] = {}
        self._statuses: list[BackendStatus] = []
        self.slots: dict[str, Slots] = {}  # By model.

        servers: dict[str, list[ModelConfig]] = {}
        sharing: dict[object, list[ModelConfig]] = {}
        for model in config.models:
            if urlsplit(model.api_url).path not in ("", "/"):
                raise ConfigError(f"model {model.name}: api_url must have no path, not even /v1")
            servers.setdefault(model.api_url.rstrip("/"), []).append(model)
            if model.backend is not None:
                machine = replace(model.backend, pins_weights=False)
                place = (model.api_url.rstrip("/"), model.attest_port, machine)
                sharing.setdefault(place, []).append(model)
        for models in servers.values():
            self.slots |= dict.fromkeys((model.name for model in models), Slots(models))
            if local := [model for model in models if model.backend is None]:
                names = (model.name for model in local)
                self._local |= dict.fromkeys(names, LocalBackend(local[0], routes))
        self._healths = {backend.health for backend in self._local.values()}
        self.seats = {name: each.seats for name, each in self._local.items() if each.seats}
        for models in sharing.values():
            appraiser = Appraiser(models[0], ports, platform, config.policy, clock)
            remote = RemoteBackend(models, appraiser, api_key, on_change, clock)
            self._remote |= {model.name: remote for model in models}
            self._statuses.append(BackendStatus(remote, clock))

    async def refresh(self) -> None:
        """Probes or attests each server. One that fails is left out until it passes."""
        await asyncio.gather(
            *(health.refresh() for health in self._healths),
            *(seats.count() for seats in set(self.seats.values())),
            *(status.refresh() for status in self._statuses),
        )

    async def recheck(self) -> None:
        """Gives each local server that is down a moment to show that it is back."""
        await asyncio.gather(*(health.recheck() for health in self._healths if not health.up))

    def up(self) -> dict[str, bool]:
        """Says for each model whether it passed its latest scheduled check."""
        remote = {entry["modelId"]: entry["status"] == "verified" for entry in self.status()}
        return remote | {name: backend.health.up for name, backend in self._local.items()}

    def evidence_expires(self) -> int | None:
        return min((each.expires for each in self._remote.values() if each.evidence), default=None)

    async def maintain(self) -> None:
        async with asyncio.TaskGroup() as group:
            for health in self._healths:
                group.create_task(health.watch())
            for seats in set(self.seats.values()):
                group.create_task(seats.maintain())
            for status in self._statuses:
                group.create_task(status.maintain())
            for remote in set(self._remote.values()):
                group.create_task(remote.watch())
            await asyncio.Future()  # This never returns.

    def close(self) -> None:
        for backend in (self._local | self._remote).values():
            backend.close()

    def models(self) -> tuple[str, ...]:
        stapled = self.evidence()
        up = {name for name, backend in self._local.items() if backend.health.up}
        return tuple(name for name in self._names if name in up or name in stapled)

    def evidence(self) -> dict[str, BackendEvidence]:
        return {
            name: remote.evidence
            for name, remote in self._remote.items()
            if remote.evidence and name in remote.offered
        }

    async def verified(self, model: str) -> Upstream:
        """Checks a model's server before a prompt, and returns it or raises `Refusal`."""
        if model in self._local:
            return self._local[model]
        if model not in self._remote:
            raise Failure.UNKNOWN_MODEL.refusal()
        return await self._remote[model].verified(model)

    def status(self) -> list[dict[str, str]]:
        return [entry for status in self._statuses for entry in status.entries]
