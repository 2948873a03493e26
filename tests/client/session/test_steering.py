"""Relays that try to choose a user's node, or to speak for it."""

import asyncio
import contextlib
import itertools
import os
import time
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web
from msgspec.structs import replace

import underseal
from support import wire
from support.service import CHAT, chat, key_problem, meddling, prompts, sealed_reply
from underseal._session import selection, session, standing, verification
from underseal_core import cover
from underseal_core.errors import Refusal
from underseal_core.ohttp import media
from underseal_core.protocol.manifest import Node
from underseal_net import server
from underseal_sandbox import Sandbox


@pytest.fixture(scope="module")
def three_nodes():
    with Sandbox(nodes=3, relay_rate=0) as sandbox:
        yield sandbox


@pytest.fixture
def fleet(three_nodes):
    three_nodes.parties["model"].received.clear()
    return three_nodes


def refused(client, check):
    with pytest.raises(underseal.VerificationError) as caught:
        client.post(CHAT, json=chat())
    assert caught.value.check == check
    return str(caught.value)


@pytest.mark.parametrize("min_nodes", [1, 2])
def test_each_request_draws_uniformly_from_the_whole_roster(fleet, min_nodes):
    with (
        meddling(fleet, nodes=["node-1"], min_nodes=min_nodes) as relay,
        underseal.Client(relay.service) as client,
    ):
        for _ in range(240):
            client.post(CHAT, json=chat())
    drawn = [post.node for post in relay.sealed]
    # Each bound is more than five standard deviations out.
    assert sorted(Counter(drawn)) == fleet.plan.nodes
    assert all(40 < count < 120 for count in Counter(drawn).values())
    assert 40 < sum(a == b for a, b in itertools.pairwise(drawn)) < 120  # Not round robin.
    assert len(relay.challenges) == 3


def test_only_nodes_that_serve_the_model_are_drawn(fleet, monkeypatch):
    monkeypatch.setattr(fleet.parties["node-2"].backends, "models", tuple)
    with meddling(fleet) as relay, underseal.Client(relay.service) as client:
        for _ in range(30):
            client.post(CHAT, json=chat())
    assert {post.node for post in relay.sealed} == {"node-1", "node-3"}


async def fail_all_but_one(post, request):
    return None if post.node == "node-1" else web.Response(status=502)


async def map_all_to_one(post, request):
    return "node-1"


@pytest.mark.parametrize("meddle", [fail_all_but_one, map_all_to_one])
def test_a_relay_that_leaves_one_node_is_refused(fleet, meddle):
    with meddling(fleet, meddle, min_nodes=2) as relay, underseal.Client(relay.service) as client:
        assert "min_nodes is 2" in refused(client, "node")
        report = client.report()
    assert not any(node.ok for node in report.nodes)
    assert not relay.sealed


def test_a_failed_challenge_is_redrawn_and_not_repeated_for_each_prompt(fleet, monkeypatch):
    monkeypatch.setattr(standing, "BACK_OFF", 600)
    with meddling(fleet, fail_all_but_one) as relay, underseal.Client(relay.service) as client:
        for _ in range(20):
            assert client.post(CHAT, json=chat()).status_code == 200
        assert len(relay.challenges) <= 5
        assert [node.ok for node in client.verify().nodes] == [True, False, False]


def test_two_names_for_one_machine_count_once(sandbox):
    (real,) = sandbox.publisher.manifest().nodes
    sandbox.publisher.append(lambda m: replace(m, nodes=(real, Node("twin", real.hardware_id))))
    sandbox.publisher.cosign()
    sandbox.call(sandbox.parties["node-1"].log.refresh())
    with (
        meddling(sandbox, map_all_to_one, min_nodes=2) as relay,
        underseal.Client(relay.service) as client,
    ):
        assert "only 1 distinct" in refused(client, "node")
    assert {post.node for post in relay.challenges} == {"node-1", "twin"}


def test_failing_challenges_until_the_target_is_drawn_does_not_win_the_draw(fleet):
    async def hold_out(post, request):
        seen = "node-1" in {challenge.node for challenge in relay.challenges}
        return None if seen else web.Response(status=502)

    drawn = Counter()
    with meddling(fleet, hold_out, min_nodes=2) as relay:
        while drawn.total() < 30:
            relay.posts.clear()
            with underseal.Client(relay.service) as client, contextlib.suppress(underseal.Error):
                client.post(CHAT, json=chat())
            drawn.update(post.node for post in relay.sealed)
    assert 0 < drawn["node-1"] < 30


