"""llama.cpp, Ollama and vLLM behind the gateway: what they survive, and what they keep to."""

import base64
import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path
from random import Random

import httpx
import pytest

import underseal
from servers import real, survival
from servers.survival import send
from support import generated
from underseal_core.errors import Refusal
from underseal_core.minimal.table.rules import Unfit
from underseal_core.protocol.gateway_config import PROMPT_BYTES
from underseal_gateway.backends.local import LocalBackend
from underseal_gateway.request.fitting import room, schemas
from underseal_gateway.request.fitting.compilers import COMPILERS, Budget
from underseal_sandbox import Sandbox
from underseal_sandbox.served import served

pytestmark = pytest.mark.timeout(600)

CHAT = "/v1/chat/completions"


def asking(path, text="Hello", **more):
    messages = [{"role": "user", "content": text}]
    if path in ("/v1/completions", "/api/generate"):
        return {"model": real.MODEL, "prompt": text, "stream": False, **more}
    key = "input" if path == "/v1/responses" else "messages"
    return {"model": real.MODEL, key: messages, "stream": False, **more}


def routes(server):
    own = ["/api/chat", "/api/generate"] * (server.name == "ollama")
    return [CHAT, "/v1/completions", "/v1/responses", "/v1/messages", *own]


def client(sandbox):
    return underseal.Client(sandbox.service, allow_shared_cache=True)


def until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_generated_requests_leave_it_up(server):
    tally, fatal = survival.run(server, 250)
    assert not fatal
    assert tally[200] > 150


@pytest.mark.parametrize("server", ["llama.cpp"], indirect=True)
def test_without_the_guard_the_same_run_ends_it(server, monkeypatch):
    def unguarded(running, path, body):
        return running.http.post(path, json={"model": real.MODEL, **body})

    monkeypatch.setattr(survival, "send", unguarded)
    monkeypatch.setattr(generated, "request", lambda *_: (CHAT, asking(CHAT, mirostat=3)))
    assert survival.run(server, 1)[1]


@pytest.mark.parametrize("server", ["llama.cpp"], indirect=True)
def test_no_continued_turn_ends_it(server):
    function = {"name": "f", "parameters": holding({})}
    tools = {"tools": [{"type": "function", "function": function}]}
    own = {"tools": [{"name": "f", "input_schema": holding({})}]}
    asked = [
        *((CHAT, tools | {"tool_choice": choice}) for choice in ("auto", "none", "required")),
        *(("/v1/messages", own | {"tool_choice": {"type": kind}}) for kind in ("auto", "any")),
        (CHAT, {"grammar": 'root ::= "a"'}),
        (CHAT, {"json_schema": {"type": "null"}}),
        (CHAT, {"response_format": {"type": "json_object"}, "continue_final_message": True}),
        ("/v1/responses", {"text": {"format": {"type": "json_object"}}}),
    ]
    ending = {"role": "assistant", "content": "<|im_end|>"}
    after = ({"role": r, "content": c} for r in ("user", "system") for c in ([], "", "<|im_end|>"))
    passed = 0
    for (path, more), last in product(asked, [[], *([each] for each in after)]):
        body = {"input" if path == "/v1/responses" else "messages": [ending, *last], **more}
        with suppress(Refusal):
            passed += send(server, path, body, max_output_tokens=1).is_success
    assert server.process.poll() is None
    assert passed > 30


@pytest.mark.parametrize("server", ["vllm"], indirect=True)
def test_no_length_of_a_list_ends_its_sampler(server):
    passed = 0
    for count in (64, 127, 128, 129, 256, 257, 1024):
        numbers = list(range(100, 100 + count))
        lists = dict.fromkeys(("stop_token_ids", "allowed_token_ids", "logprob_token_ids"), numbers)
        lists["logit_bias"] = dict.fromkeys(map(str, numbers), 1)
        lists["bad_words"] = [f"w{number}" for number in numbers]
        for name, value in lists.items():
            body = asking(CHAT, max_tokens=2, min_tokens=1, **{name: value})
            with suppress(Refusal):
                answer = send(server, CHAT, body)
                assert answer.status_code in (200, 400), (name, count)
                passed += answer.is_success
    assert passed >= 16


