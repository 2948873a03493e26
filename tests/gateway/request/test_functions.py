"""Each tool that an app runs reaches the model as a function, and its calls are turned back."""

import json

import pytest
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter

from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import for_server
from underseal_gateway.request.fitting.responses import filter_for

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ID = "call00001"
READ, WRITE = ({"type": "function", "name": name} for name in ("read", "write"))
CODE = {"type": "custom", "name": "exec", "format": {"type": "grammar", "definition": "start: A"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
DIFF = {"type": "create_file", "path": "a", "diff": "+a"}
LS = {"type": "exec", "command": ["ls"], "env": {}}


def inside(*tools, **more):
    return {"type": "namespace", "name": "n", "tools": list(tools), **more}


# A tool, its function's name, the arguments that a model writes, and the call that the app gets.
TOOLS = [
    (READ, "read", {}, {"type": "function_call", "name": "read", "arguments": "{}"}),
    (
        inside(READ),
        "n__read",
        {},
        {"type": "function_call", "name": "read", "namespace": "n", "arguments": "{}"},
    ),
    (
        CODE,
        "exec",
        {"input": 'a\n"'},
        {"type": "custom_tool_call", "name": "exec", "input": 'a\n"'},
    ),
    (
        inside(CODE),
        "n__exec",
        {"input": "a"},
        {"type": "custom_tool_call", "name": "exec", "namespace": "n", "input": "a"},
    ),
    (
        SEARCH,
        "tool_search",
        {"q": 1.5},
        {"type": "tool_search_call", "execution": "client", "arguments": {"q": 1.5}},
    ),
    (
        {"type": "shell"},
        "shell",
        {"commands": ["ls"]},
        {"type": "shell_call", "action": {"commands": ["ls"]}},
    ),
    ({"type": "local_shell"}, "local_shell", LS, {"type": "local_shell_call", "action": LS}),
    ({"type": "apply_patch"}, "apply_patch", DIFF, {"type": "apply_patch_call", "operation": DIFF}),
]


def fit(body, server="llama.cpp", path=RESPONSES):
    call = minimal.parse("POST", path, [], json.dumps({"model": "m", **body}).encode())
    return for_server(call, Model("m", "0" * 64, server))


def sent(*args, **more):
    return json.loads(fit(*args, **more).body)


def answered(tool, data, stream):
    presented = fit({"tools": [tool]}, "ollama").presented
    new = filter_for(Model("m", "0" * 64, "ollama"), RESPONSES, presented)
    answer = new(RESPONSES, 200, "application/json", stream=stream)
    return b"".join(answer.feed(bytes([byte])) for byte in data.encode()) + answer.finish()


def item(**members):
    return {"id": "fc_1", "call_id": ID, "status": "completed", **members}


def function_call(name, arguments):
    return item(type="function_call", name=name, arguments=arguments)


@pytest.mark.parametrize(("tool", "name", "arguments", "call"), TOOLS)
def test_a_call_comes_back_as_the_apps_own_and_goes_again_as_it_came(tool, name, arguments, call):
    whole = json.dumps({"output": [function_call(name, json.dumps(arguments))]})
    assert json.loads(answered(tool, whole, False))["output"] == [item(**call)]
    for server in ("llama.cpp", "ollama"):
        again = sent({"tools": [tool], "input": [item(**call)]}, server)
        assert [(each["type"], each["name"]) for each in again["tools"]] == [("function", name)]
        (earlier,) = again["input"]
        assert json.loads(earlier.pop("arguments")) == arguments
        assert earlier == {"type": "function_call", "call_id": ID, "name": name}


@pytest.mark.parametrize(("tool", "name", "arguments", "call"), TOOLS)
def test_in_a_stream_too(tool, name, arguments, call):
    done = function_call(name, text := json.dumps(arguments))
    events = {
        "output_item.added": {"item": function_call(name, "")},
        "function_call_arguments.delta": {"item_id": "fc_1", "delta": text},
        "function_call_arguments.done": {"item_id": "fc_1", "name": name, "arguments": text},
        "output_item.done": {"item": done},
        "completed": {"response": {"output": [done]}},
    }
    data = "".join(
        f"event: response.{kind}\ndata: {json.dumps({'type': f'response.{kind}', **event})}\n\n"
        for kind, event in events.items()
    )
    lines = answered(tool, data, True).decode().splitlines()
    got = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [line[7:] for line in lines if line.startswith("event: ")] == [e["type"] for e in got]
    first, *between, last, end = got
    assert TypeAdapter(ResponseOutputItem).validate_python(first["item"]).type == call["type"]
    assert [last["item"]] == end["response"]["output"] == [item(**call)]
    assert [(event["type"], event.get("name")) for event in between] == {
        "function_call": [
            ("response.function_call_arguments.delta", None),
            ("response.function_call_arguments.done", "read"),
        ],
        "custom_tool_call": [("response.custom_tool_call_input.delta", None)],
    }.get(call["type"], [])


@pytest.mark.parametrize("text", ["not JSON", '{"input": "cut', '{"input": 1}', "[]"])
def test_a_custom_tool_gets_bad_arguments_as_they_are(text):
    whole = json.dumps({"output": [function_call("exec", text)]})
    assert json.loads(answered(CODE, whole, False))["output"][0]["input"] == text


@pytest.mark.parametrize("odd", [1, [1], [{"name": "exec"}], [{"name": ["\ud83d"]}], None])
def test_an_unexpected_shape_passes_as_it_is(odd):
    assert json.loads(answered(CODE, json.dumps({"output": odd}), False))["output"] == odd


@pytest.mark.parametrize(
    ("result", "output"),
    [
        ({"type": "custom_tool_call_output", "call_id": ID, "output": "a"}, "a"),
        ({"type": "local_shell_call_output", "id": ID, "output": "a"}, "a"),
        ({"type": "apply_patch_call_output", "call_id": ID, "status": "failed"}, "failed"),
        ({"type": "shell_call_output", "call_id": ID, "output": [{}]}, "[{}]"),
        ({"type": "tool_search_output", "call_id": ID, "tools": [READ]}, '{"found":["read"]}'),
    ],
)
def test_a_result_becomes_a_functions(result, output):
    expected = {"type": "function_call_output", "call_id": ID, "output": output}
    assert sent({"input": [result]})["input"] == [expected]


def test_tools_that_a_conversation_adds_are_offered_with_all_that_describes_them():
    added = {"type": "additional_tools", "tools": [inside(CODE, WRITE, description="About n.")]}
    found = {"type": "tool_search_output", "tools": [inside(READ | {"defer_loading": True})]}
    code, write, read = sent({"input": [added, found]})["tools"]
    assert code["description"] == "About n.\n\n`input` must follow this grammar:\nstart: A"
    assert (write["name"], write["description"]) == ("n__write", "")
    assert (read["name"], "defer_loading" in read) == ("n__read", False)


def test_a_message_between_agents_is_the_users():
    parts = [{"type": "encrypted_content", "encrypted_content": "Go."}]
    message = {"type": "agent_message", "author": "a", "recipient": "b", "content": parts}
    (message,) = sent({"input": [message]})["input"]
    assert message["role"] == "user"
    assert [part["text"] for part in message["content"]] == ["From a to b:\n", "Go."]


def test_vllm_keeps_the_kinds_that_it_knows():
    assert sent({"tools": [inside(CODE)]}, "vllm")["tools"] == [inside(CODE)]
    assert set(fit({"tools": [CODE, {"type": "shell"}]}, "vllm").presented) == {"exec", "shell"}


@pytest.mark.parametrize("kind", ["bash_20250124", "text_editor_20250728", "memory_20250818"])
def test_anthropics_tools_get_a_schema(kind):
    (tool,) = sent({"tools": [{"type": kind, "name": "t"}]}, "vllm", MESSAGES)["tools"]
    assert tool.keys() == {"name", "description", "input_schema"}
    assert "command" in tool["input_schema"]["properties"]


@pytest.mark.parametrize(
    ("path", "tools", "cause"),
    [
        (RESPONSES, [{"type": "computer"}], "`computer` tool, which this model's server cannot"),
        (MESSAGES, [{"type": "computer_20250124", "name": "c"}], "`computer` tool"),
        (CHAT, [{"type": "custom", "custom": {"name": "c"}}], "or use /v1/responses"),
        (RESPONSES, [inside(READ), READ | {"name": "n__read"}], "rename one"),
        (RESPONSES, [inside(READ, name="n" * 129)], "1 to 128"),
    ],
)
def test_a_tool_that_cannot_be_presented_is_refused(path, tools, cause):
    with pytest.raises(Refusal, match=cause):
        fit({"tools": tools}, path=path)


@pytest.mark.parametrize("found", [False, True])
@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([inside(*[WRITE] * 4096)], "at most 4,096"),
        ([WRITE] * 4096, "at most 4,096"),
        ([CODE | {"name": "n" * 129}], "1 to 128"),
        ([inside(WRITE, name="n" * 122)], "1 to 128"),
    ],
)
def test_tools_are_bounded_even_if_the_server_would_not_get_them(tools, cause, found):
    """A search's result repeats each name, and the gateway keeps it until the answer ends."""
    tools = [READ, *tools]
    search = {"input": [{"type": "tool_search_output", "tools": tools}]}
    with pytest.raises(Refusal, match=cause):
        fit((search if found else {"tools": tools}) | {"tool_choice": READ})


