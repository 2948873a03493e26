"""The gateway over real sockets, as a standard OHTTP client sees it."""

import asyncio
import json
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from aiohttp import web

from support import wire
from support.service import (
    CHAT,
    DONE,
    Standard,
    begin_stream,
    chat,
    event,
    message,
    on_loop,
    prompts,
    scripted_model,
    wait_until,
)
from underseal_core import bhttp, cover, minimal
from underseal_core.attestation import tdx
from underseal_core.cover import padding
from underseal_core.errors import Truncated
from underseal_core.ohttp import exchange as ohttp
from underseal_core.ohttp import hpke, media
from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_core.protocol import challenge
from underseal_core.protocol.evidence import Statement, statement_binding
from underseal_core.schema import from_json
from underseal_gateway.evidence import keys
from underseal_gateway.request import endpoint, exchange, intake, memory
from underseal_gateway.request import model_answer as answer
from underseal_net import server
from underseal_sandbox.parties import running


@pytest.fixture
def standard(shared):
    shared.parties["model"].received.clear()
    return Standard(shared)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("kem_id", hpke.KEMS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_reaches_the_model_and_its_answer_comes_back(standard, kem_id, chunked, stream):
    opened = standard.ask(message(chat("marmalade", stream=stream)), standard.key(kem_id), chunked)
    assert opened.status == 200
    assert b"marmalade" in opened.content
    assert opened.fields == {"content-type": "text/event-stream" if stream else "application/json"}


def test_the_outer_head_is_the_same_for_an_answer_and_a_refusal(standard):
    heads = []
    for document in (chat(), chat(model="other")):
        response = standard.post(standard.seal(message(document))[0])
        heads.append({name: value for name, value in response.headers.items() if name != "date"})
    assert heads[0] == heads[1]
    assert heads[0] == {
        "content-type": media.RESPONSE,
        "cache-control": "private, no-store",
        "content-length": str(16 + padding.FLOOR + 16),
        "keep-alive": "timeout=600",
    }


def test_the_model_gets_no_field_of_the_request_and_the_gateway_minimises_again(standard, shared):
    fields = [("authorization", "Bearer sk-1"), ("cookie", "a=b"), ("user-agent", "app")]
    standard.ask(message(chat(user="ada", cache_prompt=True), fields=fields))
    (seen,) = shared.parties["model"].received
    assert set(seen.headers) == {"host", "content-type", "content-length"}
    assert json.loads(seen.body) == chat(cache_prompt=False, store=False, stream=False)


def test_the_statement_and_its_keys_are_bound_into_report_data(standard):
    evidence = standard.evidence(os.urandom(32))
    assert tdx.parse(evidence.quote.raw).report_data[:32] == statement_binding(evidence.statement)
    statement = from_json(evidence.statement, Statement, "it")
    assert statement.keys == standard.http.get(standard.url).content
    assert challenge.KEY.config.public_key not in statement.keys
    assert statement.expires <= time.time() + 3600


@pytest.mark.parametrize(
    "inner",
    [
        message(chat()),
        message(None, "/v1/models", "GET"),
        message(None, "/log/tile/0/000.p/2", "GET"),
        message("too short", "/challenge"),
    ],
)
def test_the_challenge_key_serves_nothing_but_challenges(standard, shared, inner):
    assert standard.ask(inner, challenge.KEY.config).code == "not_a_challenge"
    assert not prompts(shared)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_request_under_the_challenge_key_is_not_read(standard, chunked):
    sealed, opener = standard.seal(message(chat("x" * 100_000)), challenge.KEY.config, chunked)
    response = standard.post(sealed, chunked)
    assert (standard.open(response, opener).status if chunked else response.status_code) == 413


def test_a_replayed_request_never_reaches_the_model(standard, shared):
    sealed, opener = standard.seal(message(chat()))
    assert standard.open(standard.post(sealed), opener).status == 200
    for _ in range(3):
        assert standard.post(sealed).status_code == 200  # The refusal is sealed.
    assert len(prompts(shared)) == 1


def test_a_replay_is_called_one_even_if_a_relay_makes_it_too_large(standard):
    sealed, opener = standard.seal(message(chat("x" * 20_000)), chunked=True)
    assert standard.post(sealed, True).status_code == 200
    again = standard.open(standard.post(sealed + bytes(20_000), True), opener)
    assert again.code == "replayed"


def test_simultaneous_replays_run_once(standard, shared):
    sealed, _ = standard.seal(message(chat()))
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(standard.post, [sealed] * 40))
    assert len(prompts(shared)) == 1


