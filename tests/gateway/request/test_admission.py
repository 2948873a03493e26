"""A node that is full, down or draining says so before it spends a token."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import httpx
import pytest
from aiohttp import web
from msgspec.structs import replace

from support.service import (
    Standard,
    begin_stream,
    chat,
    event,
    message,
    on_loop,
    scripted_model,
    serving,
    wait_until,
)
from support.tokens import token_for
from underseal_core import cover
from underseal_core.errors import ConfigError, Refusal
from underseal_core.ohttp import media
from underseal_core.protocol.gateway_config import ModelConfig
from underseal_gateway.backends import health, slots
from underseal_gateway.backends.routing import Backends
from underseal_gateway.request import admission, exchange, memory, reply, retry_after
from underseal_sandbox import Sandbox

NO_QUEUE = ("underseal-queue", "no")
HOLD, STREAM = map(cover.request_field, (cover.Mode.HOLD, cover.Mode.STREAM))


@pytest.fixture(scope="module")
def fleet():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(health, "INTERVAL", 3600)  # The tests set the probes off.
        with Sandbox(nodes=2, tokens=True, own_models=True, slots=1) as sandbox:
            yield sandbox


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def prompt(token, *fields, text="hello", **more):
    return message(chat(text, **more), fields=[("authorization", token), *fields])


def ask(sandbox, token, *fields, node="node-1", **more):
    return Standard(sandbox, node).ask(prompt(token, *fields, **more), chunked=True)


def head_of(opened):
    unshaper = cover.Unshaper()
    unshaper.feed(opened.content)
    unshaper.finish()
    return unshaper.head


def slots_of(sandbox):
    return sandbox.parties["node-1"].backends.slots["stand-in"]


def probe(sandbox):
    sandbox.call(sandbox.parties["node-1"].backends.refresh())


def shown(sandbox):
    """What `/healthz` and the evidence say."""
    standard = Standard(sandbox)
    said = standard.http.get(sandbox.plan.url("node-1") + "/healthz")
    models = json.loads(bytes(standard.evidence(bytes(32)).statement))["models"]
    return said.status_code, said.text, models


@pytest.fixture
def full(fleet):
    """Takes node-1's only slot, and gives the function that frees it."""
    turn = on_loop(fleet, lambda: slots_of(fleet).join(queue=False))
    yield (free := lambda: on_loop(fleet, slots_of(fleet).leave, turn))
    free()


def test_a_full_node_says_busy_and_the_token_serves_at_another(fleet, full):
    token = token_for(fleet.plan)
    refused = ask(fleet, token, NO_QUEUE, HOLD)
    assert (refused.status, refused.code, refused.fields["underseal-queue"]) == (503, "busy", "0")
    assert ask(fleet, "none", NO_QUEUE).code == "token_invalid"  # It learns nothing of the load.
    assert ask(fleet, token, NO_QUEUE, node="node-2").status == 200


def test_the_queue_is_served_in_order_and_is_bounded(fleet, threads, full, monkeypatch):
    monkeypatch.setattr(slots, "MAX_QUEUE", 3)
    (received := fleet.parties["model-1"].received).clear()
    asked = []
    for text in "abc":
        asked.append(threads.submit(ask, fleet, token_for(fleet.plan), text=text))
        wait_until(lambda: len(slots_of(fleet).waiting) == len(asked))
    token = token_for(fleet.plan)
    assert ask(fleet, token, NO_QUEUE).fields["underseal-queue"] == "4"
    assert ask(fleet, token).code == "overloaded"
    assert not received
    full()
    assert [each.result().status for each in asked] == [200] * 3
    assert [json.loads(seen.body)["messages"][0]["content"] for seen in received] == [*"abc"]
    assert ask(fleet, token, NO_QUEUE).status == 200


async def test_a_request_takes_a_slot_for_each_answer():
    server = slots.Slots([ModelConfig("m", "http://m.test", "0" * 64, "llama.cpp")])
    one, batch = server.join(queue=False), server.join(queue=False)
    server.widen(batch, 100)
    with pytest.raises(slots.Busy):
        server.join(queue=False)
    queued = server.join(queue=True)
    server.leave(one)
    assert (batch.done(), queued.done()) == (True, False)
    server.leave(batch)
    assert queued.done()


def test_a_spent_token_takes_no_further_slots(fleet, monkeypatch):
    token, widened = token_for(fleet.plan), []
    monkeypatch.setattr(slots_of(fleet), "widen", lambda _, answers: widened.append(answers))
    assert [ask(fleet, token, n=3).status for _ in range(2)] == [200, 401]
    assert widened == [3]


def test_the_answers_that_a_prompt_asks_for_reach_the_slots(fleet, full):
    with begun(fleet, prompt(token_for(fleet.plan), HOLD, n=3)) as response:
        pieces = response.iter_raw()
        assert next(pieces)
        wait_until(lambda: [*slots_of(fleet).waiting.values()] == [3])
    wait_until(lambda: not slots_of(fleet).waiting)