def test_the_tools_that_are_kept_for_the_answer_count_in_a_prompts_size():
    unchosen = [READ | {"name": f"f{number}"} for number in range(4095)]
    fitted = fit({"tools": [READ, inside(*unchosen)], "tool_choice": READ})
    assert len(fitted.body) < 1000
    assert fitted.size > 200 * len(fitted.presented) == 200 * len(unchosen)


def on_chat(tool):
    return {"type": "function", "function": {"name": tool["name"]}}


@pytest.mark.parametrize(
    ("path", "tools", "choice", "mode"),
    [
        (CHAT, [on_chat(READ), on_chat(WRITE)], on_chat(WRITE), "required"),
        (
            CHAT,
            [on_chat(READ), on_chat(WRITE)],
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [on_chat(WRITE)]}},
            "auto",
        ),
        (RESPONSES, [READ, inside(CODE)], {"type": "custom", "name": "exec"}, "required"),
        (RESPONSES, [READ, {"type": "shell"}], {"type": "shell"}, "required"),
        (MESSAGES, [{"name": "read"}, {"name": "w"}], {"type": "tool", "name": "w"}, None),
    ],
)
def test_llama_cpp_is_offered_only_the_chosen_tool(path, tools, choice, mode):
    got = sent({"tools": tools, "tool_choice": choice}, path=path)
    assert got["tools"] == sent({"tools": tools[1:]}, path=path)["tools"]
    assert got["tool_choice"] == (mode or choice)
    with pytest.raises(Refusal, match="`tool_choice` must name one of `tools`"):
        fit({"tools": tools[:1], "tool_choice": choice}, path=path)