def holding(properties, **more):
    return {"type": "object", "properties": properties, **more}


def largest():
    """Yields schemas at each limit of the subset."""
    name, deep = "n" * schemas.MAX_NAME, {"type": "null"}
    for _ in range(schemas.MAX_DEPTH - 1):
        deep = holding({name: deep}, additionalProperties=True)
    yield deep
    many = {f"{n}{name}"[: len(name)]: {"type": "boolean"} for n in range(schemas.MAX_PROPERTIES)}
    yield holding(many, additionalProperties=True)
    yield holding({f"{first}{name[:99]}": {} for first in "abcd"}, additionalProperties=True)
    yield {"enum": [f"{n}{name}"[:60] for n in range(schemas.MAX_CHOICES)]}
    bounds = {"type": "integer", "minimum": -876_543_212_345_678, "maximum": 876_543_212_345_678}
    yield holding({f"n{n}": bounds for n in range(90)})
    yield holding({f"an_optional_field_{n}": {"type": ["string", "null"]} for n in range(200)})
    chain = {f"d{n}": holding({"a": {"$ref": f"#/$defs/d{n + 1}"}}) for n in range(127)}
    yield {"$ref": "#/$defs/d0", "$defs": chain | {"d127": {"type": "null"}}}
    yield {"type": "array", "items": {"type": "string", "maxLength": 1500}, "maxItems": 1500}
    for pattern in ("^[a-z]{1,1490}$", "^" + "(" * 32 + "a" + ")" * 32 + "$", "a.*b.*c"):
        yield {"type": "string", "pattern": pattern}


def test_the_largest_schemas_that_pass_leave_it_up(server):
    processes, passed = server.processes(), 0
    for schema in largest():
        wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        tools = [
            {"type": "function", "function": {"name": "f", "parameters": holding({"a": schema})}}
        ]
        for more in ({"response_format": wanted}, {"tools": tools, "tool_choice": "required"}):
            try:
                answer = send(server, CHAT, asking(CHAT, max_tokens=4, temperature=0, **more))
            except Refusal as refusal:
                assert "tools" not in more, refusal  # noqa: PT017
                continue
            assert answer.status_code in (200, 400), (str(schema)[:80], answer.text[:300])
            passed += answer.is_success
    assert processes <= server.processes()
    assert not server.dropped_grammar()
    assert passed >= 18


@pytest.mark.parametrize("server", ["llama.cpp"], indirect=True)
def test_no_grammar_is_longer_than_the_gateway_reckons(server):
    """Ollama has this converter too, but does not show what it wrote."""
    measured = 0
    for schema in [*largest(), *(generated.schema(Random(seed)) for seed in range(200))]:
        with suppress(Unfit):
            written = schemas.Schemas(COMPILERS["llama.cpp"], Budget()).of_answer(schema)
            asked = {"prompt": [0], "n_predict": 0, "json_schema": written}
            grammar = server.http.post("/completion", json=asked).json()["generation_settings"]
            assert 0 < len(grammar["grammar"].encode()) <= room.grammar_size(written), schema
            measured += 1
    assert measured > 80


def test_an_answer_follows_its_rewritten_pattern(server):
    schema = holding({"a": {"type": "string", "pattern": r'^(?:x|y)\d{2}"$'}}, required=["a"])
    named = {"name": "s", "schema": schema | {"additionalProperties": False}}
    body = asking("/v1/responses", text="Hello", max_output_tokens=400, temperature=0)
    body["text"] = {"format": {"type": "json_schema", **named}}
    written = send(server, "/v1/responses", body).json()["output"][0]["content"][0]["text"]
    value = json.loads(written)["a"]
    assert (value[0] in "xy", value[1:3].isdigit(), value[3:]) == (True, True, '"')


def written(answer):
    usage = answer.json().get("usage") or answer.json()
    return next(
        usage[k] for k in ("completion_tokens", "output_tokens", "eval_count") if k in usage
    )


