import copy
import json
import re
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.data import ROOT
from support.request_table import either_table, reading_all  # noqa: F401
from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.minimal import answer_filter, json_body, multipart
from underseal_core.minimal.table import routes, rules
from underseal_core.protocol.manifest import Model

pytestmark = pytest.mark.usefixtures("either_table")

CHAT = "/v1/chat/completions"
MODEL = Model("m", "0" * 64, "ollama")
PIXEL = "data:image/png;base64,AAAA"
AWAY = "https://tracker.invalid/a.png"
# The user's own JSON, with keys that mean something elsewhere and an order that is not sorted.
OWN = {"user": "u", "url": AWAY, "cache_control": None, "type": "image_url", "Model": {"uuid": 1}}
FUNCTION = {"name": "f", "description": "d", "parameters": OWN, "strict": True}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
ID = "call00001"
RICH = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]},
            {
                "role": "assistant",
                "content": None,
                "reasoning_content": "hm",
                "tool_calls": [
                    {"id": ID, "type": "function", "function": {"name": "f", "arguments": "{}"}}
                ],
            },
            {"role": "tool", "tool_call_id": ID, "content": [{"type": "text", "text": AWAY}] * 2},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "required",
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": OWN}},
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": False},
        "stop": ["\n", "."],
        "top_p": 0.95,
        "seed": 2**63 - 1,
    },
    "/v1/completions": {"prompt": [[1, 2], [3]], "max_tokens": None, "logprobs": 2},
    "/v1/embeddings": {"input": ["a", "b"], "dimensions": 8, "encoding_format": "base64"},
    "/v1/responses": {
        "input": [
            {
                "type": "message",
                "role": "user",
                "content": [{"type": "input_image", "image_url": PIXEL}],
            },
            {"type": "function_call", "call_id": ID, "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": ID, "output": "ok"},
        ],
        "tools": [
            {"type": "function", **FUNCTION, "output_schema": OWN},
            {"type": "namespace", "tools": [{"type": "custom", "defer_loading": False}]},
        ],
        "text": {"format": {"type": "json_schema", "schema": OWN}},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "s"}] * 2,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": ID, "input": OWN}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [IMAGE]}]},
        ],
        "tools": [{"name": "f", "input_schema": OWN}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "max_tokens": 2000,
    },
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": [IMAGE]}]},
    "/v1/rerank": {"query": "q", "documents": ["a", {"text": "b"}], "top_n": 1},
    "/v1/score": {"text_1": "q", "text_2": ["a"]},
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "c", "images": ["AAAA"]},
            {
                "role": "assistant",
                "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": OWN}}],
            },
        ],
        "format": OWN,
        "think": True,
        "options": {"temperature": 0.5, "num_predict": 9},
    },
    "/api/generate": {"prompt": "p", "raw": True, "context": [1, 2]},
    "/api/embed": {"input": "a"},
    "/api/embeddings": {"prompt": "a"},
    "/api/show": {},
}


def parse(path, body):
    if isinstance(body, dict):
        body = json.dumps({"model": "m", **body}).encode()
    return minimal.parse("POST", path, [], body)


def sent(path, body, model=None):
    return parse(path, body).minimal(model or reading_all(path))[1]


def dropped(path, body, model=None):
    call = parse(path, body)
    call.minimal(model or reading_all(path))
    return call.dropped


def refusal(path, body, model=None):
    with pytest.raises(Refusal) as caught:
        sent(path, body, model)
    return caught.value


