"""Starting a gateway, keeping it up, and draining it."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from enum import StrEnum

from underseal_core.protocol import gateway_config as names
from underseal_gateway.evidence import attester
from underseal_gateway.node import GatewayNode
from underseal_gateway.request.endpoint import Endpoint
from underseal_net import server, sockets
from underseal_net.process import events
from underseal_net.upstream.warmth import KEEP_TIME

# A relay keeps a connection for half the idle time. Lingering outlasts any round trip to it.
_LIMITS = server.Limits(idle_time=2 * KEEP_TIME, linger_time=2.5)
DRAIN_TIME = 600.0  # For the prompts that were accepted. The SDKs wait as long by default.


class Event(StrEnum):
    SERVING = "serving"
    DRAINING = "draining"


@asynccontextmanager
async def running(
    node: GatewayNode, drain_time: float = DRAIN_TIME
) -> AsyncIterator[server.Listener]:
    """Serves while the block runs. If a background task fails, so does the block.

    Afterwards it goes on listening while answers are under way, for at most `drain_time`.
    """
    endpoint = Endpoint(node)
    try:
        await node.start()
        sock = sockets.bind(node.config.listen)
        async with asyncio.TaskGroup() as tasks:
            parts = node, endpoint.admission, endpoint.vitals, endpoint.metrics
            maintenance = [tasks.create_task(part.maintain()) for part in parts]
            async with server.serve(
                endpoint.handle, sock, node.hop.tls, limits=_LIMITS
            ) as listener:
                yield listener
                await endpoint.admission.drain(drain_time)
            for task in maintenance:
                task.cancel()
    finally:
        await node.close()


async def serve(config: names.GatewayConfig) -> None:
    node = GatewayNode(config, attester.real_platform(config.hardware), os.environ)
    async with running(node):
        events.emit(Event.SERVING)
        await server.terminated()
        events.emit(Event.DRAINING)
