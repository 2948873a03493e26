import asyncio

from support.loops import on_both_loops
from underseal_core.cover import TICK
from underseal_gateway.request.ticker import Ticker


@on_both_loops
async def test_all_streams_share_each_tick_and_none_comes_early():
    clock, loop = Ticker(), asyncio.get_running_loop()
    began = loop.time()
    clock.next_tick().cancel()
    for _ in range(6):
        ticks = [clock.next_tick() for _ in range(100)]
        await ticks[0]
        assert all(tick.done() for tick in ticks)
    assert loop.time() - began >= 5 * TICK - 0.002
