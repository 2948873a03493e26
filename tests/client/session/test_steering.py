"""Relays that try to choose a user's node, or to speak for it."""

import asyncio
import contextlib
import itertools
import json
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
from support.service import (
    CHAT,
    chat,
    key_problem,
    meddling,
    prompts,
    refresh_logs,
    scripted_model,
    sealed_reply,
)
from underseal._session import challenge, delivery, kept, lag, roster, selection, verification
from underseal._state.credit import StoredAccount
from underseal_core import cover, minimal
from underseal_core.choice import Credit, Ending
from underseal_core.errors import Refusal
from underseal_core.ohttp import media
from underseal_core.protocol.manifest import Node
from underseal_net import server
from underseal_sandbox import Sandbox, prepare


@pytest.fixture(scope="module")
def three_nodes():
    with Sandbox(nodes=3, relay_rate=0) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def twelve():
    with Sandbox(nodes=12, relay_rate=0) as sandbox:
        yield sandbox


@pytest.fixture
def fleet(three_nodes):
    three_nodes.parties["model"].received.clear()
    return three_nodes


FULL = Credit(1).balance


def credit(sandbox, model="stand-in"):
    return StoredAccount(sandbox.publisher.service().log, model).change(lambda known: known).balance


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
    assert len(relay.challenges) <= 6  # A prompt may overtake the warm-up.
    assert credit(fleet) == FULL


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
        assert "only 1 distinct" in client.report().nodes[1].checks[-1].detail
    assert not relay.sealed


@pytest.mark.parametrize(
    ("how", "restarting"),
    [
        *((how, False) for how in ("challenge", "refuse", "hang up", "forge", "cut", "copy")),
        ("refuse", True),
    ],
)
def test_a_relay_that_carries_prompts_to_one_node_of_twelve_is_named(twelve, how, restarting):
    async def drop(post, request):
        if post.node == "node-1" or (post.is_challenge and how != "challenge"):
            return None
        if how == "copy":  # The client then gets the node's sealed refusal of the second.
            await relay.fetch(post)
            return None
        if how == "cut":
            return sealed_reply((await relay.fetch(post))[:-17])
        if how == "hang up":
            request.transport.abort()
        return key_problem() if how == "forge" else web.Response(status=502)

    errors, most = [], 150  # Lucky draws earn credit, and so put the refusal off.
    with meddling(twelve, drop, min_nodes=1) as relay, contextlib.ExitStack() as stack:
        client = stack.enter_context(underseal.Client(relay.service))
        for _ in range(most):
            try:
                client.post(CHAT, json=chat())
            except underseal.Error as error:
                errors.append(str(error))
                if "steering" in errors[-1]:
                    break
            if restarting:
                client.close()
                client = stack.enter_context(underseal.Client(relay.service))
    assert "could be steering" in errors[-1]
    assert sum(post.node == "node-1" for post in relay.sealed) <= (3 * most + 18) / 12


def test_failing_challenges_until_the_target_is_drawn_does_not_win_the_draw(twelve):
    async def hold_out(post, request):
        seen = "node-1" in {challenge.node for challenge in relay.challenges}
        return None if seen else web.Response(status=502)

    won = 0
    with meddling(twelve, hold_out) as relay:
        for _ in range(12):
            relay.posts.clear()
            with underseal.Client(relay.service) as client, contextlib.suppress(underseal.Error):
                won += client.post(CHAT, json=chat()).headers["underseal-node"] == "node-1"
    assert won < 12


def test_saying_429_to_the_others_wins_no_new_draw(twelve):
    async def limit(post, request):
        return None if post.is_challenge else web.Response(status=429, headers={"retry-after": "9"})

    with meddling(twelve, limit) as relay, underseal.Client(relay.service, timeout=5) as client:
        for _ in range(25):
            with pytest.raises(underseal.RelayError, match="429"):
                client.post(CHAT, json=chat())
    assert len({post.node for post in relay.sealed}) == 1
    assert credit(twelve) == FULL


