"""The simulated vendors on loopback, with a clock and an answer that a test can change."""

import asyncio
import time
from contextlib import aclosing, asynccontextmanager
from functools import cache

from underseal_net import server
from underseal_net.remote.vendors import Vendors, VendorUrls
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_sandbox.hardware import Factory
from underseal_sandbox.hardware.vendors import handler

_generate = cache(Factory.generate)


def factory(product="Genoa"):
    return _generate(product)


class MockVendors:
    """`answer(request)` is a handler; `honest` is the one that it starts as."""

    def __init__(self, product):
        self.now = int(time.time())
        self.answer = self.honest = handler(factory(product), lambda: self.now)
        self.seen = []

    async def handle(self, request):
        self.seen.append(request.path_qs)
        return await self.answer(request)

    async def settle(self):
        """Returns when no renewal is under way."""
        await asyncio.gather(*self.client._cache._fetches)


@asynccontextmanager
async def mock_vendors(product="Genoa"):
    mock = MockVendors(product)
    async with server.serve(mock.handle, "127.0.0.1:0", drain_time=0) as listener:
        mock.client = Vendors(PoolFetcher(), VendorUrls.under(listener.url), clock=lambda: mock.now)
        async with aclosing(mock.client):
            yield mock
