"""Ordinary trouble must not pass for steering, or have a prompt run more often than is promised."""

import asyncio
import time
from functools import partial

import pytest
from aiohttp import web

import underseal
from support.service import CHAT, chat, edited_service, meddling, prompts, scripted_model
from underseal._session import ahead
from underseal._session.relay import RelayDown
from underseal._session.selection import Selection
from underseal._state.credit import StoredAccount
from underseal._state.token_source import TokenSource
from underseal_core.choice import Choice, Credit
from underseal_gateway.backends.slots import Busy, Slots
from underseal_sandbox import Sandbox


@pytest.fixture(scope="module")
def twelve():
    with Sandbox(nodes=12, relay_rate=0) as sandbox:
        yield sandbox


@pytest.fixture(autouse=True)
def nothing_ahead(monkeypatch):
    monkeypatch.setattr(ahead.Ahead, "used", lambda _: None)


def account(sandbox):
    return StoredAccount(sandbox.publisher.service().log, "stand-in")


def paused(sandbox):
    return account(sandbox).change(lambda known: known).pause


@pytest.mark.parametrize("at_once", [1, 10])
async def test_a_fleet_that_comes_back_from_an_outage_serves_at_once(twelve, at_once):
    async def down(post, request):
        return web.Response(status=502)

    with meddling(twelve, min_nodes=1) as relay:
        async with underseal.AsyncClient(relay.service) as client:
            await client.verify()
            relay.meddle = down
            for _ in range(3):
                calls = [client.post(CHAT, json=chat()) for _ in range(at_once)]
                errors = await asyncio.gather(*calls, return_exceptions=True)
                assert all(isinstance(error, underseal.RelayError) for error in errors)
            relay.meddle = None
            assert (await client.post(CHAT, json=chat())).status_code == 200
    assert not paused(twelve)


def test_timeouts_on_a_dead_link_start_no_pause(twelve):
    with meddling(twelve, min_nodes=1) as relay, underseal.Client(relay.service) as client:
        client.verify()
        account(twelve).change(lambda _: Credit(1, balance=3000))
        relay.meddle = lambda *_: asyncio.Future()
        for _ in range(6):
            with pytest.raises(underseal.Timeout):
                client.post(CHAT, json=chat(), timeout=0.1)
        relay.meddle = None
        assert client.post(CHAT, json=chat()).status_code == 200
    assert not paused(twelve)


def test_a_prompt_that_breaks_its_model_is_not_queued_at_each_busy_node(twelve, monkeypatch):
    joins, join, runs = [], Slots.join, []

    def busy_twice(slots, *, queue):
        joins.append(queue)
        if len(joins) <= 2:
            raise Busy(0)
        return join(slots, queue=queue)

    async def crash(request):
        runs.append(await request.read())
        return web.Response(status=302)

    monkeypatch.setattr(Slots, "join", busy_twice)
    with scripted_model(twelve, crash), underseal.Client(twelve.service) as client:
        assert client.post(CHAT, json=chat()).json()["error"]["code"] == "backend_failed"
    assert len([body for body in runs if body]) == 2


def test_a_relay_that_dies_with_the_prompt_delivered_costs_no_answer(twelve):
    async def die(post, request):
        if post.is_challenge:
            return None
        await relay.fetch(post)
        request.transport.abort()
        return web.Response()

    with meddling(twelve, die) as relay:
        service = edited_service(twelve, relay=[relay.url, twelve.plan.url("relay")], min_nodes=1)
        before = len(prompts(twelve))
        with underseal.Client(service) as client:
            assert client.post(CHAT, json=chat()).status_code == 200
    assert len(prompts(twelve)) - before == 2


def test_a_connection_that_is_reset_with_the_prompt_delivered_costs_no_answer(twelve):
    async def reset(post, request):
        if post.is_challenge or len(relay.sealed) > 1:
            return None
        await relay.fetch(post)
        request.transport.abort()
        return web.Response()

    with meddling(twelve, reset, min_nodes=1) as relay, underseal.Client(relay.service) as client:
        assert client.post(CHAT, json=chat()).status_code == 200
    assert [post.body == relay.sealed[0].body for post in relay.sealed] == [True, True, False]


def test_a_node_that_outlasts_a_short_timeout_is_challenged_again(twelve):
    async def hang(post, request):
        if not post.is_challenge:
            await asyncio.Future()

    with meddling(twelve, min_nodes=1) as relay, underseal.Client(relay.service) as client:
        client.verify()
        relay.meddle = hang
        with pytest.raises(underseal.Timeout):
            client.post(CHAT, json=chat(), timeout=1)
        relay.meddle, hung = None, relay.sealed[-1].node
        relay.posts.clear()
        while client.post(CHAT, json=chat()).headers["underseal-node"] != hung:
            pass
    assert [post.node for post in relay.challenges] == [hung]


@pytest.mark.parametrize("blocking", [True, False])
async def test_an_issuer_that_outlasts_the_timeout_costs_no_credit(monkeypatch, blocking):
    def late(*_):
        time.sleep(0.6)
        return "a token"

    monkeypatch.setattr(TokenSource, "take", late)
    with Sandbox(nodes=3, tokens=True) as sandbox, underseal.Client(sandbox.service) as client:
        async with underseal.AsyncClient(sandbox.service) as other:
            assert (client.verify() if blocking else await other.verify()).ok
            post = partial(asyncio.to_thread, client.post) if blocking else other.post
            with pytest.raises(underseal.Timeout):
                await post(CHAT, json=chat(), timeout=0.5)
        assert account(sandbox).change(lambda known: known) == Credit(1)


@pytest.fixture
def draws(monkeypatch):
    draw, made = Choice.draw, []
    monkeypatch.setattr(Choice, "draw", lambda *given: made.append(1) or draw(*given))
    return made


def test_a_kept_draw_outlasts_a_call_that_fails_before_using_it(twelve, draws, monkeypatch):
    async def turn_away(post, request):
        return web.Response(status=429, headers={"retry-after": "9999"})

    async def down(self):
        raise RelayDown("the relay does not answer")

    with meddling(twelve, min_nodes=1) as relay, underseal.Client(relay.service) as client:
        client.verify()
        relay.meddle = turn_away
        with pytest.raises(RelayDown):
            client.post(CHAT, json=chat())
        with monkeypatch.context() as patch:
            patch.setattr(Selection, "_look_first", down)
            with pytest.raises(RelayDown):
                client.post(CHAT, json=chat())
        relay.meddle = None
        assert client.post(CHAT, json=chat()).status_code == 200
    assert len(draws) == 1


def test_time_that_runs_out_at_the_token_keeps_the_draw(draws, monkeypatch):
    def late(*given):
        time.sleep(0.3)
        return take(*given)

    take = TokenSource.take
    with (
        Sandbox(nodes=3, tokens=True, relay_rate=0) as sandbox,
        underseal.Client(sandbox.service, api_key=sandbox.api_key) as client,
    ):
        client.verify()
        with monkeypatch.context() as patch:
            patch.setattr(TokenSource, "take", late)
            with pytest.raises(underseal.Timeout):
                client.post(CHAT, json=chat(), timeout=0.3)
        assert client.post(CHAT, json=chat()).status_code == 200
    assert len(draws) == 1
