import json
import re

import pytest

from support.request_table import reading_all
from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.minimal import multipart
from underseal_core.protocol.gateway_config import TokenConfig
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import for_server

CHAT = "/v1/chat/completions"
MODEL = Model("m", "0" * 64, "ollama")
CAP = TokenConfig(max_output_tokens=100)


def parse(path, body):
    return minimal.parse("POST", path, [], json.dumps({"model": "m", **body}).encode())


def sent(path, body):
    return json.loads(for_server(parse(path, body), reading_all(path))[1])


def refusal(path, body):
    with pytest.raises(Refusal) as caught:
        sent(path, body)
    return caught.value


def turn(text):
    return {"messages": [{"role": "user", "content": text}]}


def test_each_server_is_kept_from_its_cache():
    call = parse(CHAT, {"cache_prompt": True, "cache_salt": "shared"})

    def asked(server):
        return json.loads(for_server(call, Model("m", "0" * 64, server))[1])

    assert asked("llama.cpp")["cache_prompt"] is False
    salts = {asked("vllm")["cache_salt"] for _ in range(3)}
    assert len(salts) == 3
    assert all(re.fullmatch("[0-9a-f]{64}", salt) for salt in salts)
    assert asked("ollama") == json.loads(call.minimal(MODEL)[1])


def chat_limit(tokens):
    return {"max_tokens": tokens, "max_completion_tokens": tokens}


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (CHAT, {}, chat_limit(100)),
        (CHAT, {"max_tokens": 7}, chat_limit(7)),
        (CHAT, {"max_tokens": 10**6, "max_completion_tokens": 7}, chat_limit(7)),
        (CHAT, {"max_tokens": 7, "max_completion_tokens": 10**30}, chat_limit(100)),
        (CHAT, {"max_tokens": -1, "n": 3}, chat_limit(33)),
        ("/v1/completions", {"max_tokens": None, "prompt": [1, 2, 3]}, {"max_tokens": 100}),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 2, "best_of": 5}, {"max_tokens": 10}),
        ("/v1/completions", {"prompt": [[1], [2]]}, {"max_tokens": 50}),
        ("/v1/completions", {"prompt": []}, {"max_tokens": 100}),
        ("/v1/responses", {"max_output_tokens": 101}, {"max_output_tokens": 100}),
        ("/v1/messages", {"max_tokens": 4096}, {"max_tokens": 100}),
        ("/api/generate", {}, {"options": {"num_predict": 100}}),
        ("/api/chat", {"options": {"num_predict": -2}}, {"options": {"num_predict": 100}}),
        ("/api/chat", {"options": {"num_predict": 0}}, {"options": {"num_predict": 1}}),
        ("/v1/embeddings", {"input": "a", "encoding_format": "base64"}, {}),
    ],
)
def test_the_cap_bounds_all_the_output(path, body, expected):
    call = parse(path, body)
    model = reading_all(path)
    before = call.minimal(model)
    assert json.loads(for_server(call, model, CAP)[1]) == json.loads(before[1]) | expected
    assert for_server(call, model) == before


@pytest.mark.parametrize("body", [{"n": 101}, {"best_of": 2**32 + 1}, {"prompt": ["a"] * 101}])
def test_more_answers_than_the_cap_has_tokens_are_refused(body):
    with pytest.raises(Refusal) as caught:
        for_server(parse("/v1/completions", body), reading_all("/v1/completions"), CAP)
    assert caught.value.code == "too_much_work"


@pytest.mark.parametrize(
    ("path", "fits", "too_much"),
    [
        (CHAT, {"n": 4, **turn("x" * 2000)}, {"n": 5}),
        ("/v1/completions", {"best_of": 4, "prompt": "x" * 2000}, {"best_of": 5}),
        ("/v1/rerank", {"query": "x" * 2000, "documents": ["a"] * 4}, {"documents": ["a"] * 5}),
        ("/v1/score", {"text_1": ["x" * 2000], "text_2": ["a"] * 4}, {"text_2": ["a"] * 5}),
        (
            "/v1/score",
            {"queries": ["x" * 99] * 50, "documents": ["a"] * 50},
            {"queries": "x" * 999},
        ),
        ("/v1/embeddings", {"input": "x" * 9000}, {"input": "x" * 10_000}),
    ],
)
def test_input_counts_as_often_as_the_server_reads_it(path, fits, too_much):
    assert for_server(parse(path, fits), reading_all(path), TokenConfig(None, 10_000, 100))
    with pytest.raises(Refusal, match="one token buys"):
        for_server(parse(path, fits | too_much), reading_all(path), TokenConfig(None, 10_000, 100))


@pytest.mark.parametrize(
    ("path", "name", "most"),
    [
        *((path, "top_logprobs", 20) for path in (CHAT, "/v1/responses", "/api/chat")),
        ("/v1/completions", "logprobs", 20),
        (CHAT, "repeat_last_n", 1 << 20),
    ],
)
def test_numbers_by_which_a_server_allocates_are_bounded(path, name, most):
    assert sent(path, {name: most})
    for value in (most + 1, -2):
        assert f"`{name}` must be from" in refusal(path, {name: value}).message


@pytest.mark.parametrize(
    ("path", "holding"),
    [
        (CHAT, lambda schema: {"json_schema": schema}),
        (CHAT, lambda schema: {"response_format": {"json_schema": {"schema": schema}}}),
        (CHAT, lambda schema: {"structured_outputs": {"json": schema}}),
        (CHAT, lambda schema: {"tools": [{"function": {"parameters": schema}}]}),
        ("/v1/responses", lambda schema: {"text": {"format": {"schema": schema}}}),
        ("/v1/messages", lambda schema: {"tools": [{"input_schema": schema}]}),
        ("/api/chat", lambda schema: {"format": schema}),
    ],
)
def test_schemas_that_overflow_a_servers_stack_are_refused(path, holding):
    def nested(depth):
        return {"items": {"pattern": "(" * depth + ")" * depth}, "description": "(" * 2000}

    tree = {"$ref": "#/d/a", "d": {"a": {"$ref": "#/d/b"}, "b": {"items": {"$ref": "#/d/a"}}}}
    assert sent(path, holding(tree))
    for name in ("Node", "#node", "https://schemas.test/a#/b"):
        assert sent(path, holding({"$ref": name, "b": {"$ref": name}}))
    assert sent(path, holding(nested(1000)))
    assert "groups" in refusal(path, holding(nested(1001))).message
    for endless in (
        {"$ref": "#"},
        {"d": {"a": {"$ref": "#/d/b"}, "b": {"$ref": "#/d/a"}}},
        {"allOf": [{"$ref": "#/allOf/00"}]},
        {"d": [{"$ref": f"#/d/{number + 1}"} for number in range(20)]},
    ):
        assert "`$ref`" in refusal(path, holding(endless)).message


def test_so_are_grammars():
    assert sent(CHAT, {"grammar": "(" * 1000})
    assert "groups" in refusal(CHAT, {"grammar": '(")"' * 1001}).message


def test_the_cap_reaches_a_form():
    content_type, body = multipart.write({"model": "m", "file": multipart.File(b"RIFF", "wav")})
    call = minimal.parse("POST", "/v1/audio/transcriptions", [("content-type", content_type)], body)
    for name in (b"max_tokens", b"max_completion_tokens"):
        assert b'name="%b"\r\n\r\n100\r\n' % name in for_server(call, MODEL, CAP)[1]