def turn(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def item(*parts):
    return {"input": turn(*parts)["messages"]}


def api_objects(value):
    if isinstance(value, dict) and value != OWN:
        yield value
        for inner in value.values():
            yield from api_objects(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from api_objects(inner)


@pytest.mark.parametrize("path", RICH)
def test_features_pass_unchanged_and_a_second_pass_changes_nothing(path):
    once = sent(path, RICH[path])
    kept = json.loads(once)
    assert {name: kept[name] for name in RICH[path]} == RICH[path]
    assert kept.keys() - RICH[path].keys() <= {"model", "store", "stream"}
    own = json.dumps(OWN, separators=(",", ":")).encode()
    assert once.count(own) == json.dumps(RICH[path]).count(json.dumps(OWN))
    assert sent(path, once) == once


def test_two_users_with_two_sdks_send_the_same_bytes():
    python = minimal.parse(
        "POST",
        CHAT,
        [("User-Agent", "OpenAI/Python"), ("authorization", "Bearer a"), ("traceparent", "1")],
        b'{"messages": [{"role": "user", "content": "caf\\u00e9 \\ud83d\\ude00"}], "model": "m",'
        b' "temperature": 1.0, "top_p": 1e-05, "user": "alice", "store": true, "tools": null}',
    )
    javascript = minimal.parse(
        "POST",
        CHAT,
        [("content-type", "application/json; charset=utf-8"), ("cookie", "bob")],
        '\ufeff{"model":"m","top_p":0.00001,"temperature":1,"stream":false,"metadata":{"id":"bob"},'
        '"messages":[{"content":"café 😀","role":"user"}]}\r\n'.encode(),
    )
    assert python.minimal(MODEL) == javascript.minimal(MODEL)
    assert python.minimal(MODEL)[0] == [("content-type", "application/json")]
    assert "caf" not in repr(python)


def test_numbers_in_the_users_own_json_keep_their_value():
    numbers = b"[0.1234567890123456789012345,1.0,1e999,123456789012345678901234567890]"
    assert numbers in sent("/api/chat", b'{"model":"m","format":{"enum":%b}}' % numbers)


@pytest.mark.parametrize("path", RICH)
@pytest.mark.parametrize(
    "name",
    [
        *("user", "safety_identifier", "metadata", "user_profile_id", "workspace_id"),
        *("request_id", "session_id", "prompt_cache_key", "prompt_cache_retention", "store"),
        *("cache_salt", "cache_prompt", "id_slot", "cache_control", "keep_alive"),
    ],
)
def test_what_names_a_user_or_shares_a_cache_is_dropped(path, name):
    model = Model("m", "0" * 64, "vllm", extra_fields=(name,))
    assert sent(path, {name: "alice"}, model) == sent(path, {})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, turn({"type": "image_url", "image_url": PIXEL, "uuid": "alice"})),
        (CHAT, turn({"type": "text", "text": "t", "prompt_cache_breakpoint": "alice"})),
        (CHAT, turn({"type": "text", "text": "t", "id": "lc_alice", "index": "alice"})),
        ("/api/show", {"name": "alice", "system": "", "template": "", "verbose": False}),
        (CHAT, turn({"type": "image_url", "image_url": "data:image/png;name=alice;base64,AA"})),
        (CHAT, turn({"type": "file", "file": {"file_data": "AA", "filename": "alice.PDF"}})),
        ("/v1/responses", item({"type": "input_file", "filename": "of.alice", "file_data": "A"})),
        ("/v1/messages", turn({"type": "tool_result", "content": [IMAGE | {"uuid": "alice"}]})),
        ("/v1/messages", {"system": [{"type": "text", "text": "t", "cache_control": "alice"}]}),
        ("/v1/messages", {"tools": [{"name": "f", "cache_control": "alice"}]}),
    ],
)
def test_nested_names_and_cache_keys_are_dropped(path, body):
    once = sent(path, body)
    assert b"alice" not in once
    assert sent(path, once) == once


