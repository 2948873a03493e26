"""A cache for one conversation, as the app, the relay and the model server see it.

The sandbox says that its model is vLLM, whose salt shows which requests could share a cache.
"""

import asyncio
import json
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web
from typer.testing import CliRunner

import underseal
from support.proxy import proxy_to
from support.service import CHAT, chat, meddling, on_loop, prompts, sealed_reply, wait_until
from underseal._cli.main import app
from underseal._session import leases
from underseal._state.credit import StoredAccount
from underseal_core.choice.credit import CEILING, UNIT
from underseal_core.protocol.cache import IDLE
from underseal_sandbox import Sandbox


@pytest.fixture(scope="module")
def running():
    with Sandbox(nodes=3, server="vllm", relay_rate=0) as sandbox:
        yield sandbox


@pytest.fixture
def fleet(running, monkeypatch):
    monkeypatch.setattr(leases, "CLOSING", 60)  # A busy machine must not run out of it.
    running.parties["model"].received.clear()
    for name in running.plan.nodes:
        on_loop(running, running.parties[name].leases._live.clear)
    return running


@pytest.fixture
def client(fleet):
    with underseal.Client(fleet.service, cache=True) as client:
        yield client


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def turn(number, opening="hello", **fields):
    return chat(messages=said(opening, *["yes", "go on"] * (number - 1)), **fields)


def node_of(client, asked):
    return client.post(CHAT, json=asked).raise_for_status().headers["underseal-node"]


def caches(sandbox):
    """Numbers each prompt's cache, in order of first use."""
    salts = [json.loads(body)["cache_salt"] for body in prompts(sandbox)]
    return [list(dict.fromkeys(salts)).index(salt) for salt in salts]


def held(sandbox):
    return sum(len(sandbox.parties[name].leases) for name in sandbox.plan.nodes)


def credit(sandbox, change=0):
    account = StoredAccount(sandbox.publisher.service().log, "stand-in")
    return account.change(lambda known: known.plus(change)).balance


def test_it_is_off_unless_the_app_asks(fleet):
    with underseal.Client(fleet.service) as client:
        responses = [client.post(CHAT, json=turn(number)) for number in (1, 2, 3)]
        assert (caches(fleet), held(fleet)) == ([0, 1, 2], 0)
        assert not any(underseal.receipt(response).cache for response in responses)
        assert not client.report().cache
    with pytest.raises(underseal.ConfigError, match="cache must be True or False"):
        underseal.Client(fleet.service, cache="false")


def test_a_conversation_keeps_one_node_and_one_cache_until_the_client_closes(fleet, client):
    responses = [client.post(CHAT, json=turn(n, stream=n % 2 == 0)) for n in range(1, 13)]
    receipts = {underseal.receipt(response) for response in responses}
    assert [receipt.cache for receipt in receipts] == [True]
    assert (caches(fleet), held(fleet)) == ([0] * 12, 1)
    assert client.report().cache
    client.close()
    assert held(fleet) == 0


def test_another_device_with_the_same_text_gets_another_cache(fleet, client):
    with underseal.Client(fleet.service, cache=True) as other:
        for number in (1, 2):
            for each in (client, other):
                each.post(CHAT, json=turn(number))
    assert (caches(fleet), held(fleet)) == ([0, 1, 0, 1], 1)


def test_prompts_that_share_only_an_opening_are_drawn_and_kept_apart(fleet, client):
    asked = [chat(messages=said("example", "answer", f"question {n}")) for n in range(30)]
    assert len({node_of(client, each) for each in asked}) > 1
    assert caches(fleet) == list(range(30))


def test_a_caller_of_the_same_client_cannot_try_guesses_against_a_cache(fleet, client):
    first, secret = ("hello",), ("hello", "yes", "my pin is 1234")
    for texts in (first, secret, first, ("hello", "yes", "my pin is 1"), (*secret, "yes", "more")):
        client.post(CHAT, json=chat(messages=said(*texts)))
    assert caches(fleet) == [0, 0, 1, 1, 0]


@pytest.mark.parametrize(
    "other",
    [
        {"user": "b"},
        {"prompt_cache_key": "b"},
        {"safety_identifier": "b"},
        {"metadata": {"user_id": "b"}},
        {"tools": [{"type": "function", "function": {"name": "b"}}]},
    ],
    ids=lambda other: next(iter(other)),
)
def test_another_caller_or_preamble_makes_another_conversation(fleet, client, other):
    for asked in (turn(1), turn(2, **other), turn(2, temperature=0, metadata={"trace": "1"})):
        client.post(CHAT, json=asked)
    assert caches(fleet) == [0, 1, 0]


def test_a_message_that_the_app_respells_is_the_same_message(fleet):
    marked = [{"type": "text", "text": "hello", "cache_control": {"type": "ephemeral"}}]
    with underseal.anthropic_client(fleet.service, cache=True) as ai:
        for texts in ((marked,), ("hello", "yes", marked)):
            ai.messages.create(model="stand-in", messages=said(*texts), max_tokens=99)
    assert (caches(fleet), held(fleet)) == ([0, 0], 0)


