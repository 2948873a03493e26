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
from underseal_gateway.evidence.attester import Platform
from underseal_net.remote.secretvm import PORTS
from underseal_net.upstream.pool import Response


class Upstream(Protocol):
    async def post(self, path: str, headers: Sequence[tuple[str, str]], body: bytes) -> Response:
        """Sends a prompt. Raises `NetworkError`, or `Refusal` if the backend has changed."""


class Backends:
    """All the model servers. Calls `on_change` when the models or a backend's quote change."""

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

        sharing: dict[object, list[ModelConfig]] = {}
        for model in config.models:
            if urlsplit(model.api_url).path not in ("", "/"):
                raise ConfigError(f"model {model.name}: api_url must have no path, not even /v1")
            if model.backend is None:
                self._local[model.name] = LocalBackend(model, routes)
            else:
                machine = replace(model.backend, pins_weights=False)
                place = (model.api_url.rstrip("/"), model.attest_port, machine)
                sharing.setdefault(place, []).append(model)
        for models in sharing.values():
            appraiser = Appraiser(models[0], ports, platform, config.policy, clock)
            remote = RemoteBackend(models, appraiser, api_key, on_change, clock)
            self._remote |= {model.name: remote for model in models}
            self._statuses.append(BackendStatus(remote, clock))

    async def refresh(self) -> None:
        """Attests each remote backend. One that fails is left out until it passes."""
        await asyncio.gather(*(status.refresh() for status in self._statuses))

    async def maintain(self) -> None:
        async with asyncio.TaskGroup() as group:
            for status in self._statuses:
                group.create_task(status.maintain())
            for remote in set(self._remote.values()):
                group.create_task(remote.watch())
            await asyncio.Future()  # Also with no remote backend, this never returns.

    def close(self) -> None:
        for backend in (self._local | self._remote).values():
            backend.close()

    def models(self) -> tuple[str, ...]:
        stapled = self.evidence()
        return tuple(name for name in self._names if name in self._local or name in stapled)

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