NAMED = {"type": "function", "function": {"name": "f"}}
SCHEMA = {"type": "json_schema", "schema": {}}


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (CHAT, "tool_choice", NAMED),
        (CHAT, "tool_choice", {"type": "allowed_tools", "allowed_tools": {"tools": [NAMED]}}),
        (CHAT, "function_call", {"name": "f"}),
        (CHAT, "response_format", {"type": "json_object", "schema": {}}),
        (CHAT, "structured_outputs", {"regex": "a+", "choice": ["b", "a"]}),
        (CHAT, "reasoning", {"effort": "low"}),
        ("/v1/responses", "tool_choice", {"type": "function", "name": "f"}),
        ("/v1/responses", "text", {"verbosity": "low", "format": SCHEMA | {"strict": True}}),
        ("/v1/responses", "reasoning", {"summary": "auto", "effort": "low"}),
        ("/v1/messages", "tool_choice", {"type": "any", "disable_parallel_tool_use": True}),
        ("/v1/messages", "thinking", {"type": "adaptive", "display": "omitted"}),
        ("/v1/messages", "output_config", {"format": SCHEMA, "effort": "low"}),
        ("/v1/messages", "output_format", SCHEMA),
    ],
)
def test_settings_show_no_sdk_and_carry_nothing_else(path, name, value):
    body = sent(path, {name: value})
    assert json.loads(body)[name] == value
    assert body == sent(path, {name: json.loads(json.dumps(value, sort_keys=True))})
    assert sent(path, {name: value | {"user": "alice"}}) == body
    assert dropped(path, {name: value | {"user": "alice"}}) == f"{name}.user"


def test_an_empty_value_asks_for_nothing_unless_it_is_an_object():
    from_go = {"prompt": "p", "suffix": "", "system": "", "template": "", "options": None}
    assert b"template" not in sent("/api/generate", from_go)
    assert refusal(CHAT, {"vllm_xargs": {}}).code == "unsupported_field"


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
def test_a_default_that_is_spelled_out_is_dropped(path):
    assert sent(path, {"shift": True}) == sent(path, {})
    assert refusal(path, {"shift": False}).code == "unsupported_field"


def test_a_file_keeps_its_format():
    part = {"type": "file", "file": {"file_data": "AA", "filename": "Tax return.PDF"}}
    assert b'"filename":"file.pdf"' in sent(CHAT, turn(part))


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
@pytest.mark.parametrize("body", [{}, {"store": True}, {"background": False}])
def test_storage_is_forced_off(path, body):
    assert json.loads(sent(path, body)) == {"model": "m", "store": False, "stream": False}


@pytest.mark.parametrize(
    "url", [AWAY, "file:///etc/passwd", f" {PIXEL}", "data:,https://x.invalid", f"{AWAY}#{PIXEL}"]
)
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, turn({"type": "image_url", "image_url": {"url": "URL"}})),
        (CHAT, turn({"type": "image_url", "image_url": "URL"})),
        (CHAT, turn({"type": "audio_url", "audio_url": {"url": "URL"}})),
        (CHAT, turn({"type": "video_url", "video_url": {"url": "URL"}})),
        (CHAT, turn({"type": "input_audio", "input_audio": {"data": "URL"}})),
        (CHAT, turn({"type": "file", "file": {"file_data": "URL"}})),
        (CHAT, turn({"image_url": "URL"})),
        ("/v1/responses", item({"type": "input_image", "image_url": "URL"})),
        ("/v1/responses", item({"type": "input_file", "file_url": "URL"})),
        (
            "/v1/responses",
            {
                "input": [
                    {
                        "type": "function_call_output",
                        "output": [{"type": "input_image", "image_url": "URL"}],
                    }
                ]
            },
        ),
        ("/v1/messages", turn({"type": "image", "source": {"type": "url", "url": "URL"}})),
        ("/v1/messages", turn({"type": "document", "source": {"type": "url", "url": "URL"}})),
        (
            "/v1/messages/count_tokens",
            turn(
                {
                    "type": "tool_result",
                    "content": [{"type": "image", "source": {"type": "base64", "data": "URL"}}],
                }
            ),
        ),
        ("/v1/rerank", {"documents": {"content": [{"type": "image_url", "image_url": "URL"}]}}),
        ("/v1/embeddings", {"input": [{"image_url": "URL"}]}),
        ("/v1/completions", {"prompt": {"multimodal_data": ["URL"]}}),
        ("/api/chat", {"messages": [{"role": "user", "images": ["URL"]}]}),
        ("/api/generate", {"images": ["URL"]}),
    ],
)
def test_media_must_be_inline(path, body, url):
    refused = refusal(path, json.loads(json.dumps(body).replace("URL", url)))
    assert refused.status == 400
    assert url not in refused.message


