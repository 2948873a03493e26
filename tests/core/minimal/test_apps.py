"""What the release's own server would accept is served, and what it would ignore is named."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.vectors import vector
from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.minimal.table.servers import READS
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import for_server

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
OWN = {"type": "function", "name": "f"}
ID = "call00001"


def model(server="vllm"):
    return Model("m", "0" * 64, server)


def parse(path, body):
    return minimal.parse("POST", path, [], json.dumps({"model": "m", **body}).encode())


def minimised(path, body, server="vllm"):
    call = parse(path, body)
    sent = json.loads(call.minimal(model(server))[1])
    return {name: sent[name] for name in sent.keys() - {"model", "store", "stream"}}, call.dropped


@pytest.mark.parametrize(
    ("name", "value", "server"),
    [("dry_base", 1.5, "llama.cpp"), ("bad_words", ["a"], "vllm"), ("reasoning", {}, "ollama")],
)
def test_a_field_goes_only_to_the_server_that_reads_it(name, value, server):
    for other in READS:
        expected = ({name: value}, "") if other == server else ({}, name)
        assert minimised(CHAT, {name: value}, other) == expected


def test_a_harmful_field_is_refused_only_where_it_would_work():
    assert minimised(CHAT, {"lora": [{}]}) == ({}, "lora")
    with pytest.raises(Refusal, match=r"`lora` is refused: .*; leave it out"):
        minimised(CHAT, {"lora": [{}]}, "llama.cpp")


@pytest.mark.parametrize("server", READS)
def test_history_is_never_lost_in_silence(server):
    for name in ("conversation", "previous_response_id", "thread"):
        with pytest.raises(Refusal, match="send the whole conversation"):
            minimised(RESPONSES, {name: "x"}, server)


def test_the_table_has_a_rule_for_all_that_a_server_reads():
    for paths in READS.values():
        for path, read in paths.items():
            assert read <= ROUTES[path].shape.rules.keys()


def test_a_servers_own_names_cannot_pass_the_cap():
    asked = {"n_predict": 9, "n_cmpl": 2, "max_tokens": 1}
    assert minimised(CHAT, asked, "llama.cpp") == ({"max_tokens": 9, "n": 2}, "")


def test_nested_fields_are_named_once_by_their_place():
    message = {"role": "user", "content": [{"type": "text", "text": "t", "new": 1}], "new": 1}
    asked = {"messages": [message] * 2, "user": "u", "store": False, "unset": None}
    kept = {"messages": [{"role": "user", "content": "t"}] * 2}
    assert minimised(CHAT, asked) == (kept, "messages.content.new, messages.new, user")
    assert minimised(CHAT, {"messages": [{"role": "user", "name": "a"}]})[1] == "messages.name"
    assert minimised(CHAT, {"store": True}) == ({}, "store")
    assert minimised("/api/chat", {"options": {"num_ctx": 9}}, "ollama") == ({}, "options.num_ctx")


def test_dropped_names_stay_text_and_are_bounded():
    asked = {"a\r\nset-cookie: é, <b>": 1, "x" * 9999: 1}
    assert minimised(CHAT, asked)[1] == "a%0D%0Aset-cookie%3A%20%C3%A9%2C%20%3Cb%3E, " + "x" * 64
    many = minimised(CHAT, {f"field{number:04}": 1 for number in range(5000)})[1]
    assert (len(many) <= 1024, many[-14:]) == (True, "field0091, ...")


@pytest.mark.parametrize(
    ("path", "tool"),
    [
        (RESPONSES, {"type": "tool_search", "execution": "client", "parameters": {}}),
        (RESPONSES, {"type": "custom", "name": "c", "format": {"syntax": "lark"}}),
        (RESPONSES, {"type": "namespace", "name": "n", "tools": [OWN]}),
        (RESPONSES, {"type": "shell", "environment": {"type": "local"}}),
        *((RESPONSES, {"type": kind}) for kind in ("local_shell", "shell", "apply_patch")),
        (MESSAGES, {"type": "bash_20250124", "name": "bash"}),
        (MESSAGES, {"type": "text_editor_20990101", "name": "e", "max_characters": 9}),
    ],
)
def test_a_tool_that_the_app_runs_passes(path, tool):
    assert minimised(path, {"tools": [tool]}) == ({"tools": [tool]}, "")


@pytest.mark.parametrize(
    "item",
    [
        {"type": "additional_tools", "role": "developer", "tools": [OWN]},
        {"type": "tool_search_call", "call_id": ID, "execution": "client", "arguments": {"q": 1}},
        {"type": "tool_search_output", "call_id": ID, "tools": [OWN]},
        {"type": "local_shell_call", "call_id": ID, "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "id": ID, "output": "a"},
        {"type": "shell_call_output", "call_id": ID, "output": [{"stdout": "a"}]},
        {"type": "apply_patch_call", "call_id": ID, "operation": {"diff": "+a"}},
        {"type": "agent_message", "author": "a", "recipient": "b", "content": "c"},
    ],
)
def test_and_so_do_its_items(item):
    assert minimised(RESPONSES, {"input": [item]}) == ({"input": [item]}, "")


@pytest.mark.parametrize(
    ("path", "tool", "choice"),
    [
        (CHAT, {"type": "web_search"}, "required"),
        (RESPONSES, {"type": "mcp", "server_url": "https://a.invalid"}, {"type": "mcp"}),
        (RESPONSES, {"type": "tool_search"}, "required"),
        (RESPONSES, {"type": "shell", "environment": {"type": "container_auto"}}, "required"),
        (MESSAGES, {"type": "web_search_20250305", "name": "w"}, {"type": "tool", "name": "w"}),
    ],
)
def test_a_hosted_tool_is_dropped_unless_it_is_needed(path, tool, choice):
    assert minimised(path, {"tools": [tool], "tool_choice": "auto"}) == (
        {},
        f"tools.{tool['type']}",
    )
    with pytest.raises(Refusal, match="`tool_choice` needs a tool"):
        minimised(path, {"tools": [tool], "tool_choice": choice})


def test_a_needed_tool_of_the_apps_own_outlives_a_hosted_one():
    asked = {"tools": [{"type": "web_search"}, OWN], "tool_choice": OWN}
    assert minimised(RESPONSES, asked) == (asked | {"tools": [OWN]}, "tools.web_search")


def at_server(path, body, server):
    return json.loads(for_server(parse(path, body), model(server))[1])


@pytest.mark.parametrize(
    ("server", "field"), [("llama.cpp", "reasoning_content"), ("vllm", "reasoning")]
)
def test_earlier_reasoning_reaches_the_field_that_the_server_reads(server, field):
    parts = [{"type": "reasoning", "reasoning": "hm"}, {"type": "text", "text": "a"}]
    (message,) = at_server(CHAT, {"messages": [{"content": parts}]}, server)["messages"]
    assert message == {"content": parts[1:], field: "hm"}


def test_items_are_fitted_to_a_server_that_would_refuse_them():
    added = {"type": "additional_tools", "tools": [OWN | {"strict": True}]}
    thought = {"type": "reasoning", "encrypted_content": "e"}
    asked = {"tools": [OWN], "input": [added, thought]}
    sent = {server: at_server(RESPONSES, asked, server) for server in READS}
    assert sent["llama.cpp"]["tools"] == sent["ollama"]["tools"] == added["tools"]
    assert (sent["llama.cpp"]["input"], sent["ollama"]["input"]) == ([], [thought])
    assert sent["vllm"]["input"] == [added, {"type": "reasoning", "summary": []}]


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "a"]), max_size=6).map("".join))
def test_half_a_surrogate_pair_becomes_the_replacement_character(text):
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    call = {"function": {"arguments": json.dumps([text])}}
    asked = {"messages": [{"reasoning": text, "tool_calls": [call]}]}
    (message,) = minimised(CHAT, asked)[0]["messages"]
    assert message["reasoning"] == whole
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == [whole]


@pytest.mark.parametrize(
    ("target", "path"),
    [
        *(
            (f"{start}/chat/completions{end}", CHAT)
            for start in ("", "/v1/v1", "//v1/", "/api/v1", "/openai/v1", "/openai/deployments/d")
            for end in ("", "/?api-version=1")
        ),
        ("/anthropic/v1/messages?beta=true", MESSAGES),
        ("/v1/api/chat", "/api/chat"),
        ("/api/api/chat/", "/api/chat"),
        ("/reranking", "/v1/rerank"),
    ],
)
def test_a_path_has_many_spellings(target, path):
    assert parse(target, {}).path == path
    refusal = Refusal(400, "code", "message")
    assert minimal.error_body(target, refusal) == minimal.error_body(path, refusal)


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("a:latest", "a"),
        ("B", "b:latest"),
        ("registry.ollama.ai/library/a", "a"),
        ("Twin", "Twin"),
        ("twin:latest", "twin:latest"),
        ("a:1b", "a:1b"),
    ],
)
def test_and_so_has_a_model(asked, found):
    assert minimal.model_named(asked, ["a", "b:latest", "twin", "Twin", "a"]) == found


@pytest.mark.parametrize(
    ("tags", "version"),
    [((), "0.24.0"), (("0.30.1-rocm", "0.100.0"), "0.30.1"), (("0.9.0",), "0.13.4")],
)
def test_ollamas_version_is_the_releases(tags, version):
    images = [f"docker.io/ollama/ollama:{tag}@sha256:00" for tag in tags] + ["other:1.2.3"]
    assert json.loads(minimal.listing("/api/version", [], (), images)) == {"version": version}


def test_listings_say_what_the_release_states_and_no_more():
    stated = {"context_length": 4096, "max_output_tokens": 99, "abilities": ("reasoning", "new")}
    models = [Model("a", "0" * 64, "vllm", **stated), model()]
    full, bare = json.loads(minimal.listing("/v1/models", models))["data"]
    assert {name: full[name] for name in full.keys() - bare.keys()} == {
        **dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), 4096),
        **dict.fromkeys(("max_output_tokens", "max_tokens"), 99),
        "abilities": ["reasoning", "new"],
    }
    shown = json.loads(minimal.description("a:latest", models))
    info = shown["model_info"]
    assert info[info["general.architecture"] + ".context_length"] == 4096
    assert shown["capabilities"] == ["thinking"]
    running = json.loads(minimal.listing("/api/ps", models, {"m"}))["models"]
    assert [entry["name"] for entry in running] == ["m"]


def test_the_gateway_finds_nothing_to_change_in_what_a_client_sends():
    for case in vector("requests")["requests"]:
        if "path" in (sent := case["expected"]):
            served = Model("m", "0" * 64, case["server"], extra_fields=tuple(case["extra_fields"]))
            once = [("content-type", sent["content_type"])], sent["body"].encode()
            call = minimal.parse("POST", sent["path"], *once)
            assert call.write(call.checked(served)) == once
            with suppress(Refusal):  # It may still guard its server.
                for_server(call, served)
