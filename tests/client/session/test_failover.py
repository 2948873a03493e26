"""Nodes, models and relays that fail, and what the app sees of it."""

import asyncio
import gc
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from math import inf

import pytest
from aiohttp import web

import underseal
from support import wire
from support.service import (
    CHAT,
    chat,
    edited_service,
    meddling,
    prompts,
    scripted_model,
    serving,
    wait_until,
)
from underseal._session import ahead
from underseal._session import relay as relays
from underseal_core.ohttp import media
from underseal_sandbox import Sandbox


@pytest.fixture(scope="module")
def three():
    with Sandbox(nodes=3, relay_rate=0) as sandbox:
        yield sandbox


@pytest.fixture
def credit_file(tmp_path):
    return lambda: list(tmp_path.glob("state/credit/*.state"))


@pytest.fixture
def impatient(monkeypatch):
    """Shortens the limit on silence. A scripted delay can pass it, but a busy machine cannot.

    `delay(relay, node)` gives the seconds for which the test holds up a post.
    """

    def shorten(hung, delay):
        async def send(self, relay, node, headers, body, deadline):
            held = delay(relay, node)
            if not held or deadline > time.monotonic() + held:
                deadline += 60
            return await real(self, relay, node, headers, body, deadline)

        real = relays.Relay._send
        monkeypatch.setattr(relays.Relay, "_send", send)
        monkeypatch.setattr(relays, "HUNG", hung)

    return shorten


def threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("underseal-")]


def answers(client, count):
    responses = [client.post(CHAT, json=chat()) for _ in range(count)]
    assert {response.status_code for response in responses} == {200}
    return Counter(response.headers["underseal-node"] for response in responses)


def model_that(reply):
    seen = []

    async def handle(request):
        if request.method == "GET":
            return web.json_response({"data": [{"id": "stand-in"}]})
        seen.append(await request.read())
        return reply(request, len(seen))

    return handle, seen


def test_a_rolling_restart_loses_nothing(three):
    with meddling(three, min_nodes=2) as relay, underseal.Client(relay.service) as client:
        for name in three.plan.nodes:
            three.stop(name)
            assert name not in answers(client, 8)
            three.start(name)


def test_a_restarted_node_is_soon_drawn_again_if_none_is_to_spare(three, monkeypatch):
    monkeypatch.setattr(ahead, "MEAN_LOOK", 0.01)
    monkeypatch.setattr("underseal_core.choice.fleet.Fleet.restore_due", lambda *_: None)
    with meddling(three, min_nodes=2) as relay, underseal.Client(relay.service) as client:
        wait_until(lambda: "node-2" in answers(client, 1))
        three.stop("node-2")
        relay.posts.clear()
        wait_until(lambda: answers(client, 1) and "node-2" in {post.node for post in relay.posts})
        three.start("node-2")
        wait_until(lambda: "node-2" in answers(client, 1))


@pytest.mark.parametrize("what", ["challenge", "prompt"])
def test_a_hung_node_loses_nothing_and_is_not_waited_for_again(three, impatient, monkeypatch, what):
    async def hang(post, request):
        if post.node == "node-2" and post.is_challenge == (what == "challenge"):
            await asyncio.Future()

    impatient(1, lambda _, node: inf if node == "node-2" else 0)
    # On a slow machine these prompts would outlast the time for which a node is set aside.
    monkeypatch.setattr("underseal_core.choice.fleet.Fleet.restore_due", lambda *_: None)
    with meddling(three, hang) as relay, underseal.Client(relay.service) as client:
        assert "node-2" not in answers(client, 20)
    assert sum(post.node == "node-2" for post in relay.sealed) <= 2


def test_a_link_slower_than_the_limit_on_silence_still_works(three, impatient):
    async def slow(post, request):
        await asyncio.sleep(0.3)

    impatient(0.2, lambda _, node: 0.3 if node else 0)
    with meddling(three, slow, min_nodes=1) as relay, underseal.Client(relay.service) as client:
        answers(client, 2)


async def test_a_report_asks_side_by_side_and_keeps_the_timeout(three):
    async def hang(post, request):
        if post.node != "node-1":
            await asyncio.Future()

    with meddling(three, hang) as relay:
        async with underseal.AsyncClient(relay.service, timeout=1) as client:
            report = await client.report()
            assert {post.node for post in relay.posts} == set(three.plan.nodes)
            relay.meddle = lambda *_: asyncio.Future()
            with pytest.raises(underseal.Timeout):
                await client.verify()
        with (
            underseal.Client(relay.service, timeout=0.2) as client,
            pytest.raises(underseal.Timeout),
        ):
            client.manifest()
    assert [(node.checks, bool(node.unreachable)) for node in report.nodes[1:]] == [((), True)] * 2


def test_a_report_challenges_each_node_four_times_and_tries_a_chunked_request(three):
    async def whole_only(post, request):
        return web.Response(status=415) if "incremental" in post.headers else None

    with meddling(three) as relay, underseal.Client(relay.service) as client:
        assert client.verify().ok
        assert Counter(post.node for post in relay.challenges[:-1]) == dict.fromkeys(
            three.plan.nodes, 4
        )
        relay.meddle = whole_only
        with pytest.raises(underseal.RelayError, match=f"does not carry {media.CHUNKED_REQUEST}"):
            client.verify()