@pytest.mark.parametrize("how", ["refuse", "limit", "cut", "forge", "copy"])
def test_dropping_prompts_gets_an_app_that_retries_refused_not_steered(fleet, monkeypatch, how):
    async def drop(post, request):
        if post.is_challenge or post.node == "node-1":
            return None
        if how == "copy":  # The app then gets the node's sealed refusal of the second.
            await relay.fetch(post)
            return None
        if how == "cut":
            return sealed_reply((await relay.fetch(post))[:-17])
        return (
            key_problem() if how == "forge" else web.Response(status={"limit": 429}.get(how, 502))
        )

    monkeypatch.setattr(standing, "BACK_OFF", 600)
    with meddling(fleet, drop, min_nodes=2) as relay, underseal.Client(relay.service) as client:
        while not {"node-2", "node-3"} <= {post.node for post in relay.sealed}:
            sent = len(relay.sealed)
            with contextlib.suppress(underseal.RelayError, underseal.Truncated):
                assert client.post(CHAT, json=chat()).status_code == 200
            assert len(relay.sealed) == sent + 1  # Never again, and never to another node.
        assert "a prompt was dropped" in refused(client, "node")
        assert len(relay.sealed) == sent + 1

        relay.meddle = None
        monkeypatch.setattr(standing, "BACK_OFF", 0)
        assert client.post(CHAT, json=chat()).status_code == 200


def test_a_forged_stale_key_and_then_a_failed_challenge_count_as_a_drop(fleet, monkeypatch):
    async def forge(post, request):
        if not post.is_challenge:
            return key_problem()
        return web.Response(status=502) if relay.posts[-2:-1] == relay.sealed != [] else None

    monkeypatch.setattr(standing, "BACK_OFF", 600)
    with meddling(fleet, forge, min_nodes=3) as relay, underseal.Client(relay.service) as client:
        with pytest.raises(underseal.RelayError, match="502"):
            client.post(CHAT, json=chat())
        assert "a prompt was dropped" in refused(client, "node")


@pytest.mark.parametrize("giving_up", ["cancel", "close", "time out"])
@pytest.mark.parametrize("passed", [None, 0, 5000])
async def test_stalling_a_prompt_until_the_app_gives_up_counts_as_dropping_it(
    fleet, monkeypatch, passed, giving_up
):
    """The relay stalls before its head, after it, or after the answer has begun."""
    responses, stalling = [], []

    async def stall(post, request):
        if post.is_challenge:
            return None
        if passed is not None:
            start = (await relay.fetch(post))[:passed]
            response = web.StreamResponse(headers={"content-type": media.CHUNKED_RESPONSE})
            await response.prepare(request)
            await response.write(start)
        stalling.append(post)
        return await asyncio.Future()

    async def ask(timeout):
        async with client.stream("POST", CHAT, json=chat(stream=True), timeout=timeout) as response:
            responses.append(response)
            await response.aread()

    monkeypatch.setattr(standing, "STALLED", -1)
    monkeypatch.setattr(standing, "BACK_OFF", 600)
    monkeypatch.setattr(fleet.parties["model"], "delay", 0.05)
    with meddling(fleet, stall, min_nodes=3) as relay:
        async with underseal.AsyncClient(relay.service) as client:
            await client.verify()
            call = asyncio.create_task(ask(1.5 if giving_up == "time out" else None))
            if giving_up != "time out":
                await wire.until(lambda: stalling and (responses or not passed))
                await asyncio.sleep(0.05)
                if giving_up == "close" and responses:
                    await responses[0].aclose()
                call.cancel()
            await asyncio.gather(call, return_exceptions=True)
            with pytest.raises(underseal.VerificationError, match="dropped"):
                await client.post(CHAT, json=chat(), timeout=5)


async def test_forwarding_a_prompt_late_counts_if_the_app_then_gives_up(fleet, monkeypatch):
    async def delay(post, request):
        if not post.is_challenge:
            await asyncio.sleep(standing.STALLED + 1)

    monkeypatch.setattr(standing, "BACK_OFF", 600)
    monkeypatch.setattr(fleet.parties["model"], "delay", 600)
    with meddling(fleet, delay, min_nodes=3) as relay:
        async with underseal.AsyncClient(relay.service) as client:
            async with client.stream("POST", CHAT, json=chat(stream=True)):
                pass
            with pytest.raises(underseal.VerificationError, match="dropped"):
                await client.post(CHAT, json=chat(), timeout=5)