def test_the_cap_holds_on_every_route(server):
    for path in routes(server):
        names = "max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"
        greedy = dict.fromkeys(names, 50) | {"options": {"num_predict": 50}}
        for more in ({}, greedy):
            body = asking(path, temperature=0, **more)
            assert written(send(server, path, body, max_output_tokens=3)) == 3, path
    assert written(send(server, CHAT, asking(CHAT, max_completion_tokens=2, temperature=0))) == 2


def test_a_prompt_past_the_context_is_an_error(server, service):
    short = {"max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}}
    with client(service) as http:
        for path in routes(server):
            for words, status in ((real.CONTEXT - 200, 200), (real.CONTEXT + 1, 400)):
                answer = http.post(path, json=asking(path, " hi" * words, temperature=0, **short))
                assert answer.status_code == status, (path, answer.text)
            assert "context" in answer.text
        # Ollama would leave out the early messages.
        turns = [{"role": role, "content": " hi" * 900} for role in ("user", "assistant") * 3][:-1]
        assert http.post(CHAT, json=asking(CHAT, **short) | {"messages": turns}).status_code == 400


@pytest.mark.parametrize("server", ["llama.cpp"], indirect=True)
def test_long_prompts_at_once_fail_nobody(server, service):
    body = asking(CHAT, " hi" * (real.CONTEXT - 100), max_tokens=4, temperature=0)
    with client(service) as http, ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda _: http.post(CHAT, json=body), range(6))
        assert {answer.status_code for answer in answers} == {200}


@pytest.mark.parametrize("server", ["llama.cpp"], indirect=True)
@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_a_finished_prompt_leaves_its_slot(server, service, path):
    def reused():
        body = asking(CHAT, "a secret " * 20, max_tokens=1, temperature=0, cache_prompt=True)
        answers = (server.http.post(CHAT, json=body | {"id_slot": n}) for n in range(real.SLOTS))
        return max(answer.json()["timings"]["cache_n"] for answer in answers)

    for n in range(real.SLOTS):  # Other tests go round the gateway, and leave their prompts.
        server.http.post("/completion", json={"prompt": [0], "n_predict": 0, "id_slot": n})
    slots = service.parties["node-1"].backends.seats[real.MODEL].slots
    with client(service) as http:
        assert http.post(path, json=asking(path, "a secret " * 20, max_tokens=1)).is_success
    until(lambda: not any(slot.dirty or slot.erasing for slot in slots))
    assert reused() == 0
    assert reused() > 40
    assert server.http.post("/slots/0?action=save", json={"filename": "a"}).status_code == 501


def test_while_it_is_dead_its_node_turns_prompts_away(server, service):
    body = asking(CHAT, max_tokens=1, temperature=0)
    health = f"{service.plan.url('node-1')}/healthz"
    with client(service) as http:
        assert http.post(CHAT, json=body).is_success
        engine = server.processes() - {server.process.pid} if server.name == "vllm" else ()
        for process in engine or [server.process.pid]:
            os.kill(process, signal.SIGKILL)
        server.process.wait(120)  # It exits, with whatever status, so `restart: always` acts.
        until(lambda: httpx.get(health, trust_env=False).status_code == 503)
        assert http.post(CHAT, json=body).json()["error"]["code"] == "model_down"
        server.stop()
        server.start()
        until(lambda: httpx.get(health, trust_env=False).is_success)
        assert http.post(CHAT, json=body).is_success


def test_the_sandbox_finds_out_which_server_it_has(server):
    context = None if server.name == "ollama" else real.CONTEXT
    assert served(server.origin, None, None) == (real.MODEL, server.name, context)
    with pytest.raises(underseal.Error, match="--server says"):
        served(server.origin, None, "vllm" if server.name == "ollama" else "ollama")


def test_llama_cpp_reads_an_image_with_its_second_file():
    pixel = generated.png(1, 1)
    url = f"data:image/png;base64,{base64.b64encode(pixel).decode()}"
    image = [{"type": "image_url", "image_url": {"url": url}}]
    body = asking(CHAT, image, max_tokens=1, temperature=0)
    with (
        real.serve("llama.cpp", {"--mmproj": real.TINY / "mmproj.gguf"}) as server,
        Sandbox(backend=server.origin, model=real.MODEL) as sandbox,
        client(sandbox) as http,
    ):
        assert http.post(CHAT, json=body).json()["usage"]["prompt_tokens"] > 16
        slots = sandbox.parties["node-1"].backends.seats[real.MODEL].slots
        until(lambda: not any(slot.dirty or slot.erasing for slot in slots))