@pytest.mark.parametrize(
    ("inner", "status"),
    [
        (message(chat(), "/slots"), 404),
        (message(chat(), "/v1/load_lora_adapter"), 404),
        (message(chat(), CHAT + "/x"), 404),
        (message(chat(), CHAT + "/../../../slots"), 404),
        (message(chat(), "/v1/chat/%63ompletions"), 404),
        (message(chat(), method="PUT"), 404),
        (message(None, "/log/../checkpoint", "GET"), 404),
        (message(chat(model="Stand-In")), 404),
        (message(chat(model="stand-in ")), 404),
        (message(chat(model="")), 404),
        (message(chat(lora=[{"id": 1}])), 400),
        (message([]), 400),
        (message(chat(), fields=[("expect", "100-continue")]), 417),
        (message(chat(), fields=[(cover.CODING, "unknown")]), 400),
        (message(chat(), fields=[cover.request_field(cover.Mode.STREAM)]), 400),
        (b"not binary HTTP", 400),
        (message(chat())[:-5], 400),
        (message(chat()) + b"\0\1", 400),
        (message(chat()).replace(b"/v1/chat/", b"/ \r\nx: y/"), 400),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_errors_after_decryption_are_sealed_and_reach_no_model(standard, shared, inner, status):
    opened = standard.ask(inner)
    assert opened.status == status
    assert json.loads(opened.content)["error"]["code"] == opened.code
    assert not shared.parties["model"].received


@pytest.mark.parametrize("same_id", [False, True])
def test_a_stale_key_gets_the_key_problem(standard, same_id):
    key_id = standard.key().key_id if same_id else (standard.key().key_id + 100) % 255 + 1
    stale = GatewayKey.generate(key_id, hpke.X25519).config
    response = standard.post(standard.seal(message(chat()), stale)[0])
    assert (response.status_code, response.headers["content-type"]) == (400, media.PROBLEM)
    assert response.json()["type"] == media.KEY_PROBLEM


def test_what_does_not_decrypt_gets_a_clear_400_and_reaches_no_model(standard, shared):
    request = ohttp.ClientRequest(standard.key(), chunked=True)
    unfinished = request.seal(message(chat()), final=False)
    for body in (b"", unfinished[:5], unfinished, unfinished + bytes(17)):
        assert standard.post(body, chunked=True).status_code == 400
    assert not prompts(shared)


def test_there_is_no_unsealed_route(standard, shared):
    origin = shared.plan.url("node-1")
    assert standard.http.post(origin + CHAT, json=chat()).status_code == 404
    assert standard.http.post(standard.url, json=chat()).status_code == 415
    assert standard.http.get(origin + "/v1/models").status_code == 404
    assert standard.http.get(origin + "/healthz").status_code == 200
    assert standard.http.get(origin + "/v1/models/attestation").json() == []
    assert not shared.parties["model"].received


def test_models_are_listed_without_asking_the_model_server(standard, shared):
    listed = json.loads(standard.ask(message(None, "/v1/models", "GET")).content)
    assert [model["id"] for model in listed["data"]] == ["stand-in"]
    assert not shared.parties["model"].received


def test_an_oversized_request_gets_a_sealed_refusal(standard, monkeypatch):
    for module in (endpoint, intake):
        monkeypatch.setattr(module, "MAX_SEALED_REQUEST", 50_000)
    sealed, opener = standard.seal(message(chat("x" * 60_000)), chunked=True)

    def pieces():
        yield sealed[:20_000]
        time.sleep(0.2)
        yield sealed[20_000:]

    assert standard.open(standard.post(pieces(), chunked=True), opener).status == 413
    assert standard.post(sealed, chunked=True).status_code == 413  # By its length, unread.


def test_a_full_buffer_refuses_large_requests_but_not_ordinary_ones(standard, monkeypatch):
    monkeypatch.setattr(memory, "MAX_BUFFERED", 300_000)
    assert standard.ask(message(chat("x" * 400_000)), chunked=True).code == "overloaded"
    for _ in range(3):  # Each gives its share back.
        assert standard.ask(message(chat("x" * 250_000)), chunked=True).status == 200
    monkeypatch.setattr(memory, "MAX_BUFFERED", 0)
    assert standard.ask(message(chat())).status == 200


def test_a_large_answer_counts_until_read_and_gives_way(standard, shared, monkeypatch):
    async def model(request):
        return web.json_response({"text": "x" * (30 << 20)})

    monkeypatch.setattr(memory, "MAX_BUFFERED", 40 << 20)
    sealed, _ = standard.seal(message(chat()))
    headers = {"content-type": media.REQUEST}
    with (
        scripted_model(shared, model),
        standard.http.stream("POST", standard.url, content=sealed, headers=headers) as unread,
    ):
        time.sleep(0.5)  # It must have had more of the budget than the next request will.
        assert standard.ask(message(chat("x" * (11 << 20), model="other"))).status == 404
        with pytest.raises(httpx.TransportError):
            unread.read()


def test_a_request_in_too_many_pieces_or_chunks_is_refused(standard, monkeypatch):
    monkeypatch.setattr("underseal_core.bhttp.decoder.MAX_PIECES", 20)
    monkeypatch.setattr(ohttp, "MAX_CHUNKS", 20)
    content = json.dumps(chat()).encode().ljust(420)

    def code(pieces, chunks):
        size, head = 420 // pieces, bhttp.RequestHead("POST", "https", "a", CHAT)
        parts = (bhttp.encode_content(content[at : at + size]) for at in range(0, 420, size))
        inner = (bhttp.encode_head(head) + b"".join(parts) + bhttp.encode_end()).ljust(840, b"\0")
        request = ohttp.ClientRequest(standard.key(), chunked=True)
        sealed = request.seal_frames(inner, 840 // chunks) + request.seal(b"", final=True)
        return standard.open(standard.post(sealed, chunked=True), request.response()).code

    assert [code(20, 20), code(21, 20), code(20, 21)] == [None, "too_large", "too_large"]


@pytest.mark.parametrize(
    ("fields", "apart"),
    [
        ({}, False),
        ({"response_format": {"type": "text"}}, False),
        ({"messages": [{"role": "user", "content": "a"}] * exchange.MANY}, True),
        ({"grammar": 'root ::= "a"'}, True),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}, True),
        ({"tools": [{"type": "bash_20250124"}]}, True),
        ({"messages": [{"role": "user", "tools": [{"function": {"name": "f"}}]}]}, True),
    ],
)
def test_a_short_request_that_can_take_long_is_checked_off_the_loop(
    standard, monkeypatch, fields, apart
):
    fit, threads = exchange.for_server, []

    def noted(*arguments, **options):
        threads.append(threading.current_thread().name)
        return fit(*arguments, **options)

    monkeypatch.setattr(exchange, "for_server", noted)
    standard.ask(message(chat(**fields)))
    assert [name.startswith("check") for name in threads] == [apart]


def test_a_short_request_does_not_wait_for_a_large_ones_check(standard):
    go = threading.Event()
    large = exchange._CHECKER.submit(go.wait, 60)
    try:
        standard.ask(message(chat(grammar='root ::= "a"')))
        assert not large.done()
    finally:
        go.set()


@pytest.mark.parametrize("model", ["stand-in", "another"])
def test_one_large_request_at_a_time_is_held_parsed(standard, monkeypatch, model):
    parse, calls, alive, go = minimal.parse, [], [], threading.Event()

    def counted(*request):
        if not threading.current_thread().name.startswith("check"):  # The stand-in model's.
            return parse(*request)
        alive.append(sum(call() is not None for call in calls))
        calls.append(weakref.ref(call := parse(*request)))
        return call

    def queued(*job):
        futures.append(submit(*job))
        return futures[-1]

    futures, submit = [], exchange._CHECKER.submit
    monkeypatch.setattr(minimal, "parse", counted)
    monkeypatch.setattr(exchange._CHECKER, "submit", queued)
    submit(go.wait, 60)
    inner = message(chat("x" * exchange.LARGE, model=model))
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(standard.ask, [inner] * 4)
        wait_until(lambda: len(futures) == 4)
        go.set()
        assert {answer.status for answer in answers} == {200 if model == "stand-in" else 404}
    assert alive == [0] * 4


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
def test_what_the_filter_holds_of_a_stream_counts_too(standard, shared, monkeypatch, kind):
    async def model(request):
        body = event("x" * (2 << 20)) + DONE
        whole = body[6 : -len(DONE)]
        return web.Response(body=whole if "json" in kind else body, content_type=kind)

    def answer():
        inner = message(chat(), fields=[cover.request_field(cover.Mode.STREAM)])
        reader = cover.Unshaper()
        data = reader.feed(standard.ask(inner, chunked=True).content)
        reader.finish()
        return data

    with scripted_model(shared, model):
        assert len(answer()) > 2 << 20
        monkeypatch.setattr(memory, "MAX_BUFFERED", 1 << 20)
        with pytest.raises(Truncated):
            answer()


def stream_of(standard, document):
    sealed, opener = standard.seal(message(document), chunked=True)
    decoder = bhttp.ResponseDecoder()
    headers = {"content-type": media.CHUNKED_REQUEST}
    with standard.http.stream("POST", standard.url, content=sealed, headers=headers) as response:
        for piece in response.iter_raw():
            if content := decoder.feed(opener.feed(piece)):
                yield content
    yield decoder.feed(opener.finish())


def test_a_standard_client_gets_each_event_as_it_comes(standard, shared):
    go_on = threading.Event()

    async def model(request):
        response = await begin_stream(request)
        await response.write(event("one"))
        await wire.until(go_on.is_set)
        await response.write(DONE)
        return response

    with scripted_model(shared, model):
        stream = stream_of(standard, chat(stream=True))
        assert next(stream) == event("one")
        go_on.set()
        assert b"".join(stream) == DONE


def test_a_fast_models_events_all_arrive_in_order_even_if_it_then_pauses(standard, shared):
    events, go_on = [event(str(number)) for number in range(100)], threading.Event()

    async def model(request):
        response = await begin_stream(request)
        for each in events:
            await response.write(each)
            await asyncio.sleep(0.002)
        await wire.until(go_on.is_set)
        await response.write(DONE)
        return response

    with scripted_model(shared, model):
        received = b""
        for piece in stream_of(standard, chat(stream=True)):
            received += piece
            if received == b"".join(events):
                go_on.set()
    assert received == b"".join(events) + DONE


@pytest.mark.parametrize("cleanly", [False, True])
def test_a_stream_that_the_model_cuts_has_no_final_chunk(standard, shared, cleanly):
    async def model(request):
        response = await begin_stream(request)
        await response.write(event("one"))
        if not cleanly:
            server.abort(request)
        return response

    with scripted_model(shared, model):
        with pytest.raises(httpx.RemoteProtocolError):
            list(stream_of(standard, chat(stream=True)))
        assert standard.ask(message(chat(stream=True))).code == "backend_failed"


def test_a_model_that_redirects_or_is_down_or_silent_gives_a_sealed_error(shared, monkeypatch):
    standard = Standard(shared)

    async def redirecting(request):
        return web.Response(status=307, headers={"location": "https://elsewhere.example"})

    async def silent(request):
        await asyncio.Future()

    async def falls_silent(request):
        # Only now, so that the head has all the time it needs.
        monkeypatch.setattr(answer, "MAX_SILENCE", 0.2)
        await (await begin_stream(request)).write(event("one"))
        await asyncio.Future()

    shared.stop("model")
    assert standard.ask(message(chat())).code == "model_down"
    shared.start("model")
    for model, status in ((redirecting, 502), (falls_silent, 502), (silent, 504)):
        with scripted_model(shared, model):
            assert standard.ask(message(chat(stream=True))).status == status


def test_a_models_error_passes_inside_the_seal_without_its_headers(standard, shared):
    async def model(request):
        return web.json_response({"error": "no"}, status=429, headers={"x-request-id": "7"})

    with scripted_model(shared, model):
        opened = standard.ask(message(chat()))
    assert opened == (429, {"content-type": "application/json"}, b'{"error": "no"}')


def test_an_answer_past_its_limit_is_refused(standard, monkeypatch):
    monkeypatch.setattr(answer, "MAX_WHOLE_ANSWER", 1000)
    assert standard.ask(message(chat("x" * 2000))).code == "answer_too_large"


@pytest.mark.parametrize("fields", [(), [cover.request_field(cover.Mode.STREAM)]])
def test_a_slow_reader_slows_the_model(standard, shared, fields):
    written = []

    async def model(request):
        response = await begin_stream(request)
        while True:
            await response.write(event("x" * 65536))
            written.append(65536)

    sealed, _ = standard.seal(message(chat(stream=True), fields=fields), chunked=True)
    headers = {"content-type": media.CHUNKED_REQUEST}
    with (
        scripted_model(shared, model),
        standard.http.stream("POST", standard.url, content=sealed, headers=headers),
    ):
        wait_until(lambda: written)
        total = 0
        while total != (total := sum(written)):
            assert total < 64 << 20  # What the sockets' buffers can hold, generously.
            time.sleep(0.3)


def test_old_keys_work_during_the_overlap_and_not_after(sandbox, monkeypatch):
    standard, node = Standard(sandbox), sandbox.parties["node-1"]
    old = standard.key()
    node.keys.live[0].born -= keys.ROTATE_AFTER
    wait_until(lambda: standard.key() != old)
    assert standard.ask(message(chat()), old).status == 200
    node.keys.live[1].born -= keys.LIFETIME
    on_loop(sandbox, node.keys.age)
    assert standard.post(standard.seal(message(chat()), old)[0]).status_code == 400


def test_a_request_that_was_arriving_when_its_key_went_is_not_run(sandbox):
    standard = Standard(sandbox)
    sealed, opener = standard.seal(message(chat()))

    def pieces():
        yield sealed[:50]
        time.sleep(0.3)
        on_loop(sandbox, sandbox.parties["node-1"].keys.replace)
        yield sealed[50:]

    response = standard.post(pieces())
    assert response.status_code == 400 or standard.open(response, opener).code == "stale_key"
    assert not prompts(sandbox)


def test_tls_and_the_relays_credential_come_from_the_environment(sandbox, monkeypatch):
    identity, real = wire.identity(), running.node.GatewayNode
    environment = {
        "UNDERSEAL_TLS_CERTIFICATE": identity.certificate.decode(),
        "UNDERSEAL_TLS_KEY": identity.key.decode(),
        "UNDERSEAL_RELAY_CREDENTIAL": "older sesame",
    }
    monkeypatch.setattr(
        running.node, "GatewayNode", lambda c, platform, _: real(c, platform, environment)
    )
    sandbox.stop("node-1")
    sandbox.start("node-1")
    standard = Standard(sandbox)
    standard.url = standard.url.replace("http:", "https:")
    standard.http = httpx.Client(verify=identity.client, trust_env=False)
    metrics = httpx.URL(standard.url).join("/metrics")
    for wrong in ({}, {"authorization": "Bearer sesam"}, {"authorization": b"Bearer \xff"}):
        assert standard.http.get(standard.url, headers=wrong).status_code == 403
        assert standard.http.post(standard.url, headers=wrong).status_code == 403
        assert standard.http.get(metrics, headers=wrong).status_code == 403
    assert standard.http.get(metrics, headers={"authorization": "Bearer older"}).status_code == 200
    standard.http.headers["authorization"] = "Bearer sesame"
    assert standard.ask(message(chat())).status == 200