async def refuse_prompts(post, request):
    return None if post.is_challenge else web.Response(status=415)


def test_an_app_that_gives_up_during_a_429_and_tries_again_keeps_its_draw(twelve):
    async def limit(post, request):
        return None if post.is_challenge else web.Response(status=429, headers={"retry-after": "9"})

    async def give_up_often():
        async with underseal.AsyncClient(relay.service) as client:
            for sent in range(8):
                call = asyncio.create_task(client.post(CHAT, json=chat()))
                while len(relay.sealed) == sent:
                    await asyncio.sleep(0.005)
                await asyncio.sleep(0.02)
                call.cancel()
                await asyncio.wait([call])

    with meddling(twelve, limit) as relay:
        asyncio.run(give_up_often())
    assert len({post.node for post in relay.sealed}) == 1


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_call_that_ends_while_frames_flow_keeps_no_draw(fleet, monkeypatch, cancelled):
    async def hang(request):
        asked.append(request)
        await asyncio.Future()

    async def give_up():
        async with underseal.AsyncClient(fleet.service, timeout=30) as client:
            await client.verify()
            call = asyncio.create_task(client.post(CHAT, json=chat(), timeout=1.5))
            while cancelled and not asked:
                await asyncio.sleep(0.01)
            await asyncio.wait([call], timeout=0.6 if cancelled else None)
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)

    asked, put = [], []
    monkeypatch.setattr(kept.KeptDraws, "put", lambda *given: put.append(given))
    with scripted_model(fleet, hang):
        asyncio.run(give_up())
    assert (len(asked), put, credit(fleet)) == (1, [], FULL)


def test_a_relay_that_lets_frames_flow_only_at_the_end_wins_no_new_draw(fleet, monkeypatch):
    async def hang(request):
        await asyncio.Future()

    async def late(post, request):
        if not post.is_challenge and len(relay.sealed) == 1:
            return web.Response(status=429, headers={"retry-after": "1"})
        return None

    put = []
    monkeypatch.setattr(kept.KeptDraws, "put", lambda *given: put.append(given))
    with (
        scripted_model(fleet, hang),
        meddling(fleet, late) as relay,
        underseal.Client(relay.service) as client,
        pytest.raises(underseal.Error),
    ):
        client.post(CHAT, json=chat(), timeout=1.8)
    assert len(put) == 1


def test_a_full_table_forgets_only_its_oldest_draw(twelve, monkeypatch):
    monkeypatch.setattr(kept, "MAX_KEPT", 8)
    with meddling(twelve, refuse_prompts) as relay, underseal.Client(relay.service) as client:
        for number in [*range(9), *range(1, 9)]:
            with pytest.raises(underseal.RelayError):
                client.post(CHAT, json=chat(str(number)))
    drawn = [post.node for post in relay.sealed]
    assert drawn[1:9] == drawn[9:]


def test_equal_prompts_side_by_side_each_keep_a_draw():
    draws = kept.KeptDraws()
    call = minimal.parse("POST", CHAT, [], json.dumps(chat()).encode())
    for name in "ab":
        draws.put(call, kept.Kept(name, 0, None))
    assert [draws.take(call) for _ in range(3)] == [("b", 0, None), ("a", 0, None), None]


def test_a_form_keeps_its_draw_whatever_its_boundary():
    def form(boundary):
        part = 'Content-Disposition: form-data; name="model"\r\n\r\nm'
        body = f"--{boundary}\r\n{part}\r\n--{boundary}--"
        fields = [("content-type", f"multipart/form-data; boundary={boundary}")]
        return minimal.parse("POST", "/v1/audio/transcriptions", fields, body.encode())

    draws = kept.KeptDraws()
    draws.put(form("a"), kept.Kept("n", 0, None))
    assert draws.take(form("bb")) == ("n", 0, None)


