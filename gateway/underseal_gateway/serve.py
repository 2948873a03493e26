"""Starting a gateway, keeping it up, and draining it."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from enum import StrEnum
from ssl import SSLContext

from underseal_core.errors import ConfigError
from underseal_core.protocol import gateway_config as names
from underseal_core.urls import is_loopback
from underseal_gateway.evidence import attester
from underseal_gateway.node import GatewayNode
from underseal_gateway.request.endpoint import Endpoint
from underseal_net import server, sockets
from underseal_net.process import events
from underseal_net.upstream.connection import IDLE_TIME

_LIMITS = server.Limits(linger_time=IDLE_TIME + 0.5)  # Longer than our relay keeps one idle.
DRAIN_TIME = 600.0  # For the prompts that were accepted. The SDKs wait as long by default.


class Event(StrEnum):
    SERVING = "serving"
    DRAINING = "draining"


@asynccontextmanager
async def running(
    node: GatewayNode, listen: str, drain_time: float = DRAIN_TIME
) -> AsyncIterator[server.Listener]:
    """Serves while the block runs. If a background task fails, so does the block.

    Afterwards it goes on listening while answers are under way, for at most `drain_time`.
    """
    tls = _tls(listen, node.environment)
    endpoint = Endpoint(node)
    try:
        await node.start()
        sock = sockets.bind(listen)
        async with asyncio.TaskGroup() as tasks:
            maintenance = tasks.create_task(node.maintain())
            async with server.serve(endpoint.handle, sock, tls, limits=_LIMITS) as listener:
                yield listener
                await endpoint.admission.drain(drain_time)
            maintenance.cancel()
    finally:
        await node.close()


async def serve(config: names.GatewayConfig) -> None:
    node = GatewayNode(config, attester.real_platform(config.hardware), os.environ)
    async with running(node, config.listen):
        events.emit(Event.SERVING)
        await server.terminated()
        events.emit(Event.DRAINING)


def _tls(listen: str, environment: Mapping[str, str]) -> SSLContext | None:
    certificate = environment.get(names.ENV_TLS_CERTIFICATE)
    key = environment.get(names.ENV_TLS_KEY)
    if certificate and key:
        return server.tls_context(certificate.encode(), key.encode())
    if certificate or key or not is_loopback(listen.rpartition(":")[0].strip("[]")):
        raise ConfigError(
            f"set both {names.ENV_TLS_CERTIFICATE} and {names.ENV_TLS_KEY} to PEM text "
            "(on dstack, tls_certificate and tls_key); plain HTTP is for loopback only"
        )
    return None