@pytest.mark.parametrize(
    ("path", "body", "place"),
    [
        (
            CHAT,
            {"chat_template_kwargs": {"\x1b[2J" + "x" * 99: 1}},
            "chat_template_kwargs.%1B[2J" + "x" * 60,
        ),
        (CHAT, turn({"type": "tool_call"}, {"type": "surprise"}), "content[1].type"),
        (
            CHAT,
            {"chat_template_kwargs": {"chat_template": "t"}},
            "chat_template_kwargs.chat_template",
        ),
        (CHAT, turn("a", {"type": "file", "file": {"file_id": "f"}}), "content[1].file.file_id"),
        (CHAT, {"n": "100"}, "n"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens"),
        (CHAT, {"stream": "true"}, "stream"),
        (CHAT, b'{"model":"m","temperature":1e999}', "temperature"),
        (CHAT, b'{"model":["m"]}', "model"),
        (CHAT, b"{}", "model"),
        ("/v1/completions", {"prompt": [1, "a", "b"]}, "prompt"),
        ("/v1/responses", {"previous_response_id": "r"}, "previous_response_id"),
        ("/v1/responses", {"background": True}, "background"),
        ("/v1/responses", {"prompt": {"id": "p"}}, "prompt"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "i"}]}, "input[0].type"),
        ("/v1/responses", {"tools": [{"type": 5}]}, "tools[0].type"),
        ("/api/chat", {"options": {"num_gpu": 0}}, "options.num_gpu"),
        ("/api/generate", {"template": "t"}, "template"),
    ],
)
def test_a_refusal_names_the_field(path, body, place):
    refused = refusal(path, body)
    assert refused.status == 400
    assert refused.message.split("`")[1].removeprefix("messages[0].") == place


@pytest.mark.parametrize("path", RICH)
def test_no_other_spelling_of_a_key_passes_at_any_depth(path):
    """Go matches keys without case, and takes a long s for s and the Kelvin sign for k."""
    body = copy.deepcopy({"model": "m", **RICH[path]})
    clean = sent(path, body)
    for holder in list(api_objects(body)):
        for name in list(holder):
            folded = name.replace("s", "\u017f").replace("k", "\u212a")
            for twin in {name.upper(), folded} - {name}:
                holder[twin] = "x"
                with suppress(Refusal):
                    assert sent(path, body) == clean
                del holder[twin]


def test_of_duplicate_keys_only_the_one_that_was_checked_is_sent():
    body = (
        b'{"model":"other","mod\\u0065l":"m","messages":[{"content":[{"type":"image_url",'
        b'"image_url":{"url":"%b","url":"%b"}}]}]}' % (AWAY.encode(), PIXEL.encode())
    )
    assert parse(CHAT, body).model == "m"
    assert b"other" not in sent(CHAT, body)
    assert b"tracker" not in sent(CHAT, body)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"model":"m"} {}',
        b'{"model":"m","stop":"\\ud800\xff"}',
        b'{"model":"m","stop":"\\ud800",}',
        b'{"model":"m","stop":"\xed\xa0\x80"}',
        b'{"model":"m","\xff":1}',
        b'{"model":"m","top_p":NaN}',
        '{"model":"m"}'.encode("utf-16"),
        pytest.param(b"[" * 100_000, id="unclosed"),
    ],
)
def test_bad_json_is_refused(body):
    assert refusal(CHAT, body).code == "invalid_json"


def test_a_release_may_add_fields():
    asked = {"dry_multiplier": 0.8, "newer": [1]}
    model = Model("m", "0" * 64, "vllm", extra_fields=tuple(asked))
    assert json.loads(sent(CHAT, asked, model)).items() >= asked.items()
    assert dropped(CHAT, asked, MODEL) == "dry_multiplier, newer"


@pytest.mark.parametrize(
    "name",
    [
        *("USER", "Store", "Model", "kv_transfer_params", "chat_template", "lora", "priority"),
        *("n", "n_predict", "N_Predict", "max_tokens", "messages", "return_progress", 'a"b'),
    ],
)
def test_a_release_cannot_add_a_harmful_field(name):
    model = Model("m", "0" * 64, "vllm", extra_fields=(name,))
    with suppress(Refusal):
        assert sent("/v1/responses", {name: 5}, model) == sent("/v1/responses", {})