def test_a_call_is_hashed_only_while_a_draw_of_its_size_is_kept(monkeypatch):
    draws, hashed, identity = kept.KeptDraws(), [], kept._identity
    a, b, longer = (
        minimal.parse("POST", CHAT, [], json.dumps(chat(text)).encode())
        for text in ("a", "b", "cc")
    )
    draws.put(a, kept.Kept("n", 0, None))
    monkeypatch.setattr(kept, "_identity", lambda call: hashed.append(call) or identity(call))
    assert [draws.take(call) for call in (longer, b, a, b)] == [None, None, ("n", 0, None), None]
    assert hashed == [b, a]


@pytest.mark.parametrize("min_nodes", [1, 2])
def test_a_new_process_does_not_show_that_its_credit_is_low(twelve, min_nodes):
    with meddling(twelve, min_nodes=min_nodes) as relay:
        for _ in range(2):
            relay.posts.clear()
            with underseal.Client(relay.service) as client:
                client.post(CHAT, json=chat())
            account = StoredAccount(twelve.publisher.service().log, "stand-in")
            account.change(lambda known: replace(known, balance=5000))
    assert [post.is_challenge for post in relay.posts].index(False) == min_nodes


def test_a_prompt_that_is_sent_again_earns_no_more(twelve):
    async def refuse_once(post, request):
        return await refuse_prompts(post, request) if len(relay.sealed) == 1 else None

    account = StoredAccount(twelve.publisher.service().log, "stand-in")
    account.change(lambda known: known.plus(-8000))
    with (
        meddling(twelve, refuse_once, min_nodes=1) as relay,
        underseal.Client(relay.service) as client,
    ):
        with pytest.raises(underseal.RelayError):
            client.post(CHAT, json=chat())
        client.post(CHAT, json=chat())
    assert credit(twelve) == FULL - 8000 + 3000 - 1000


def test_a_host_that_cuts_its_answers_is_set_aside(fleet, monkeypatch):
    async def cut(post, request):
        if post.node == "node-1" and not post.is_challenge:
            return sealed_reply((await relay.fetch(post))[:-17])
        return None

    monkeypatch.setattr("underseal_core.choice.fleet.FIRST_BACK_OFF", 300)
    with meddling(fleet, cut, min_nodes=2) as relay, underseal.Client(relay.service) as client:
        for _ in range(40):
            with contextlib.suppress(underseal.Truncated):
                client.post(CHAT, json=chat())
    assert [post.node for post in relay.sealed].count("node-1") == 1


@pytest.mark.parametrize(("failed", "aside"), [("a2", {0}), ("b", {1})])
def test_a_loss_sets_a_machine_aside_unless_another_failed_first(failed, aside):
    verifier = SimpleNamespace(cache=SimpleNamespace(service=SimpleNamespace(min_nodes=1)))
    chosen = selection.Selection(roster.Roster(None, 1, False), verifier, "m", 0)
    chosen._candidates = candidates = roster.Candidates([("a1", "a2"), ("b",), ("c",)], 1)
    chosen.failed(failed, None)
    chosen.drawn = "a1"
    chosen.end(Ending.LOST)
    assert set(candidates.fleet.failed) == aside


def test_a_challenge_clears_a_machine_only_once_until_it_answers():
    shared, candidates = roster.Roster(None, 2, False), roster.Candidates([("a",), ("b",)], 2)

    def comes_back():
        shared.fail(candidates, 0, absent=True)
        shared.passed(candidates, 0)
        return 0 not in candidates.fleet.failed

    assert [comes_back(), comes_back()] == [True, False]
    candidates.answered(0)
    assert comes_back()


def test_the_node_that_gave_the_models_is_no_likelier_to_get_the_prompt(twelve):
    with meddling(twelve, min_nodes=1) as relay:
        hits = 0
        for _ in range(8):
            relay.posts.clear()
            with underseal.Client(relay.service) as client:
                client.get("/v1/models")
                hits += (
                    client.post(CHAT, json=chat()).headers["underseal-node"] == relay.posts[0].node
                )
    assert hits < 7