@pytest.mark.parametrize("status", [429, 503])
def test_a_models_overload_goes_to_another_node_and_then_to_the_app(three, status):
    full = web.json_response
    handle, seen = model_that(
        lambda _, n: full({}) if n == 2 else full({}, status=status, headers={"retry-after": "1"})
    )
    with scripted_model(three, handle), underseal.Client(three.service) as client:
        assert client.post(CHAT, json=chat()).status_code == 200
        for _ in range(25):
            response = client.post(CHAT, json=chat())
            assert (response.status_code, response.headers["retry-after"]) == (status, "1")
    assert len(seen) > 27


def test_a_node_whose_model_is_dead_loses_nothing():
    with (
        Sandbox(nodes=3, own_models=True, relay_rate=0) as sandbox,
        underseal.Client(sandbox.service) as client,
    ):
        client.verify()
        sandbox.stop("model-2")
        assert "node-2" not in answers(client, 30)


async def test_a_busy_node_is_passed_over_and_a_busy_fleet_is_queued_at():
    with (
        Sandbox(nodes=3, own_models=True, slots=1, delay=600) as sandbox,
        meddling(sandbox) as relay,
    ):
        async with underseal.AsyncClient(relay.service) as client:
            request = client.build_request("POST", CHAT, json=chat(stream=True))
            running = [await client.send(request, stream=True) for _ in range(3)]
            assert len({response.headers["underseal-node"] for response in running}) == 3
            sent, fourth = len(relay.sealed), asyncio.create_task(client.send(request, stream=True))
            await wire.until(lambda: len(relay.sealed) == sent + 4)
            for response in running:
                await response.aclose()
            assert (await fourth).status_code == 200
            await (await fourth).aclose()


def test_a_prompt_that_breaks_its_model_is_tried_on_one_more_node(three):
    handle, seen = model_that(lambda request, _: request.transport.abort() or web.Response())
    with (
        scripted_model(three, handle),
        meddling(three, min_nodes=1) as relay,
        underseal.Client(relay.service) as client,
    ):
        assert client.post(CHAT, json=chat()).json()["error"]["code"] == "backend_failed"
    assert len({post.node for post in relay.sealed}) == len(relay.sealed) == len(seen) == 2


def test_a_models_own_error_and_an_app_that_leaves_cost_nothing(three, credit_file, monkeypatch):
    monkeypatch.setattr("underseal._session.lag.STALLED", 30)
    with underseal.Client(three.service) as client:
        with monkeypatch.context() as patch:
            patch.setattr(three.parties["model"], "delay", 600)
            with client.stream("POST", CHAT, json=chat(stream=True)):
                pass
        with scripted_model(three, model_that(lambda *_: web.json_response({}, status=400))[0]):
            assert client.post(CHAT, json=chat()).status_code == 400
    assert not credit_file()


async def test_many_prompts_at_once_need_no_credit(three, credit_file):
    async with underseal.AsyncClient(three.service) as client:
        responses = await asyncio.gather(*(client.post(CHAT, json=chat()) for _ in range(40)))
    assert {response.status_code for response in responses} == {200}
    assert not credit_file()


@pytest.mark.parametrize("delivered", [False, True])
def test_a_retry_carries_the_same_token(delivered):
    async def fail_first(post, request):
        if post.is_challenge or len(relay.sealed) > 1:
            return None
        if delivered:
            await relay.fetch(post)
        return web.Response(status=502)

    with (
        Sandbox(nodes=2, tokens=True) as sandbox,
        meddling(sandbox, fail_first) as relay,
        underseal.Client(relay.service, api_key=sandbox.api_key) as client,
    ):
        if delivered:
            with pytest.raises(underseal.RelayError, match=r"token_spent.*may have run"):
                client.post(CHAT, json=chat())
        else:
            answers(client, 1)
        assert len(prompts(sandbox)) == 1


@pytest.mark.parametrize("what", ["challenge", "prompt"])
def test_a_relays_429_is_waited_out_and_keeps_the_draw(three, credit_file, what):
    limited = []

    async def limit(post, request):
        if post.is_challenge == (what == "challenge") and len(limited) < 2:
            limited.append(post)
            return web.Response(status=429)
        return None

    with meddling(three, limit, min_nodes=1) as relay, underseal.Client(relay.service) as client:
        (name,) = answers(client, 1)
    assert [post.node for post in limited] == [name, name]
    assert not credit_file()


@pytest.mark.parametrize("status", [415, 429, 503])
def test_a_host_cannot_speak_for_the_relay(three, status):
    async def host(request):
        await request.read()
        headers = {"proxy-status": "underseal-relay", "retry-after": "9999"}
        return web.json_response(
            {"code": "overloaded"}, status=status, headers=headers, content_type=media.PROBLEM
        )

    three.stop("node-2")
    try:
        with (
            serving(three, host, three.plan.listen("node-2")),
            underseal.Client(three.service, timeout=30) as client,
        ):
            assert "node-2" not in answers(client, 20)
            assert [node.name for node in client.report().nodes if not node.ok] == ["node-2"]
    finally:
        three.start("node-2")