@pytest.mark.parametrize("path", routes.ROUTES)
def test_a_release_cannot_free_what_another_route_drops_or_refuses(path):
    unwanted = {
        name
        for route in routes.ROUTES.values()
        for name, rule in route.shape.rules.items()
        if isinstance(rule, rules.Drop | rules.Refuse)
    }
    assert "prompt_logprobs" in unwanted
    names = unwanted - routes.ROUTES[path].shape.rules.keys()
    asked = dict.fromkeys((*names, *map(str.upper, names)), 5)
    model = Model("m", "0" * 64, "vllm", extra_fields=tuple(asked))
    assert not asked.keys() & minimal.Call(path, "m", False, asked).checked(model).keys()


@pytest.mark.parametrize(
    ("method", "target"),
    [
        ("GET", CHAT),
        ("post", CHAT),
        ("POST", "/v1/models"),
        ("DELETE", "/v1/models/m"),
        ("GET", "/v1/responses/resp_1"),
        *(("POST", target) for target in ("/x" + CHAT, CHAT.upper(), CHAT + "/../x")),
        *(("POST", target) for target in ("/v1/load_lora_adapter", "/api/pull", "/slots/0")),
    ],
)
def test_routes_are_exact(method, target):
    with pytest.raises(Refusal, match="/v1/responses") as caught:
        minimal.parse(method, target, [], b'{"model":"m"}')
    assert caught.value.status == 404


def test_no_query_reaches_the_server():
    assert parse("/v1/messages?beta=true", {}).path == "/v1/messages"
    assert parse(CHAT + "?user=alice", {}).path == CHAT


def test_a_compressed_request_is_refused():
    with pytest.raises(Refusal, match="Content-Encoding"):
        minimal.parse("POST", CHAT, [("Content-Encoding", "gzip")], b'{"model":"m"}')


@pytest.mark.parametrize(
    ("path", "body", "stream"),
    [
        (CHAT, {}, False),
        (CHAT, {"stream": True}, True),
        ("/api/chat", {}, True),
        ("/api/generate", {"stream": None}, True),
        ("/api/chat", {"stream": False}, False),
    ],
)
def test_streaming_is_made_explicit(path, body, stream):
    assert parse(path, body).stream is stream
    assert json.loads(sent(path, body))["stream"] is stream


def test_the_limit_on_size():
    assert len(sent("/api/generate", {"images": ["A" * (32 << 20)]})) > 32 << 20
    assert refusal(CHAT, bytes((36 << 20) + 1)).status == 413


def test_the_limit_on_nesting():
    def nested(depth):
        return b'{"model":"m","format":%b1%b}' % (b'{"a":' * (depth - 1), b"}" * (depth - 1))

    assert sent("/api/chat", nested(64))
    assert refusal("/api/chat", nested(65)).code == "too_deep"
    assert refusal("/api/chat", nested(100_000)).code == "too_deep"


def test_the_limit_on_values():
    assert sent("/v1/embeddings", {"input": [7] * 499_990})
    assert refusal("/v1/embeddings", {"input": [7] * 500_001}).status == 413
    assert refusal(CHAT, b'"' * 2_000_002).status == 413
    assert refusal(CHAT, b"[" * 64 + b"]" * 500_001).status == 413


def test_the_limit_on_digits():
    assert sent("/api/generate", {"format": [int(1.7e308), 10**399], "prompt": "9" * 5000})
    assert refusal("/api/generate", {"format": 10**400}).status == 413


@given(st.text('[]{},"\\a', max_size=12))
def test_text_does_not_count_as_structure(text):
    prompt = text + "[" * 70 + "]" * 70 + text
    assert json.loads(sent("/api/generate", {"system": text, "prompt": prompt}))["prompt"] == prompt
    deep = json.loads("[" * 64 + "]" * 64)
    assert refusal("/api/generate", {"system": text, "format": deep}).code == "too_deep"