@pytest.mark.parametrize("claim", ["stale key", "node down"])
def test_a_forged_error_does_not_get_the_prompt_run_twice_on_a_lone_node(sandbox, claim):
    async def forge(post, request):
        if post.is_challenge:
            return None
        await relay.fetch(post)
        keys = sandbox.parties[post.node].keys
        keys.live[0].born -= 1800  # The old key is on its way out, but still opens requests.
        keys.age()
        down = server.problem(Refusal(502, "gateway_unreachable", ""))
        return key_problem() if claim == "stale key" else down

    with (
        meddling(sandbox, forge) as relay,
        underseal.Client(relay.service) as client,
        pytest.raises(underseal.RelayError, match="unauthenticated"),
    ):
        client.post(CHAT, json=chat())
    assert len(relay.sealed) == len(prompts(sandbox)) == 1


def test_a_stale_key_keeps_the_draw_once(fleet):
    async def change_keys(post, request):
        if not post.is_challenge and len(relay.sealed) <= 2:
            fleet.parties[post.node].keys.replace()

    with meddling(fleet, change_keys) as relay, underseal.Client(relay.service) as client:
        assert client.post(CHAT, json=chat()).status_code == 200
    first, second, third = relay.sealed
    assert first.node == second.node != third.node
    assert len(prompts(fleet)) == 1


async def test_a_bad_tls_record_is_a_typed_error_and_is_paid_for(fleet):
    async def garble(post, request):
        if not post.is_challenge:
            os.write(request.transport.get_extra_info("socket").fileno(), b"\x17\3\3\0\x20" * 9)
            await asyncio.Future()

    with meddling(fleet, garble, wire.identity().server, min_nodes=1) as relay:
        async with underseal.AsyncClient(relay.service, tls=wire.identity().client) as client:
            with pytest.raises(underseal.RelayError, match="cut"):
                await client.post(CHAT, json=chat())
    assert credit(fleet) < FULL


@pytest.mark.parametrize("giving_up", ["cancel", "close", "time out"])
@pytest.mark.parametrize("passed", [None, 0, 800])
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

    monkeypatch.setattr(lag, "STALLED", -1)
    monkeypatch.setattr(fleet.parties["model"], "delay", 0.05)
    with meddling(fleet, stall, min_nodes=3) as relay:
        async with underseal.AsyncClient(relay.service) as client:
            relay.meddle = None
            await client.verify()
            relay.meddle = stall
            call = asyncio.create_task(ask(1.5 if giving_up == "time out" else None))
            if giving_up != "time out":
                await wire.until(lambda: stalling and (responses or not passed))
                await asyncio.sleep(0.05)
                if giving_up == "close" and responses:
                    await responses[0].aclose()
                call.cancel()
            await asyncio.gather(call, return_exceptions=True)
            assert credit(fleet) < FULL


async def test_forwarding_a_prompt_late_counts_if_the_app_then_gives_up(fleet, monkeypatch):
    async def delay(post, request):
        if not post.is_challenge:
            await asyncio.sleep(lag.STALLED + 1)

    monkeypatch.setattr(fleet.parties["model"], "delay", 600)
    with meddling(fleet, delay, min_nodes=3) as relay:
        async with underseal.AsyncClient(relay.service) as client:
            async with client.stream("POST", CHAT, json=chat(stream=True)):
                pass
            assert credit(fleet) < FULL


def test_a_cut_that_only_closing_finds_counts_as_a_drop(fleet, monkeypatch):
    async def cut(post, request):
        return None if post.is_challenge else sealed_reply((await relay.fetch(post))[:-17])

    with (
        meddling(fleet, cut, min_nodes=3) as relay,
        underseal.Client(relay.service) as client,
        client.stream("POST", CHAT, json=chat()),
    ):
        pass
    assert credit(fleet) < FULL


def test_a_request_that_the_table_refuses_is_held_against_nobody(fleet):
    with underseal.Client(fleet.service) as client:
        refusals = [client.post(CHAT, json=chat(temperature="hot")) for _ in range(20)]
        assert {response.status_code for response in refusals} == {400}
        assert credit(fleet) == FULL