async def test_responses_that_name_their_predecessor_continue_its_lease(fleet):
    async with underseal.async_openai_client(fleet.service, cache=True) as ai:
        previous = None
        for text in ("one", "two", "three"):
            asked = {"model": "stand-in", "input": text, "previous_response_id": previous}
            raw = await ai.responses.with_raw_response.create(**asked)
            previous = raw.parse().id
            assert underseal.receipt(raw).cache
    assert (caches(fleet), held(fleet)) == ([0, 0, 0], 0)


def test_what_is_no_conversation_gets_no_lease(fleet, client):
    response = client.post("/v1/embeddings", json={"model": "stand-in", "input": "a"})
    assert not underseal.receipt(response).cache
    for messages in (7, [7]):
        refusal = client.post(CHAT, json=chat(messages=messages))
        assert "`messages" in refusal.json()["error"]["message"]
    assert held(fleet) == 0


def test_a_route_or_a_model_that_keeps_no_cache_is_drawn_for_each_turn():
    with (
        Sandbox(nodes=2, relay_rate=0) as llama,
        underseal.Client(llama.service, cache=True) as client,
    ):
        turns = [client.post("/v1/messages", json=turn(n, max_tokens=9)) for n in range(1, 31)]
        receipts = {underseal.receipt(response) for response in turns}
        assert ([receipt.cache for receipt in receipts], held(llama)) == ([False, False], 0)
    with (
        Sandbox(remote_backend=True, relay_rate=0) as remote,
        underseal.Client(remote.service, cache=True) as client,
    ):
        assert not underseal.receipt(client.post(CHAT, json=turn(1))).cache
        assert not client.report().cache


def test_an_idle_lease_ends_on_the_device(fleet, client, monkeypatch):
    for number, idle in ((1, 0), (2, IDLE - 100), (3, 2 * IDLE - 200), (4, 3 * IDLE)):
        clock = SimpleNamespace(time=lambda idle=idle: time.time() + idle, monotonic=time.monotonic)
        monkeypatch.setattr(leases, "time", clock)
        client.post(CHAT, json=turn(number))
    assert caches(fleet) == [0, 0, 0, 1]


def test_an_idle_lease_ends_on_the_node(fleet, client):
    table = fleet.parties[node_of(client, turn(1))].leases
    (lease,) = table._live.values()
    wait_until(lambda: not lease.running)
    lease.used -= IDLE
    on_loop(fleet, table.expire)
    assert held(fleet) == 0
    client.post(CHAT, json=turn(2))
    assert caches(fleet) == [0, 1]


def test_a_new_key_gets_a_new_handle_and_costs_no_draw(fleet, client):
    name = node_of(client, turn(1))
    node = fleet.parties[name]
    (old,) = node.leases._live
    on_loop(fleet, node.keys.replace)
    on_loop(fleet, node.leases.expire)
    assert held(fleet) == 0
    assert {node_of(client, turn(number)) for number in (2, 3)} == {name}
    assert (caches(fleet), credit(fleet)) == ([0, 1, 1], CEILING)
    assert old not in node.leases._live


def test_the_device_forgets_the_lease_that_was_used_longest_ago(fleet, client, monkeypatch):
    monkeypatch.setattr(leases, "MAX_LEASES", 2)
    for number, opening in ((1, "a"), (1, "b"), (2, "a"), (1, "c"), (3, "a"), (2, "b")):
        client.post(CHAT, json=turn(number, opening))
    assert caches(fleet) == [0, 1, 0, 2, 0, 3]


def test_a_lease_earns_credit_once(fleet, client):
    low = credit(fleet, -6 * UNIT)
    for number in range(1, 6):
        client.post(CHAT, json=turn(number))
    assert credit(fleet) == low + UNIT  # Of three machines, a prompt earns 2 and pays 1.


def test_a_lease_moves_when_its_node_fails_and_that_draw_earns_nothing(fleet):
    async def fail(post, request):
        return web.Response(status=502) if post.node == first else None

    with meddling(fleet, min_nodes=1) as relay, underseal.Client(relay.service, cache=True) as c:
        first, relay.meddle = node_of(c, turn(1)), fail
        (second,) = {node_of(c, turn(number)) for number in range(2, 8)}
        handles = [set(fleet.parties[name].leases._live) for name in (first, second)]
        assert handles[0].isdisjoint(handles[1])
        assert credit(fleet) == CEILING - UNIT // 2  # The move costs 1.5, and it had saved 1.
        relay.meddle = None
    assert (caches(fleet), held(fleet)) == ([0] + [1] * 6, 0)