def begun(sandbox, inner):
    """A block in which the first sealed bytes have come. Leaving it hangs up."""
    standard = Standard(sandbox)
    sealed, _ = standard.seal(inner, chunked=True)
    headers = {"content-type": media.CHUNKED_REQUEST}
    return standard.http.stream("POST", standard.url, content=sealed, headers=headers)


def test_a_queued_prompt_is_covered_and_a_hang_up_leaves_the_queue(fleet, full):
    with begun(fleet, prompt(token_for(fleet.plan), HOLD)) as response:
        pieces = response.iter_raw()  # Dropping it would hang up.
        assert next(pieces)
        wait_until(lambda: slots_of(fleet).waiting)
    wait_until(lambda: not slots_of(fleet).waiting)
    full()
    assert not slots_of(fleet).running


def test_a_refused_token_frees_its_slot(fleet):
    token = token_for(fleet.plan)
    assert [ask(fleet, token, NO_QUEUE).code for _ in range(3)] == [None, *["token_spent"] * 2]


def test_a_dead_model_costs_no_token_shows_and_recovers_with_the_same_keys(fleet):
    token, key = token_for(fleet.plan), Standard(fleet).key().encode()
    fleet.stop("model-1")
    assert ask(fleet, token, HOLD).code == "model_down"
    assert shown(fleet) == (200, "ok\n", ["stand-in"])  # Or it would tell when the prompt came.
    probe(fleet)
    assert shown(fleet) == (503, "model_down\n", [])

    fleet.start("model-1")
    fleet.parties["model-1"].status = 503  # It is loading.
    assert ask(fleet, token, HOLD).code == "model_down"
    fleet.parties["model-1"].status = 200
    wait_until(lambda: shown(fleet) == (200, "ok\n", ["stand-in"]))
    assert ask(fleet, token).status == 200
    assert Standard(fleet).key().encode() == key


def test_a_model_that_dies_under_a_queued_prompt_was_never_reached(fleet, threads, full):
    asked = threads.submit(ask, fleet, token_for(fleet.plan), HOLD)
    wait_until(lambda: slots_of(fleet).waiting)
    fleet.stop("model-1")
    full()
    head = head_of(asked.result())
    fleet.start("model-1")
    assert (head.status, head.code) == (503, "model_down")


def test_a_hung_model_is_noticed_and_its_prompts_are_let_go(fleet, threads, monkeypatch):
    async def hung(request):
        seen.append(request.method)
        await asyncio.Future()

    seen = []
    probe(fleet)
    monkeypatch.setattr(health, "PROBE_TIME", 0.05)
    fleet.stop("model-1")
    with serving(fleet, hung, fleet.plan.listen("model-1")):
        asked = threads.submit(ask, fleet, token_for(fleet.plan), HOLD)
        wait_until(lambda: "POST" in seen)
        probe(fleet)
        assert ask(fleet, token_for(fleet.plan)).code == "model_down"
        for _ in range(health.HUNG_AFTER - 1):
            assert not asked.done()
            probe(fleet)
        assert head_of(asked.result()).code == "backend_failed"
    monkeypatch.undo()
    fleet.start("model-1")
    probe(fleet)


def test_the_probe_runs_by_itself(monkeypatch):
    monkeypatch.setattr(health, "INTERVAL", 0.01)
    with Sandbox() as sandbox:
        backends = sandbox.parties["node-1"].backends
        sandbox.stop("model")
        wait_until(lambda: not backends.models())
        sandbox.start("model")
        wait_until(backends.models)


def test_a_draining_node_finishes_what_it_took_and_refuses_the_rest(fleet, threads, full):
    asked = threads.submit(ask, fleet, token_for(fleet.plan))
    queue = slots_of(fleet)
    wait_until(lambda: queue.waiting)
    stopped = threads.submit(fleet.stop, "node-1")
    wait_until(lambda: shown(fleet)[:2] == (503, "draining\n"))
    token = token_for(fleet.plan)
    assert ask(fleet, token, HOLD).code == "draining"
    full()
    assert asked.result().status == 200
    stopped.result()
    fleet.start("node-1")
    assert ask(fleet, token).status == 200


@pytest.mark.parametrize("slow", ["check", "store", "backend"])
def test_cover_starts_while_admission_is_slow(fleet, slow, monkeypatch):
    async def never(*_):
        await asyncio.Future()

    monkeypatch.setattr(reply, "MAX_QUIET", 0.05)
    go, token = threading.Event(), token_for(fleet.plan)
    if slow == "check":
        exchange._CHECKER.submit(go.wait, 60)
    elif slow == "store":
        monkeypatch.setattr(fleet.parties["node-1"].redeemer, "spend", never)
    else:
        monkeypatch.setattr(Backends, "verified", never)
    try:
        with begun(fleet, prompt(token, STREAM, text="x" * exchange.LARGE)) as response:
            assert next(response.iter_raw())
    finally:
        go.set()
    wait_until(lambda: not slots_of(fleet).running)


