"""What real SDKs send for one task is equal once minimised, apart from what changes the answer."""

import base64
import json
import struct
from pathlib import Path

import pytest

from support.request_table import either_table  # noqa: F401
from underseal_core import minimal
from underseal_core.errors import FormatError
from underseal_core.protocol.manifest import Model

pytestmark = pytest.mark.usefixtures("either_table")

RECORDED = json.loads((Path(__file__).parent / "recorded/requests.json").read_text())["requests"]
MODEL = Model("m", "0" * 64, "vllm")
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def call(path, document):
    return minimal.parse("POST", path, [], json.dumps({"model": "m", **document}).encode())


def sent(path, document, model=MODEL):
    once = call(path, document).minimal(model)[1]
    assert call(path, json.loads(once)).minimal(model)[1] == once
    return once


@pytest.mark.parametrize("task", RECORDED)
def test_the_recorded_requests_are_equal_but_for_schemas_and_usage(task):
    bodies = set()
    for body in RECORDED[task].values():
        document = json.loads(body)
        # The two differences that docs/requests.md lists for these recordings.
        document.get("stream_options", {}).pop("include_usage", None)
        for tool in document.get("tools", ()):
            tool = tool.get("function", tool)
            tool["input_schema" if "input_schema" in tool else "parameters"] = {}
            tool.pop("strict", None)
        bodies.add(sent(task.split()[0], document))
    assert len(bodies) == 1
    assert b"Sunny" in bodies.pop() or not task.endswith("tool")


def said(role="user", **fields):
    return {"messages": [{"role": role, **fields}]}


def called(*ids, arguments="{}"):
    calls = [{"id": one, "function": {"name": "f", "arguments": arguments}} for one in ids]
    results = [{"role": "tool", "tool_call_id": one, "content": "ok"} for one in reversed(ids)]
    return {"messages": [{"role": "assistant", "tool_calls": calls}, *results]}


@pytest.mark.parametrize(
    ("path", "one", "other"),
    [
        (CHAT, said(content="a"), said(content="a", name="alice")),
        (CHAT, said(content="a"), said(content=[{"type": "text", "text": "a", "id": "1"}])),
        (CHAT, said("assistant", content="a"), said("assistant", content="a", tool_calls=[])),
        (CHAT, said(tool_calls=[{}]), said(content="", tool_calls=[{"type": "function"}])),
        (CHAT, called("a", "b"), called("toolu_9", "call00001")),
        (CHAT, called("a", arguments='{"a":[1.0]}'), called("a", arguments=' {"a": [ 1.0]}\n')),
        (CHAT, {}, {"n": 1, "stop": [], "logprobs": False, "logit_bias": {}, "tools": []}),
        (CHAT, {}, {"response_format": {"type": "text"}, "tool_choice": "auto"}),
        (CHAT, {}, {"stream_options": {"include_usage": False, "include_obfuscation": True}}),
        (CHAT, {"stop": "a"}, {"stop": ["a"]}),
        (RESPONSES, {}, {"text": {"format": {"type": "text"}}, "truncation": "disabled"}),
        (MESSAGES, {}, {"stop_sequences": [], "tools": []}),
        (MESSAGES, {"tools": [{"name": "f"}]}, {"tools": [{"type": "custom", "name": "f"}]}),
        ("/v1/embeddings", {"input": "a"}, {"input": ["a"], "encoding_format": "base64"}),
        ("/api/chat", said(), said(content="", images=[], name="alice") | {"options": {}}),
    ],
)
def test_two_ways_to_ask_the_same_are_sent_alike(path, one, other):
    assert sent(path, one) == sent(path, other)


@pytest.mark.parametrize(
    ("path", "one", "other"),
    [
        (CHAT, said("tool", name="f"), said("tool")),
        (CHAT, said(content="ab"), said(content=[{"type": "text", "text": t} for t in "ab"])),
        (CHAT, said(content="a"), said(content=[{"type": "refusal", "refusal": "a"}])),
        (CHAT, called("a", "b"), called("a", "a")),
        (CHAT, called("functions.f:0"), called("a")),
        (CHAT, called("a", arguments='{"a":"b c"}'), called("a", arguments='{"a":"bc"}')),
        (CHAT, called("a", arguments="{ no json"), called("a", arguments="{nojson")),
        (CHAT, {}, {"tool_choice": "none"}),
        (CHAT, {}, {"temperature": 1}),  # Servers differ in what they assume.
        (CHAT, {}, {"parallel_tool_calls": True}),
        (MESSAGES, {}, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
        ("/v1/embeddings", {"input": [1]}, {"input": "1"}),
        ("/v1/embeddings", {}, {"encoding_format": "bytes"}),
    ],
)
def test_what_could_change_the_answer_is_kept(path, one, other):
    assert sent(path, one) != sent(path, other)


def test_each_result_still_answers_its_own_call():
    asked, *results = json.loads(sent(CHAT, called("x", "y")))["messages"]
    assert [one["id"] for one in asked["tool_calls"]] == ["call00001", "call00002"]
    assert [one["tool_call_id"] for one in results] == ["call00002", "call00001"]


def test_a_system_message_is_not_lost_beside_instructions_or_alone():
    system, user = ({"role": role, "content": role} for role in ("system", "user"))
    for asked in ({"instructions": "i", "input": [system, user]}, {"input": [system]}):
        kept = json.loads(sent(RESPONSES, asked))
        assert kept["input"][0]["content"] == "system"
        assert kept.get("instructions") == asked.get("instructions")


def test_a_release_whose_template_reads_names_can_have_them():
    model = Model("m", "0" * 64, "vllm", extra_fields=("messages.name",))
    assert b'"name":"alice"' in sent(CHAT, said(content="a", name="alice"), model)


def test_arguments_nested_too_deep_to_read_pass_as_they_are():
    assert b"[ " * 100_000 in sent(CHAT, called("a", arguments="[ " * 100_000))


@pytest.mark.parametrize("asked", [{}, {"encoding_format": "float"}])
def test_the_gateway_leaves_floats_to_a_client_that_asks_for_them(asked):
    assert call("/v1/embeddings", asked).checked(MODEL).get("encoding_format") is None


def test_vectors_are_unpacked_and_the_rest_of_the_answer_is_kept():
    packed = base64.b64encode(struct.pack("<3f", 0.5, -2, 0.1)).decode()
    data = [{"embedding": packed, "index": 0, "encoding_format": "base64"}, {"embedding": [1.25]}]
    answer = json.loads(minimal.as_floats(json.dumps({"data": data, "usage": {"n": 1}}).encode()))
    floats = [0.5, -2.0, 0.10000000149011612]
    assert answer == {"data": [{"embedding": floats, "index": 0}, data[1]], "usage": {"n": 1}}


@pytest.mark.parametrize("data", ["1", "[{}]", '[{"embedding":"AAA="}]', '[{"embedding":"!"}]'])
def test_an_answer_with_no_vectors_is_an_error(data):
    with pytest.raises(FormatError, match="no list of embeddings"):
        minimal.as_floats(b'{"data":%s}' % data.encode())
