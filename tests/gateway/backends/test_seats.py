"""Leases and llama.cpp's slots, with the server's part played by a table."""

import asyncio
import json

import pytest

from underseal_core.protocol.cache import IDLE
from underseal_gateway.backends import leases, seats


class Rig(seats.Seats):
    def __init__(self):
        super().__init__("http://127.0.0.1:1", lambda: self.now)
        self.now, self.well = 0, True
        self.slots = [seats.Slot(0), seats.Slot(1)]
        self.held = {}
        self.leases = leases.Leases(lambda: self.now)

    async def _ask(self, method, path, body):
        if self.well:
            self.held.pop(json.loads(body)["id_slot"], None)
        return b"{}" if self.well else None

    async def turn(self, who=None, status=200):
        """Runs a prompt, and returns whose text it could have been compared with."""
        lease = who and self.leases.begin_turn(who.encode(), lambda: True)
        await self.wait(seat := self.take(lease, placeable=True))
        seen = self.held.get(seat.slot.number) if seat.warm else None
        if status == 200:
            self.held[seat.slot.number] = who or "plain"
        self.leave(seat, status, pooled=False)
        if lease:
            self.leases.end_turn(lease)
        self.now += 1
        return seen


@pytest.fixture
async def rig():
    return Rig()


async def test_a_lease_finds_its_own_text_and_nobody_elses(rig):
    order = ["a", "b", "a", None, "c", "b", "a", "c"]
    seen = [await rig.turn(who) for who in order]
    assert seen == [None, None, "a", None, None, None, "a", None]


async def test_a_refused_prompt_does_not_inherit_the_slot(rig):
    for who, status in (("a", 200), ("b", 200), ("c", 400)):
        await rig.turn(who, status)
    assert await rig.turn("c") is None


async def test_a_slot_that_could_not_be_erased_is_not_reused(rig):
    rig.held, rig.well = {0: "plain", 1: "plain"}, False
    assert [await rig.turn("a", 400), await rig.turn("a")] == [None, None]


async def test_only_a_live_lease_keeps_its_text(rig):
    await rig.turn("a")
    await rig.turn()
    await rig.erase()
    assert list(rig.held.values()) == ["a"]
    rig.now += IDLE
    rig.leases.expire()
    await rig.erase()
    assert not rig.held


async def test_nothing_is_kept_while_an_abandoned_prompt_may_still_arrive(rig):
    rig.slots.pop()
    await rig.turn(status=0)
    await rig.turn("a")
    rig.held[0] = "late"
    assert await rig.turn("a") is None
    rig.now += seats.SETTLE
    assert [await rig.turn("a"), await rig.turn("a")] == [None, "a"]


async def test_a_stray_waits_for_warm_prompts_and_ends_what_is_known(rig):
    await rig.turn("a")
    warm = rig.take(rig.leases.begin_turn(b"a", lambda: True), placeable=True)
    stray = rig.take(None, placeable=False)
    waiting = asyncio.create_task(rig.wait(stray))
    await asyncio.sleep(0)
    assert warm.warm
    assert not waiting.done()
    rig.leave(warm, 200, pooled=False)
    await waiting
    for _ in range(2):
        rig.held = {0: "stray", 1: "stray"}
        assert await rig.turn("a") is None


def test_a_lease_ends_with_its_key_and_when_the_table_is_full(monkeypatch):
    monkeypatch.setattr(leases, "MAX_LEASES", 2)
    table, keys = leases.Leases(), [True]
    first = table.begin_turn(b"a", lambda: bool(keys))
    salt = first.salt
    assert table.begin_turn(b"a", bool).salt == salt
    keys.clear()
    second = table.begin_turn(b"a", lambda: True)
    assert first.ended
    assert salt not in (first.salt, second.salt)
    for handle in (b"b", b"c"):
        table.begin_turn(handle, lambda: True)
    assert (second.ended, len(table)) == (True, 2)