def test_an_error_that_nobody_foresaw_counts_as_a_drop(fleet, monkeypatch):
    monkeypatch.setattr(lag, "STALLED", 600)
    with underseal.Client(fleet.service) as client:
        client.verify()
        monkeypatch.setattr(delivery, "SealedResponse", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            client.post(CHAT, json=chat())
    assert credit(fleet) < FULL


def test_a_prompt_that_never_left_is_no_drop(fleet):
    with meddling(fleet, min_nodes=3) as relay, underseal.Client(relay.service) as client:
        client.verify()
        with pytest.raises(underseal.Timeout, match="time ran out"):
            client.post(CHAT, json=chat(), timeout=0)
        assert credit(fleet) == FULL
        assert client.post(CHAT, json=chat()).status_code == 200


async def test_a_silent_model_is_not_held_against_its_node(fleet, monkeypatch):
    monkeypatch.setattr(lag, "STALLED", 30)
    with meddling(fleet, min_nodes=3) as relay:
        async with underseal.AsyncClient(relay.service) as client:
            with monkeypatch.context() as patch:
                patch.setattr(fleet.parties["model"], "delay", 600)
                async with client.stream("POST", CHAT, json=chat(stream=True)) as response:
                    with pytest.raises(TimeoutError):
                        await asyncio.wait_for(response.aread(), 0.2)
            assert credit(fleet) == FULL
            assert (await client.post(CHAT, json=chat())).status_code == 200


def test_lag_is_waiting_that_no_frames_account_for(monkeypatch):
    def after(*steps, sent=0, mode=cover.Mode.STREAM):
        behind = lag.Lag(sent, mode)
        for seconds, frames in steps:
            behind.wait()
            clock.now += seconds
            behind.got(frames * cover.FRAME)
            clock.now += 60  # The app's own time.
        return behind.stalled

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(lag, "time", clock)
    assert not after(*[(cover.TICK, 1)] * 1000)
    assert not after((5, 125))
    assert not after(*[(1, 1)] * 100, (1.5, 0), mode=cover.Mode.HOLD)
    assert after(*[(3, 1)] * 3, mode=cover.Mode.HOLD)
    assert after(*[(0.5, 1)] * 3)
    assert after((0, 1000), (1.5, 1))
    assert not after((8, 0), sent=1 << 20)
    assert after((8, 0), (1.5, 0), sent=1 << 20)


@pytest.mark.parametrize("status", [200, 302, 429, 503])
def test_a_clear_answer_names_the_hop_and_none_of_it_is_shown(fleet, status):
    async def speak(post, request):
        headers = {"location": fleet.plan.url("relay"), "retry-after": "9999"}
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


def test_one_models_answers_do_not_pay_for_steering_anothers_prompts(monkeypatch):
    async def steer(post, request):
        return None if post.is_challenge else await fail_all_but_one(post, request)

    one = prepare._models
    monkeypatch.setattr(
        prepare, "_models", lambda plan: (*one(plan), replace(*one(plan), name="rare"))
    )
    with (
        Sandbox(nodes=12, relay_rate=0) as sandbox,
        meddling(sandbox, min_nodes=1) as relay,
        underseal.Client(relay.service) as client,
    ):

        def steer_one_in_five():
            for _ in range(40):
                relay.meddle = steer
                client.post(CHAT, json=chat(model="rare"))
                relay.meddle = None
                for _ in range(4):
                    client.post(CHAT, json=chat())
                assert credit(sandbox) == FULL

        with pytest.raises(underseal.VerificationError, match="steering"):
            steer_one_in_five()
        relay.meddle = None
        assert client.post(CHAT, json=chat()).status_code == 200


def test_evidence_that_is_about_to_expire_counts_towards_min_nodes(fleet, monkeypatch):
    def expiring(*given):
        node = admit(*given)
        node.expires = int(time.time()) + 5
        return node

    admit = challenge.admit
    monkeypatch.setattr(challenge, "admit", expiring)
    with meddling(fleet, min_nodes=2) as relay, underseal.Client(relay.service) as client:
        assert client.post(CHAT, json=chat(), timeout=20).status_code == 200
    with (
        meddling(fleet, min_nodes=4) as relay,
        underseal.Client(relay.service) as client,
        pytest.raises(underseal.VerificationError, match="node"),
    ):
        client.post(CHAT, json=chat(), timeout=20)


def publish(sandbox, nodes):
    sandbox.publisher.append(lambda manifest: replace(manifest, nodes=tuple(nodes)))
    sandbox.publisher.cosign()
    refresh_logs(sandbox)


def test_a_stored_roster_does_not_decide_the_draws_once_a_newer_is_seen(fleet):
    async def batch():
        async with underseal.AsyncClient(fleet.service) as client:
            return await asyncio.gather(*(client.post(CHAT, json=chat()) for _ in range(30)))

    every = fleet.publisher.manifest().nodes
    publish(fleet, every[:1])
    try:
        with underseal.Client(fleet.service) as client:
            client.post(CHAT, json=chat()).raise_for_status()
    finally:
        publish(fleet, every)
    assert len({answer.headers["underseal-node"] for answer in asyncio.run(batch())}) > 1
    assert credit(fleet) == FULL


def test_nor_do_the_draws_that_were_kept_from_it(fleet):
    async def overloaded(post, request):
        return web.Response(status=429, headers={"retry-after": "9999"})

    every = fleet.publisher.manifest().nodes
    publish(fleet, every[:1])
    try:
        with underseal.Client(fleet.service) as client:
            client.verify()
    finally:
        publish(fleet, every)
    with meddling(fleet, overloaded) as relay, underseal.Client(relay.service) as client:
        for number in range(30):
            with pytest.raises(underseal.RelayError):
                client.post(CHAT, json=chat(str(number)))
        relay.meddle = None
        for number in range(30):
            client.post(CHAT, json=chat(str(number))).raise_for_status()
    assert Counter(post.node for post in relay.sealed)[every[0].name] < 25


@pytest.mark.parametrize("last", [4, 6])
def test_a_batch_loses_nothing_to_a_machine_that_was_replaced(twelve, last):
    async def gone(post, request):
        return web.Response(status=404) if post.node == every[0].name else None

    async def batch():
        async with underseal.AsyncClient(relay.service) as client:
            await asyncio.gather(*(client.post(CHAT, json=chat()) for _ in range(100)))

    every = twelve.publisher.manifest().nodes
    try:
        publish(twelve, every[:3])
        with underseal.Client(twelve.service) as client:
            client.verify()
        publish(twelve, every[1:last])
        with meddling(twelve, gone) as relay:
            asyncio.run(batch())
    finally:
        publish(twelve, every)
    assert credit(twelve) == FULL


def test_a_draw_that_is_carried_to_a_larger_roster_is_uniform_there(monkeypatch):
    def among(*groups):
        return roster.Candidates([tuple(names) for names in groups], 1)

    old, new, found = among(*"abc"), among(*"abcde"), Counter()
    for name, at in itertools.product("abc", range(5)):
        monkeypatch.setattr(roster.secrets, "randbelow", lambda _, at=at: at)
        found[new.carried(name, old)] += 1
    assert found == dict.fromkeys("abcde", 3)
    monkeypatch.setattr(roster.secrets, "randbelow", lambda _: 0)
    assert [among("ab", "c").carried("a", old), new.carried("a", among("a"))] == [None, None]


def test_a_stored_roster_does_not_count_one_machine_as_two():
    async def route(post, request):
        return "node-1"

    with Sandbox(relay_rate=0) as sandbox, meddling(sandbox, route, min_nodes=2) as relay:
        (real,) = sandbox.publisher.manifest().nodes
        for second in ("ab" * 16, real.hardware_id):
            publish(sandbox, (real, Node("b", second)))
            with (
                underseal.Client(relay.service) as client,
                pytest.raises(underseal.VerificationError),
            ):
                client.post(CHAT, json=chat())
    assert not relay.sealed