@given(st.lists(st.text('[,"\\1', max_size=6), max_size=4), st.integers(1, 9))
def test_structure_is_the_same_wherever_a_window_ends(texts, window):
    with mock.patch.object(json_body, "_WINDOW", window):
        marks = b"".join(json_body._marks(json.dumps([texts, 12]).encode()))
    assert marks == b"[[%b],00]" % (b"," * (len(texts) - 1))


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e20, 1e20) | st.text("a:", max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["type", "url"]), inner),
    max_leaves=4,
)


@settings(max_examples=30)
@given(st.sampled_from(list(RICH)), ANY_JSON)
def test_any_value_in_any_place_is_refused_or_passes_twice(path, value):
    body = copy.deepcopy(RICH[path])
    for holder in list(api_objects(body)):
        for name, original in list(holder.items()):
            holder[name], once = value, None
            with suppress(Refusal):
                once = sent(path, body)
            assert once is None or sent(path, once) == once
            holder[name] = original


def test_listings():
    models = [Model("org/a:1b", "1" * 64, "vllm"), MODEL, MODEL]

    def get(target):
        call = minimal.parse("GET", target, [], b"")
        assert isinstance(call, minimal.Listing)
        return json.loads(minimal.listing(call.path, models))

    assert [entry["id"] for entry in get("/v1/models?limit=20")["data"]] == ["org/a:1b", "m"]
    assert (
        get("/v1/models/org%2Fa:1b") == get("/v1/models/org/a:1b") == get("/v1/models")["data"][0]
    )
    assert get("/api/tags")["models"][0]["digest"] == "1" * 64
    with pytest.raises(Refusal, match="no model"):
        get("/v1/models/other")


def test_errors_have_the_shape_of_their_api():
    def body(path):
        return json.loads(minimal.error_body(path, Refusal(429, "busy", "try later")))

    error = {"type": "rate_limit_error", "code": "busy", "message": "try later"}
    assert body(CHAT) == {"error": error | {"param": None}}
    assert body("/v1/messages/count_tokens") == {"type": "error", "error": error}
    assert body("/api/chat") == {"error": "try later"}


@pytest.mark.parametrize(
    ("body", "told"),
    [({"thread": "t"}, True), ({"conversation": "c"}, False)],
)
def test_the_anthropic_sdk_is_told_that_there_are_no_threads(body, told):
    refused = copy.copy(refusal("/v1/messages", body))  # A copy has no traceback, but the field.
    error = json.loads(minimal.error_body("/v1/messages", refused))["error"]
    assert error.get("details") == ({"error_code": "thread_unsupported_request"} if told else None)


def documented(heading):
    """The rows of the table under a heading, each cell as the set of names in it."""
    section = (ROOT / "docs/requests.md").read_text().split(f"## {heading}\n")[1].split("\n#")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")][2:]
    return [[set(re.findall("`([^`]+)`", cell)) for cell in row] for row in rows]


def test_the_manual_agrees_with_the_table():
    def listed(heading):
        return set().union(*(row[0] for row in documented(heading)))

    assert listed("Routes") == {*routes.ROUTES, *routes.LISTINGS}
    known = [field for route in routes.ROUTES.values() for field in route.shape.rules.items()]
    for heading, kind in [("Dropped", rules.Drop), ("Refused", rules.Refuse)]:
        assert listed(heading) <= {name for name, rule in known if type(rule) is kind}
    assert listed("Answers") == answer_filter.REMOVED


def test_the_manual_states_the_limits():
    page = (ROOT / "docs/requests.md").read_text()
    assert f"| {minimal.MAX_REQUEST_BYTES >> 20} MiB |" in page
    assert f"| {answer_filter.MAX_HELD_BYTES >> 20} MiB |" in page
    for limit in (
        json_body.MAX_DEPTH,
        json_body.MAX_VALUES,
        json_body.MAX_DIGITS,
        multipart.MAX_PARTS,
    ):
        assert f"| {limit:,} |" in page
