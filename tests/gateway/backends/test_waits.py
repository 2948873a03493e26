"""A wait that is ended times out, and one that is cancelled stays cancelled."""

import asyncio

import pytest

from underseal_gateway.backends.waits import Waits


@pytest.mark.parametrize(
    ("ended", "cancelled"), [([0], False), ([1], False), ([0, 1], False), ([], True), ([1], True)]
)
async def test_nested_waits_tell_their_end_from_a_hang_up(ended, cancelled):
    waits = Waits(), Waits()

    async def ask():
        await waits[0].wait_for(waits[1].wait_for(asyncio.Future()))

    task = asyncio.create_task(ask())
    await asyncio.sleep(0)
    waits[0].end(after=3600)
    for place in ended:
        waits[place].end()
    if cancelled:
        task.cancel()
    with pytest.raises(asyncio.CancelledError if cancelled else TimeoutError):
        await task
    assert task.cancelling() == cancelled