def test_llama_cpp_embeds_odd_inputs_and_keeps_none():
    inputs = "", [], [""], [-1], [10**6], [[]], [[1], []], " hi" * real.CONTEXT, ["a secret"] * 9
    shown = {"--no-slots": False, "LLAMA_SERVER_SLOTS_DEBUG": 1}
    with (
        real.serve("llama.cpp", {"--embeddings": None, "--pooling": "mean", **shown}) as server,
        Sandbox(backend=server.origin, slots=real.SLOTS, relay_rate=0) as sandbox,
        client(sandbox) as http,
    ):
        for norm, given in product((-1, 16), inputs):
            body = {"model": real.MODEL, "input": given, "embd_normalize": norm}
            answer = http.post("/v1/embeddings", json=body)
        assert len(answer.json()["data"]) == 9
        slots = sandbox.parties["node-1"].backends.seats[real.MODEL].slots
        until(lambda: not any(slot.dirty or slot.erasing for slot in slots))
        assert "secret" not in server.http.get("/slots").text
        server.http.post("/v1/embeddings", json={"input": "a secret"})
        assert "secret" in server.http.get("/slots").text


def test_no_prompt_reads_weights_from_the_hosts_disk(server):
    mapped = "".join(Path(f"/proc/{each}/maps").read_text() for each in server.processes())
    assert "libc.so" in mapped
    assert not re.search(r"\.gguf|/blobs/|\.safetensors", mapped)


@pytest.mark.parametrize("server", ["llama.cpp"], indirect=True)
def test_llama_cpp_has_the_stack_for_all_that_a_context_can_nest(server):
    """The gateway refuses these, but a model can write as much itself."""
    function = {"name": "f", "parameters": {"type": "object"}}
    begun = '<tool_call>\n{"name": "f", "arguments": {"a":' + "[" * 8 * real.CONTEXT
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": begun}]
    tools = [{"type": "function", "function": function}]
    server.http.post(CHAT, json={"max_tokens": 1, "tools": tools, "messages": messages})
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("name", ["llama.cpp", "ollama"])
def test_the_longest_word_ends_no_tokeniser(name, tmp_path):
    """The tokenisers of GPT-4o and its kin match a word by recursion."""
    weights = (real.TINY / "model.gguf").read_bytes()
    (tmp_path / "model.gguf").write_bytes(weights.replace(b"smollm", b"gpt-4o", 1))
    body = {
        "model": real.MODEL,
        "messages": [{"role": "user", "content": "a" * (PROMPT_BYTES - 200)}],
    }
    with real.serve(name, weights=tmp_path) as server:
        before = server.processes()
        path = "/api/chat" if name == "ollama" else CHAT
        answer = server.http.post(path, json=body | {"truncate": False, "stream": False})
        assert ("context" in answer.text, server.processes()) == (True, before)


def test_llama_cpp_holds_no_input_when_the_next_comes(monkeypatch):
    async def post(self, path, *given):
        held.append("secret" in server.http.get("/slots").text)
        return await original(self, path, *given)

    held, original = [], LocalBackend.post
    options = {"--embeddings": None, "--pooling": "last", "--no-slots": False}
    monkeypatch.setattr(LocalBackend, "post", post)
    with (
        real.serve("llama.cpp", options | {"LLAMA_SERVER_SLOTS_DEBUG": 1}) as server,
        Sandbox(backend=server.origin, slots=real.SLOTS, relay_rate=0) as sandbox,
        client(sandbox) as http,
        ThreadPoolExecutor(4) as pool,
    ):
        body = {"model": real.MODEL, "input": ["a secret"] * 3}
        answers = pool.map(lambda _: http.post("/v1/embeddings", json=body), range(12))
        assert {answer.status_code for answer in answers} == {200}
    assert held == [False] * 12