def test_a_cut_that_only_closing_finds_counts_as_a_drop(fleet, monkeypatch):
    async def cut(post, request):
        return None if post.is_challenge else sealed_reply((await relay.fetch(post))[:-17])

    monkeypatch.setattr(standing, "BACK_OFF", 600)
    with meddling(fleet, cut, min_nodes=3) as relay, underseal.Client(relay.service) as client:
        with pytest.raises(underseal.Truncated), client.stream("POST", CHAT, json=chat()):
            pass
        assert "a prompt was dropped" in refused(client, "node")


def test_a_prompt_that_never_left_is_no_drop(fleet):
    with meddling(fleet, min_nodes=3) as relay, underseal.Client(relay.service) as client:
        client.verify()
        with pytest.raises(underseal.Timeout, match="time ran out"):
            client.post(CHAT, json=chat(), timeout=0)
        assert client.post(CHAT, json=chat()).status_code == 200


def test_a_hung_node_is_tried_last_however_long_the_app_waited(fleet, monkeypatch):
    async def hung(self, name, deadline):
        clock.now = deadline + standing.BACK_OFF
        return verification.ChallengeResult(underseal.Timeout("hung"), None, 0, clock.now)

    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now, time=time.time)
    monkeypatch.setattr(verification, "time", clock)
    monkeypatch.setattr(selection, "time", clock)
    monkeypatch.setattr(standing, "time", clock)
    monkeypatch.setattr(verification.NodeCache, "_challenge", hung)
    with underseal.Client(fleet.service) as client:
        with pytest.raises(underseal.Timeout):
            client.post(CHAT, json=chat(), timeout=standing.BACK_OFF)
        assert len(client._sessions.current()._selector._untried(None, [])) == 2


async def test_a_silent_model_is_not_held_against_its_node(fleet, monkeypatch):
    monkeypatch.setattr(standing, "STALLED", 30)
    with meddling(fleet, min_nodes=3) as relay:
        async with underseal.AsyncClient(relay.service) as client:
            with monkeypatch.context() as patch:
                patch.setattr(fleet.parties["model"], "delay", 600)
                async with client.stream("POST", CHAT, json=chat(stream=True)) as response:
                    with pytest.raises(TimeoutError):
                        await asyncio.wait_for(response.aread(), 0.2)
            assert (await client.post(CHAT, json=chat())).status_code == 200


def test_lag_is_waiting_that_no_frames_account_for(monkeypatch):
    def after(*steps, sent=0):
        behind = standing.Lag(sent)
        for seconds, frames in steps:
            behind.wait()
            clock.now += seconds
            behind.got(frames * cover.FRAME)
            clock.now += 60  # The app's own time.
        return behind.stalled

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(standing, "time", clock)
    assert not after(*[(cover.TICK, 1)] * 1000)
    assert not after((5, 125))
    assert after(*[(0.5, 1)] * 3)
    assert after((0, 1000), (1.5, 1))
    assert not after((8, 0), sent=1 << 20)
    assert after((8, 0), (1.5, 0), sent=1 << 20)


async def test_a_bad_tls_record_is_a_typed_error_and_a_drop(fleet, monkeypatch):
    async def garble(post, request):
        if not post.is_challenge:
            os.write(request.transport.get_extra_info("socket").fileno(), b"\x17\3\3\0\x20" * 9)
            await asyncio.Future()

    monkeypatch.setattr(standing, "BACK_OFF", 600)
    with meddling(fleet, garble, wire.identity().server, min_nodes=3) as relay:
        async with underseal.AsyncClient(relay.service, tls=wire.identity().client) as client:
            with pytest.raises(underseal.RelayError, match="cut"):
                await client.post(CHAT, json=chat())
            with pytest.raises(underseal.VerificationError, match="dropped"):
                await client.post(CHAT, json=chat())


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("claim", ["stale key", "node down"])
def test_a_forged_error_does_not_get_the_prompt_run_twice(fleet, claim, rotated):
    async def forge(post, request):
        if post.is_challenge:
            return None
        await relay.fetch(post)
        if rotated:  # The old key is on its way out, but still opens requests.
            keys = fleet.parties[post.node].keys
            keys.live[0].born -= 1800
            keys.age()
        down = server.problem(Refusal(502, "gateway_unreachable", ""))
        return key_problem() if claim == "stale key" else down

    with (
        meddling(fleet, forge) as relay,
        underseal.Client(relay.service) as client,
        pytest.raises(underseal.RelayError, match="unauthenticated"),
    ):
        client.post(CHAT, json=chat())
    assert len(relay.sealed) == len(prompts(fleet)) == 1