def test_all_the_leases_of_a_node_that_stops_move(fleet):
    async def fail(post, request):
        return web.Response(status=502) if post.node == stopped else None

    with meddling(fleet, min_nodes=1) as relay, underseal.Client(relay.service, cache=True) as c:
        nodes = [node_of(c, turn(1, f"{number}")) for number in range(45)]
        stopped, relay.meddle = max(nodes, key=nodes.count), fail  # It has 15 or more.
        for number in [number for number, node in enumerate(nodes) if node == stopped]:
            assert node_of(c, turn(2, f"{number}")) != stopped
        relay.meddle = None


@pytest.mark.parametrize("rewording", [False, True])
def test_a_relay_that_cuts_turns_wins_neither_a_draw_nor_credit(fleet, rewording):
    async def cut(post, request):
        return None if post.is_challenge else sealed_reply((await relay.fetch(post))[:-17])

    with meddling(fleet, min_nodes=1) as relay, underseal.Client(relay.service, cache=True) as c:
        node_of(c, turn(1))
        low, relay.meddle = credit(fleet, -6 * UNIT), cut
        for number in range(15):
            with pytest.raises(underseal.Error):
                c.post(CHAT, json=chat(messages=said("hello", "yes", f"{number * rewording}")))
        assert (len({post.node for post in relay.sealed}), credit(fleet)) == (1, low)
    assert len(set(caches(fleet))) == (15 if rewording else 1)


def test_a_relay_that_breaks_a_lease_at_every_turn_is_named(fleet):
    async def fail(post, request):
        return web.Response(status=502) if post.node == last and not post.is_challenge else None

    answered = 0
    with meddling(fleet, min_nodes=1) as relay, underseal.Client(relay.service, cache=True) as c:
        last, relay.meddle = node_of(c, turn(1)), fail
        with suppress(underseal.VerificationError):
            for answered in range(40):
                last = node_of(c, turn(answered + 2))
        assert answered <= CEILING // UNIT
        with pytest.raises(underseal.VerificationError, match="could be steering"):
            node_of(c, turn(answered + 2))
        relay.meddle = None
        assert node_of(c, turn(answered + 2)) == last  # A lease that holds needs no credit.


def test_a_turn_queues_at_its_busy_node(fleet, client):
    name = node_of(client, turn(1))
    slots = fleet.parties[name].backends.slots["stand-in"]
    parallel, slots.parallel = slots.parallel, 0

    async def free():
        async with asyncio.timeout(60):
            while not slots.waiting and len(prompts(fleet)) < 2:
                await asyncio.sleep(0.005)
        slots.parallel = parallel
        slots._advance()

    on_loop(fleet, lambda: setattr(slots, "freeing", asyncio.create_task(free())))
    assert node_of(client, turn(2)) == name


def test_the_relay_cannot_tell_a_handle_or_its_end_by_the_bytes(fleet):
    with meddling(fleet) as relay:
        for asked in (False, True):
            with underseal.Client(relay.service, cache=asked) as client:
                client.post(CHAT, json=turn(1))
    plain, leased, ending = [(post.headers, len(post.body)) for post in relay.sealed]
    assert plain == leased == ending


def test_a_relay_that_stalls_cannot_hold_up_closing(fleet, monkeypatch):
    monkeypatch.setattr(leases, "CLOSING", 0.2)
    with meddling(fleet) as relay, underseal.Client(relay.service, cache=True) as client:
        client.post(CHAT, json=turn(1))
        relay.meddle = lambda post, request: asyncio.Future()
    assert held(fleet) == 1


async def test_an_app_behind_the_proxy_needs_no_change_and_the_page_says_so(fleet):
    async with (
        proxy_to(fleet, cache=True) as origin,
        httpx.AsyncClient(base_url=origin, trust_env=False, timeout=60) as http,
    ):
        responses = [await http.post(CHAT, json=turn(number)) for number in (1, 2)]
        facts = (await http.get("/status.json")).json()
    assert all(json.loads(each.headers["underseal-receipt"])["cache"] for each in responses)
    assert "A cache is in use" in [finding["title"] for finding in facts["findings"]]
    assert (caches(fleet), held(fleet)) == ([0, 0], 0)


_APP = """
import json, os, sys
from urllib.request import Request, urlopen
key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
for asked in sys.argv[1:]:
    urlopen(Request(url, asked.encode(), key)).read()
"""


def test_the_commands_take_the_flag(fleet):
    service = ["--service", str(fleet.service), "--cache"]
    turns = [json.dumps(turn(number)) for number in (1, 2)]
    ran = CliRunner().invoke(app, ["run", *service, "--", sys.executable, "-c", _APP, *turns])
    assert (ran.exit_code, caches(fleet), held(fleet)) == (0, [0, 0], 0)
    for command in ("chat", "proxy"):
        assert "--cache" in CliRunner().invoke(app, [command, "--help"]).output


def test_a_conversation_with_an_image_keeps_its_node(client):
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    assert len({node_of(client, turn(number, picture)) for number in range(1, 6)}) == 1