def test_a_refusal_after_cover_has_started_comes_in_its_head(fleet, monkeypatch):
    async def fails(_):
        await asyncio.sleep(0.05)
        raise Refusal(503, "tokens_unavailable", "the spent store does not answer")

    monkeypatch.setattr(reply, "MAX_QUIET", 0)
    monkeypatch.setattr(fleet.parties["node-1"].redeemer, "spend", fails)
    head = head_of(ask(fleet, token_for(fleet.plan), HOLD))
    assert (head.status, head.code) == (503, "tokens_unavailable")


def test_a_backend_that_fails_its_check_costs_no_token():
    with Sandbox(tokens=True, remote_backend=True) as sandbox:
        token = token_for(sandbox.plan)
        sandbox.stop("backend")
        assert [ask(sandbox, token).code for _ in range(2)] == ["backend_unverified"] * 2


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("stream", [False, True])
def test_the_models_retry_after_passes_in_every_form(shared, status, stream):
    async def model(request):
        return web.json_response({"error": "no"}, status=status, headers={"retry-after": "17"})

    with scripted_model(shared, model):
        for chunked in (False, True):
            opened = Standard(shared).ask(message(chat(stream=stream)), chunked=chunked)
            assert (opened.status, opened.fields["retry-after"]) == (status, "30")
        covered = ask(shared, "", STREAM if stream else HOLD, stream=stream)
        assert head_of(covered) == (status, "application/json", 30, None)


def test_the_stand_in_can_be_told_to_refuse_from_outside(fleet):
    control = fleet.plan.url("model-2") + "/control"
    httpx.post(control, json={"status": 429, "retry_after": "2"}, trust_env=False)
    opened = ask(fleet, token_for(fleet.plan), node="node-2")
    httpx.post(control, json={"status": 200}, trust_env=False)
    assert (opened.status, opened.fields["retry-after"]) == (429, "2")


def test_a_wait_is_seconds_or_a_date_and_is_coarse_and_bounded():
    for value, seconds in {
        "0": 1,
        "5": 5,
        "6": 10,
        "9" * 5000: 600,
        formatdate(time.time() + 110, usegmt=True): 120,
        "Sunday, 06-Nov-94 08:49:37 GMT": 1,
        "Sun Nov  6 08:49:37 1994": 1,
        "Sun, 06 Nov 99999999999 08:49:37 GMT": None,
        **dict.fromkeys(["", "-1", "1.5", "soon", "²"]),
    }.items():
        assert retry_after.coarse(value) == seconds, value


def test_a_prompt_that_breaks_a_used_connection_is_not_sent_again(shared):
    async def model(request):
        seen.append(await request.read())
        if len(seen) == 2:
            request.transport.abort()
        return web.json_response({})

    seen, standard = [], Standard(shared)
    with scripted_model(shared, model):
        assert [standard.ask(message(chat())).code for _ in range(2)] == [None, "backend_failed"]
    assert len(seen) == 2


def test_models_on_one_server_share_its_slots(fleet):
    def model(name, port, server="ollama", **more):
        return ModelConfig(name, f"http://127.0.0.1:{port}", "0" * 64, server, **more)

    def found(*models):
        config = replace(fleet.parties["node-1"].config, models=models)
        return Backends(config, None, None, None).slots

    by = found(model("a", 1), model("b", 1, parallel=3), model("c", 2), model("d", 3, "llama.cpp"))
    assert by["a"] is by["b"]
    assert [by[name].parallel for name in "bcd"] == [3, 1, 4]
    with pytest.raises(ConfigError, match="a, b share a server"):
        found(model("a", 1, parallel=2), model("b", 1, parallel=3))


def test_a_reader_that_holds_the_model_back_gives_way_to_the_queue(fleet, threads, monkeypatch):
    async def model(request):
        if not (await request.json())["stream"]:
            return web.json_response({})
        response = await begin_stream(request)
        while True:
            await response.write(event("x" * 65536))

    def unfinished(share):
        seen.append(real.fget(share))
        return seen[-1]

    seen, real = [], memory.Share.unfinished
    monkeypatch.setattr(memory.Share, "unfinished", property(unfinished))
    monkeypatch.setattr(admission, "MAX_LAG", 100)  # So each answer has under a second.
    monkeypatch.setattr(admission, "MIN_LAG", 0)
    with (
        scripted_model(fleet, model, "model-1"),
        begun(fleet, prompt(token_for(fleet.plan), stream=True, n=128)) as response,
    ):
        wait_until(lambda: sum(seen) > 1)  # It may take its time while nobody waits.
        assert threads.submit(ask, fleet, token_for(fleet.plan)).result(60).status == 200
        with pytest.raises(httpx.TransportError):
            response.read()