def test_a_resend_goes_to_the_same_node_and_happens_once(fleet):
    async def keys_keep_changing(post, request):
        if not post.is_challenge:
            fleet.parties[post.node].keys.replace()

    with (
        meddling(fleet, keys_keep_changing) as relay,
        underseal.Client(relay.service) as client,
        pytest.raises(underseal.RelayError, match="does not hold the key"),
    ):
        client.post(CHAT, json=chat())
    first, second = relay.sealed
    assert first.node == second.node
    assert not prompts(fleet)


def test_another_nodes_evidence_does_not_pass_for_a_key_change(fleet):
    async def swap(post, request):
        if not post.is_challenge:
            return key_problem()
        return min(set(fleet.plan.nodes) - {post.node}) if relay.sealed else None

    with meddling(fleet, swap) as relay, underseal.Client(relay.service) as client:
        refused(client, "node")
    assert len(relay.sealed) == 1


@pytest.mark.parametrize("status", [200, 302, 429, 503])
def test_a_clear_answer_names_the_hop_and_none_of_it_is_shown(fleet, status):
    async def speak(post, request):
        headers = {"location": fleet.plan.url("relay")}
        answer = web.json_response({"say": "marmalade"}, status=status, headers=headers)
        return None if post.is_challenge else answer

    with (
        meddling(fleet, speak) as relay,
        underseal.Client(relay.service) as client,
        pytest.raises(underseal.RelayError, match=f"relay answered {status}.*unauth") as caught,
    ):
        client.post(CHAT, json=chat(), follow_redirects=True)
    assert caught.value.status == status
    assert "marmalade" not in str(caught.value)


async def dribble_a_body(post, request):
    response = web.StreamResponse(headers={"content-type": post.headers["content-type"][:-1] + "s"})
    await response.prepare(request)
    while True:
        await response.write(b"\x60")
        await asyncio.sleep(0.2)


async def dribble_heads(post, request):
    while True:
        request.transport.write(b"HTTP/1.1 102 Processing\r\n\r\n")
        await asyncio.sleep(0.02)


@pytest.mark.parametrize("verified", [False, True])
@pytest.mark.parametrize("dribble", [dribble_a_body, dribble_heads])
async def test_a_relay_that_dribbles_cannot_outlast_the_apps_timeout(shared, dribble, verified):
    with meddling(shared) as relay, underseal.Client(relay.service) as blocking:
        async with underseal.AsyncClient(relay.service) as client:
            if verified:
                blocking.verify()
                await client.verify()
            relay.meddle = dribble
            with pytest.raises(underseal.Timeout):
                await client.post(CHAT, json=chat(), timeout=0.3)
            with pytest.raises(httpx.TimeoutException):  # An app's old handler fits too.
                blocking.post(CHAT, json=chat(), timeout=0.3)


def test_a_challenge_has_a_deadline_of_its_own(shared, monkeypatch):
    monkeypatch.setattr(verification, "CHALLENGE_TIMEOUT", 0.3)
    with (
        meddling(shared, dribble_heads) as relay,
        underseal.Client(relay.service, timeout=None) as client,
        pytest.raises(underseal.Timeout),
    ):
        client.post(CHAT, json=chat())


def test_a_dead_node_costs_one_typed_error_and_then_the_other_serves(monkeypatch):
    monkeypatch.setattr(session, "RESTART_WAIT", 0.3)
    with Sandbox(nodes=2) as sandbox, underseal.Client(sandbox.service) as client:
        client.verify()
        sandbox.stop("node-2")
        errors = []
        for _ in range(40):
            try:
                assert client.post(CHAT, json=chat()).status_code == 200
            except underseal.RelayError as error:
                errors.append(str(error))
        assert len(errors) == 1
        assert "the node is down" in errors[0]
