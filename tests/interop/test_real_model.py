"""The official SDKs, through relay and gateway, to llama.cpp with a real model."""

import json
import re

import httpx
import pytest

import underseal
from support import llama
from support.llama import MODEL
from underseal_core import minimal
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import for_server
from underseal_sandbox import Sandbox

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CHAT = {"model": MODEL, "messages": QUESTION, "max_tokens": 7, "temperature": 0}
MESSAGE = {"model": MODEL, "messages": QUESTION, "max_tokens": 7, "extra_body": {"temperature": 0}}
RESPONSE = {"model": MODEL, "input": QUESTION, "max_output_tokens": 7, "temperature": 0}
ANSWER = "The capital of France is Paris."
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"model": MODEL, "prompt": "The capital of France is", "max_tokens": 7},
    "/v1/responses": RESPONSE,
    "/v1/messages": CHAT,
}

backend = llama.llama


@pytest.fixture(scope="module")
def service(backend):
    with Sandbox(backend=backend, model=MODEL) as sandbox:
        yield sandbox.service


def whole(pieces):
    assert len(pieces) >= 7
    return "".join(piece or "" for piece in pieces)


def test_openai(service):
    with underseal.openai_client(service) as ai:
        stream = ai.chat.completions.create(**CHAT, stream=True)
        assert whole([chunk.choices[0].delta.content for chunk in stream]) == ANSWER
        with ai.responses.stream(**RESPONSE) as events:
            assert whole([getattr(event, "delta", "") for event in events]) == ANSWER
            assert events.get_final_response().output_text == ANSWER


async def test_async_openai(service):
    async with underseal.async_openai_client(service) as ai:
        stream = await ai.chat.completions.create(**CHAT, stream=True)
        assert whole([chunk.choices[0].delta.content async for chunk in stream]) == ANSWER
        assert (await ai.responses.create(**RESPONSE)).output_text == ANSWER


def test_anthropic(service):
    with underseal.anthropic_client(service) as claude:
        with claude.messages.stream(**MESSAGE) as stream:
            assert whole(list(stream.text_stream)) == ANSWER
            read = stream.get_final_message().usage.input_tokens
        assert claude.messages.count_tokens(model=MODEL, messages=QUESTION).input_tokens == read


async def test_async_anthropic(service):
    async with (
        underseal.async_anthropic_client(service) as claude,
        claude.messages.stream(**MESSAGE) as stream,
    ):
        assert whole([piece async for piece in stream.text_stream]) == ANSWER


def test_structured_output_follows_the_order_of_the_schema(service):
    schema = {
        "type": "object",
        "properties": {"user": {"const": "u"}, "capital": {"enum": ["Paris"]}},
        "required": ["user", "capital"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    with underseal.openai_client(service) as ai:
        answer = ai.chat.completions.create(**CHAT | {"max_tokens": 60}, response_format=wanted)
    members = json.loads(answer.choices[0].message.content)
    assert list(members.items()) == [("user", "u"), ("capital", "Paris")]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", ROUTES)
def test_answers_tell_nothing_of_the_server(service, path, stream):
    with underseal.Client(service) as http:
        answer = http.post(path, json=ROUTES[path] | {"stream": stream, "temperature": 0})
    assert answer.status_code == 200
    assert MODEL in answer.text
    text = answer.text.replace('{"cached_tokens":0,"cache_write_tokens":0}', "")
    for word in ("fingerprint", "timings", "cache"):
        assert word not in text


# So that a repeat meets the slot of the first request.
ONE_SLOT = (*llama.PRIVATE, "--parallel", "1")


def cached_tokens(backend, asked):
    """What the server itself reports; a gateway would hide it."""
    url = f"{backend}/v1/chat/completions"
    return httpx.post(url, content=asked, trust_env=False, timeout=60).json()["timings"]["cache_n"]


def test_a_repeated_prompt_has_no_cache_hit():
    # A request can override the server's flag, so it is the table that keeps the cache apart.
    asked = json.dumps(CHAT | {"max_tokens": 1, "cache_prompt": True}).encode()
    call = minimal.parse("POST", "/v1/chat/completions", [], asked)
    fitted = for_server(call, Model(MODEL, "0" * 64, "llama.cpp"))
    with llama.serve(ONE_SLOT) as backend:  # With no gateway, which would erase it meanwhile.
        cached_tokens(backend, asked)
        assert cached_tokens(backend, asked) > 0
        assert cached_tokens(backend, fitted.body) == 0


def test_nor_does_one_repeated_through_the_gateway():
    def prompt_tokens_computed(backend):
        metrics = httpx.get(f"{backend}/metrics", trust_env=False).text
        return int(re.search(r"^llamacpp:prompt_tokens_total (\d+)", metrics, re.MULTILINE)[1])

    with (
        llama.serve([*ONE_SLOT, "--metrics"]) as backend,
        Sandbox(backend=backend, model=MODEL) as sandbox,
        underseal.Client(sandbox.service) as http,
    ):
        read = 0
        for path in ["/v1/chat/completions", "/v1/messages"] * 2:
            asked = CHAT | {"max_tokens": 1, "cache_prompt": True}
            usage = http.post(path, json=asked).json()["usage"]
            read += usage.get("prompt_tokens") or usage["input_tokens"]
        # Erasing a slot adds one token. A hit would save over thirty.
        assert read <= prompt_tokens_computed(backend) < read + 30
