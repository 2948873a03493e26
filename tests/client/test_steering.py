"""Relays that try to choose a user's node, or to speak for it."""

import asyncio
import contextlib
import itertools
from collections import Counter

import pytest
from aiohttp import web
from msgspec.structs import replace

import underseal
from support.service import CHAT, chat, key_problem, meddling, prompts
from underseal import nodes, session
from underseal_core.manifest import Node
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


def test_a_failed_challenge_is_redrawn_and_not_repeated_for_each_prompt(fleet):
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


@pytest.mark.parametrize("status", [502, 429])
def test_dropping_prompts_does_not_steer_even_an_app_that_retries(fleet, status):
    async def drop(post, request):
        return None if post.is_challenge or post.node == "node-1" else web.Response(status=status)

    with meddling(fleet, drop, min_nodes=2) as relay, underseal.Client(relay.service) as client:
        for sent in range(1, 61):
            with contextlib.suppress(underseal.RelayError):
                client.post(CHAT, json=chat())
            assert len(relay.sealed) == sent  # Never again, and never to another node.
        drawn = [post.node for post in relay.sealed]
        found_out = max(drawn.index("node-2"), drawn.index("node-3"))
        assert "node-1" not in drawn[found_out:]

        relay.meddle = None
        for _ in range(60):
            assert client.post(CHAT, json=chat()).status_code == 200
        assert {post.node for post in relay.sealed[60:]} == set(fleet.plan.nodes)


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
        down = web.Response(status=502, headers={"proxy-status": "r; error=connection_refused"})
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


def test_a_relay_that_dribbles_a_challenge_cannot_hang_the_client(shared, monkeypatch):
    async def dribble(post, request):
        response = web.StreamResponse(headers={"content-type": "message/ohttp-res"})
        await response.prepare(request)
        while True:
            await response.write(b"x")
            await asyncio.sleep(0.02)

    monkeypatch.setattr(nodes, "CHALLENGE_TIMEOUT", 0.3)
    with (
        meddling(shared, dribble) as relay,
        underseal.Client(relay.service) as client,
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
