import asyncio
import gc
import weakref
from unittest.mock import Mock

import pytest

from underseal_core.errors import Refusal
from underseal_gateway.request import memory


class Leftover:
    def __init__(self):
        self.cycle = self


def test_what_failed_requests_leave_in_cycles_is_freed_before_it_outgrows_the_budget():
    shared = memory.Budget()
    gc.disable()
    try:
        leftover = weakref.ref(Leftover())
        for _ in range(3):
            assert leftover() is not None
            share = memory.Share(shared, None)
            share.take(memory.MAX_BUFFERED // 8)
            share.release()
    finally:
        gc.enable()
    assert (leftover(), shared.used) == (None, 0)


MIB = 1 << 20


class Crowd:
    """Shares of one budget, on a clock that the test moves."""

    def __init__(self):
        self.budget, self.now, self.peers = memory.Budget(), 0, []

    def monotonic(self):
        return self.now

    def join(self, size, *, awaited=True, owes_token=False):
        self.peers.append(Mock(awaited=awaited))
        share = memory.Share(self.budget, self.peers[-1])
        share.owes_token = owes_token
        share.take(memory.FREE + size)
        return share

    def send(self, size, seconds):
        share = self.join(0)
        for _ in range(100):
            self.now += seconds / 100
            share.take(size // 100)

    @property
    def dropped(self):
        return [number for number, peer in enumerate(self.peers) if peer.drop.called]


@pytest.fixture
def crowd(monkeypatch):
    monkeypatch.setattr(memory, "time", crowd := Crowd())
    return crowd


@pytest.mark.parametrize(
    ("size", "seconds", "dropped"), [(1_500_000, 0.1, 1), (1_500_000, 60, 1), (40 * MIB, 10, 2)]
)
def test_four_large_uploads_that_keep_sending_turn_no_prompt_away(crowd, size, seconds, dropped):
    uploads = [crowd.join(31 * MIB) for _ in range(4)]
    for crowd.now in range(15):
        for upload in uploads:
            upload.take(66 << 10)
    crowd.send(size, seconds)
    assert len(crowd.dropped) == dropped
    assert crowd.budget.used <= memory.MAX_BUFFERED


def test_many_small_uploads_that_hold_on_give_way_to_a_larger_prompt(crowd):
    for _ in range(128):
        crowd.join(MIB)
    crowd.now = 5
    crowd.send(10 * MIB, 0.5)
    assert len(crowd.dropped) == 10


def test_the_one_that_has_had_most_gives_way_first(crowd):
    for crowd.now, size in (0, 8), (5, 50), (9, 70):
        crowd.join(size * MIB)
    crowd.now = 10
    crowd.join(1)
    assert crowd.dropped == [1]


def test_the_one_that_has_had_most_displaces_nobody(crowd):
    greedy = crowd.join(100 * MIB)
    crowd.join(28 * MIB)
    crowd.now = 1
    with pytest.raises(Refusal, match="too many"):
        greedy.take(1)
    assert not crowd.dropped


def test_a_request_that_waits_for_the_node_stays_and_nobody_goes_in_vain(crowd):
    crowd.join(120 * MIB, awaited=False)
    crowd.join(8 * MIB)
    crowd.now = 1
    with pytest.raises(Refusal, match="too many"):
        crowd.join(9 * MIB)
    assert not crowd.dropped


def test_a_request_that_owes_its_token_gives_way_first_and_displaces_none_that_paid(crowd):
    paid = crowd.join(127 * MIB)
    crowd.now = 100
    crowd.join(MIB, owes_token=True)
    with pytest.raises(Refusal, match="too many"):
        crowd.join(2 * MIB, owes_token=True)
    paid.take(1)
    assert crowd.dropped == [1]


@pytest.mark.parametrize("then", ["waits", "takes", "ends"])
async def test_a_displaced_upload_is_refused_whatever_it_does_next(crowd, then):
    async def upload():
        async with share.uploading():
            crowd.now = 1
            crowd.join(1)
            if then == "waits":
                await asyncio.Future()
            elif then == "takes":
                share.take(MIB)

    share = crowd.join(memory.MAX_BUFFERED, awaited=False)
    with pytest.raises(Refusal, match="too many"):
        await upload()
    await asyncio.sleep(0)  # No cancellation is left over.
    assert (crowd.dropped, crowd.budget.used) == ([], 1)


@pytest.mark.parametrize("declared", [False, True])
def test_under_lasting_overload_uploads_still_finish(crowd, declared):
    """Ten uploads of 32 MiB begin each second, and each takes two: far more than fits."""
    sent, served = {}, 0
    for step in range(200):
        crowd.now = step / 10
        sent[newcomer := crowd.join(0)] = 0
        if declared:
            newcomer.declared = 32 * MIB + memory.FREE
        for share in list(sent):
            try:
                share.take(32 * MIB // 20)
                sent[share] += 1
            except Refusal:
                sent[share] = None
            if sent[share] in (None, 20):
                served += sent.pop(share) == 20
                share.release()
    assert served >= 40


def test_a_brisk_upload_gives_way_only_to_a_prompt_that_is_sure_to_be_smaller(crowd):
    crowd.join(memory.MAX_BUFFERED)
    crowd.now = 0.5
    prompt = crowd.join(0)
    with pytest.raises(Refusal, match="too many"):
        prompt.take(MIB)
    prompt.declared = 2 * MIB
    prompt.take(MIB)
    assert crowd.dropped == [0]
