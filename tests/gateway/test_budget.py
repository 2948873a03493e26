import gc
import weakref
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


def test_only_a_peer_that_keeps_us_waiting_past_its_grace_makes_room(monkeypatch):
    shared, quarter = budget.Budget(), budget.MAX_BUFFERED // 4
    peers = [Mock(awaited=awaited) for awaited in (False, True, True, True)]
    for peer in peers:
        budget.Share(shared, peer).take(budget.FREE + quarter)

    monkeypatch.setattr(budget, "GRACE", 600)
    with pytest.raises(Refusal, match="too many"):
        budget.Share(shared, None).take(quarter)
    monkeypatch.setattr(budget, "GRACE", 0)
    budget.Share(shared, None).take(budget.FREE + quarter)
    assert [peer.drop.called for peer in peers] == [False, True, False, False]
    assert shared.used == budget.MAX_BUFFERED