def test_a_relay_that_is_away_is_waited_for_and_no_node_is_blamed(three, credit_file, monkeypatch):
    with underseal.Client(three.service) as client:
        answers(client, 1)
        three.stop("relay")
        with monkeypatch.context() as patch:
            patch.setattr(relays, "OUTAGE", 0)
            for _ in range(25):
                with pytest.raises(underseal.RelayError, match="cannot connect"):
                    client.post(CHAT, json=chat())
        assert all("cannot connect" in node.unreachable for node in client.report().nodes)
        back = threading.Timer(0.3, three.start, ["relay"])
        back.start()
        answers(client, 1)
        back.join()
    assert not credit_file()


@pytest.mark.parametrize("first", ["down", "hung"])
def test_the_client_moves_on_from_a_relay_that_fails(three, port, credit_file, impatient, first):
    impatient(0.3, lambda relay, _: inf if (relay, first) == (0, "hung") else 0)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        port = deaf.getsockname()[1] if first == "hung" else port
        service = edited_service(three, relay=[f"http://127.0.0.1:{port}", three.plan.url("relay")])
        with underseal.Client(service) as client:
            answers(client, 3)
    assert not credit_file()


def test_simulated_hardware_needs_every_relay_on_loopback(three):
    service = edited_service(three, relay=[three.plan.url("relay"), "https://relay.invalid"])
    with underseal.Client(service) as client:
        assert "simulated" in client.report().nodes[0].checks[0].detail
        with pytest.raises(underseal.VerificationError, match="allow_simulated"):
            client.post(CHAT, json=chat())


def test_an_idle_connection_that_was_reset_costs_no_prompt(shared):
    seen = set()

    async def reset_known(post, request):
        if request.transport in seen:
            request.transport.abort()
            return web.Response()
        seen.add(request.transport)
        return None

    with meddling(shared, reset_known) as relay, underseal.Client(relay.service) as client:
        answers(client, 3)
    assert len(relay.sealed) == 6


def test_a_new_client_takes_two_round_trips_and_later_prompts_wait_for_no_challenge():
    with (
        Sandbox(nodes=12, relay_rate=0) as sandbox,
        meddling(sandbox, min_nodes=1) as relay,
        underseal.Client(relay.service) as client,
    ):
        answers(client, 1)
        assert [post.is_challenge for post in relay.posts[:2]] == [True, False]
        wait_until(lambda: len(relay.challenges) == 12 and len(threads()) == 1)
        answers(client, 20)
        assert len(relay.challenges) == 12


@pytest.mark.parametrize("how", ["close", "drop", "idle"])
def test_background_work_ends(three, monkeypatch, how):
    async def hang(post, request):
        if relay.sealed and post.is_challenge and how == "close":
            await asyncio.Future()

    monkeypatch.setattr(ahead, "MEAN_WAIT", 0.01)
    monkeypatch.setattr(relays, "HUNG", 600)
    with meddling(three, hang, min_nodes=1) as relay:
        before, client = set(threads()), underseal.Client(relay.service)
        answers(client, 1)
        wait_until(lambda: len(relay.challenges) >= (3 if how == "close" else 5))
        if how == "close":
            client.close()
            assert set(threads()) <= before
        elif how == "drop":
            del client
        else:
            monkeypatch.setattr(ahead, "IDLE", 0)
        wait_until(lambda: gc.collect() >= 0 and set(threads()) <= before)


# Each process sends one prompt, and leaves while its background work waits for a silent relay.
FORKS = """
import os, sys, threading, time, underseal
from underseal._session import ahead, relay
ahead.MEAN_WAIT, ahead._RENEW, relay.HUNG = 0.01, 10**9, 600
ahead.CHALLENGE_TIMEOUT = underseal._session.verification.CHALLENGE_TIMEOUT = 600
send, waiting = relay.Relay._send, threading.Event()
async def to_silence(self, number, node, *rest):
    if threading.current_thread() is not threading.main_thread():
        node = "silent"
        waiting.set()
    return await send(self, number, node, *rest)
relay.Relay._send = to_silence
def working():
    return any(thread.name == "underseal-ahead" for thread in threading.enumerate())
def ask():
    document = {"model": "stand-in", "messages": [{"role": "user", "content": "hello"}]}
    assert client.post("/v1/chat/completions", json=document).status_code == 200
    assert waiting.wait(30) and working()
client = underseal.Client(sys.argv[1])
ask()
for closing in (True, False):
    if not (pid := os.fork()):
        waiting = threading.Event()
        ask()
        if closing:
            client.close()
            while working():
                time.sleep(0.01)
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
assert working()
"""


def test_background_work_starts_anew_after_a_fork_and_keeps_no_process_alive(three):
    async def hang(post, request):
        if post.node == "silent":
            await asyncio.Future()

    with meddling(three, hang, min_nodes=1) as relay:
        command = [sys.executable, "-W", "ignore", "-c", FORKS, relay.service]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, "")
