"""The one timer on which every covered stream sends its frames."""

import asyncio

from underseal_core.cover import TICK


class Ticker:
    def __init__(self) -> None:
        self._waiting: list[asyncio.Future[None]] = []

    def next_tick(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            # Ticks fall on multiples of TICK, so they tell nothing of when a stream began.
            # The loop may round a timer down; the margin keeps it from serving one tick twice.
            loop.call_at(((loop.time() + 0.002) // TICK + 1) * TICK, self._strike)
        tick = loop.create_future()
        self._waiting.append(tick)
        return tick

    def _strike(self) -> None:
        waiting, self._waiting = self._waiting, []
        for tick in waiting:
            if not tick.cancelled():
                tick.set_result(None)
