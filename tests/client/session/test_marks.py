"""What a host did to a client must say little about it later, when the host watches it retry."""

import time
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

import underseal
from support.service import CHAT, chat, meddling
from underseal._io.pool import HttpReply
from underseal._session import ahead
from underseal._session import relay as relays
from underseal._state.credit import StoredAccount
from underseal_core.choice import Credit
from underseal_core.ohttp import media
from underseal_sandbox import Sandbox


@pytest.mark.parametrize(
    ("chunked", "kind"), [(False, media.RESPONSE), (True, media.CHUNKED_RESPONSE)]
)
async def test_a_replys_delay_picks_one_of_three_waits(monkeypatch, chunked, kind):
    clock, waits = SimpleNamespace(now=0.0), {}

    async def send(*_):
        clock.now += delay
        return HttpReply(200, {b"content-type": kind.encode()}, AsyncMock(), AsyncMock())

    monkeypatch.setattr(relays, "time", SimpleNamespace(monotonic=lambda: clock.now))
    runtime = SimpleNamespace(send=send, background=lambda: None)
    relay = relays.Relay([relays.Route("http://relay.invalid", runtime)])
    for delay in (0.1, 0.9, 1.3, 1.7, 2.1, 2.5, 9.0):
        await relay.post("node-1", b"sealed", clock.now + 60, chunked=chunked)
        waits[delay] = relay.patience(chunked=chunked)
    assert waits == {0.1: 3, 0.9: 3, 1.3: 6, 1.7: 6, 2.1: 12, 2.5: 12, 9.0: 12}


def test_a_pause_that_is_over_does_not_show_in_the_challenges(monkeypatch):
    monkeypatch.setattr(ahead.Ahead, "used", lambda _: None)
    with Sandbox(nodes=3, relay_rate=0) as sandbox, meddling(sandbox, min_nodes=1) as relay:
        with underseal.Client(relay.service) as client:
            client.verify()  # Stores the roster.
        over = Credit(1, pause=10, since=int(time.time()) - 60)
        StoredAccount(sandbox.publisher.service().log, "stand-in").change(lambda _: over)
        relay.posts.clear()
        with underseal.Client(relay.service) as client:
            assert client.post(CHAT, json=chat()).status_code == 200
    assert len(relay.challenges) == 1
