"""The one timer on which every covered stream sends its frames."""

import asyncio

from underseal_core.cover import TICK


class Ticker:
    def __init__(self) -> None:
        self._waiting: list[asyncio.Future[int]] = []

    def next_tick(self) -> asyncio.Future[int]:
        """Its result is the tick's number, by which a stream can tell that it has missed some."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            # Ticks fall on multiples of TICK, so they tell nothing of when a stream began.
            loop.call_at((_number(loop) + 1) * TICK, self._strike, loop)
        tick = loop.create_future()
        self._waiting.append(tick)
        return tick

    def _strike(self, loop: asyncio.AbstractEventLoop) -> None:
        waiting, self._waiting, number = self._waiting, [], _number(loop)
        for tick in waiting:
            if not tick.cancelled():
                tick.set_result(number)


def _number(loop: asyncio.AbstractEventLoop) -> int:
    # The loop may round a timer down; the margin keeps it from serving one tick twice.
    return int((loop.time() + 0.002) // TICK)
