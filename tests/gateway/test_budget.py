import gc
import weakref
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from underseal_core.errors import Refusal
from underseal_gateway import budget


class Leftover:
    def __init__(self):
        self.cycle = self


def test_what_failed_requests_leave_in_cycles_is_freed_before_it_outgrows_the_budget():
    shared = budget.Budget()
    gc.disable()
    try:
        leftover = weakref.ref(Leftover())
        for _ in range(3):
            assert leftover() is not None
            share = budget.Share(shared, None)
            share.take(budget.MAX_BUFFERED // 2)
            share.release()
    finally:
        gc.enable()
    assert (leftover(), shared.used) == (None, 0)


@pytest.mark.parametrize(
    ("awaited", "sent", "written", "dropped"),
    [
        (True, 0, 0, True),
        (True, 0.4, 0, True),
        (True, 0, 0.4, True),
        (False, 0, 0, False),
        (True, 1, 0, False),
        (True, 0, 1, False),
    ],
)
def test_only_a_peer_that_falls_behind_makes_room(monkeypatch, awaited, sent, written, dropped):
    """After a fast start, it sends or reads at a part of the pace for twice the grace."""
    clock = Mock(monotonic=lambda: now)
    monkeypatch.setattr(budget, "time", clock)
    shared, half, now = budget.Budget(), budget.MAX_BUFFERED // 2, 0
    peer = Mock(awaited=awaited, written=0)
    share = budget.Share(shared, peer)
    share.take(budget.FREE + 1)
    share.take(half)
    while now < 2 * budget.GRACE:
        now += 1
        share.take(int(sent * budget.PACE))
        peer.written += written * budget.PACE

    with nullcontext() if dropped else pytest.raises(Refusal, match="too many"):
        budget.Share(shared, None).take(budget.FREE + half)
    assert peer.drop.called == dropped
    assert (shared.used == half) == dropped
