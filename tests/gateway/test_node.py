import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from underseal_gateway.node import GatewayNode


async def test_a_close_that_is_cancelled_still_closes_every_part():
    node = SimpleNamespace(
        backends=Mock(), _vendors=Mock(aclose=asyncio.Event().wait), redeemer=AsyncMock()
    )
    closing = asyncio.create_task(GatewayNode.close(node))
    await asyncio.sleep(0)
    closing.cancel()
    await asyncio.wait([closing])
    assert closing.cancelled()
    node.backends.close.assert_called_once()
    node.redeemer.close.assert_awaited_once()
