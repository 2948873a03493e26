import json
import re
from collections import defaultdict
from contextlib import nullcontext, suppress
from random import Random

import httpx
import pytest
from aiohttp import web

import underseal
from support import generated
from support.images import HEADS
from support.request_table import reading_all
from support.service import chat, scripted_model
from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.minimal import long_texts, multipart
from underseal_core.minimal.table import content, rules
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.protocol.gateway_config import TokenConfig
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import constraints, for_server, overflow, ranges
from underseal_sandbox import Sandbox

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
    assert not {"cache_prompt", "cache_salt"} & asked("ollama").keys()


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
    uncapped = for_server(call, model)
    assert json.loads(for_server(call, model, CAP).body) == json.loads(uncapped.body) | expected
    assert for_server(call, model) == uncapped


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
        (
            "/v1/rerank",
            {"query": "q", "instruction": "x" * 2000, "documents": ["a"] * 4},
            {"documents": ["a"] * 5},
        ),
        ("/v1/completions", {"suffix": "x" * 2000, "prompt": ["a"] * 4}, {"prompt": ["a"] * 5}),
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


def test_even_without_tokens_a_request_has_few_answers():
    assert sent("/v1/completions", {"prompt": ["a"] * 16, "n": 128})
    assert refusal("/v1/completions", {"prompt": ["a"] * 17, "n": 128}).code == "too_much_work"


@pytest.mark.parametrize(
    "costly",
    [
        {"dry_multiplier": 1},
        {"grammar": 'root ::= "a"'},
        {"json_schema": {"type": "null"}},
    ],
)
def test_llama_cpp_sets_up_a_costly_sampler_for_few_prompts(costly):
    def fit(count, more):
        call = parse("/v1/completions", {"prompt": ["a"] * count, **more})
        return for_server(call, Model("m", "0" * 64, "llama.cpp"))

    assert fit(8, costly)
    assert fit(2048, {"dry_multiplier": 0})
    with pytest.raises(Refusal, match=f"with `{next(iter(costly))}`, a request may ask for 8"):
        fit(9, costly)
    with pytest.raises(Refusal, match="may ask for 8"):
        fit(3, costly | {"n": 3})


def test_dry_is_set_up_once_for_each_answer_with_few_breakers():
    def fit(**more):
        dry = {"dry_multiplier": 1, "dry_sequence_breakers": ["é" * 8] * 8}
        return for_server(parse(CHAT, dry | more), Model("m", "0" * 64, "llama.cpp"))

    assert fit(n=2, samplers=["dry", "top_k"])
    with pytest.raises(Refusal, match="256 bytes"):
        fit(n=3)
    with pytest.raises(Refusal, match="without repeats"):
        fit(samplers=["dry", "dry"])


def test_stop_tokens_leave_room_for_the_models_own():
    assert sent(CHAT, {"stop_token_ids": [*range(64)]})
    assert "at most 64 token numbers" in refusal(CHAT, {"stop_token_ids": [*range(65)]}).message


@pytest.mark.parametrize(("path", "more"), [(CHAT, {}), ("/v1/completions", {"logprobs": 0})])
def test_echo_does_not_make_vllm_score_the_prompt(path, more):
    vllm = Model("m", "0" * 64, "vllm")
    assert for_server(parse("/v1/completions", {"echo": True}), vllm)
    assert for_server(parse(path, {"echo": False, **more}), vllm)
    with pytest.raises(Refusal, match="`echo` is refused"):
        for_server(parse(path, {"echo": True, **more}), vllm)


def test_the_cap_reaches_a_form():
    content_type, body = multipart.write({"model": "m", "file": multipart.File(b"RIFF", "wav")})
    call = minimal.parse("POST", "/v1/audio/transcriptions", [("content-type", content_type)], body)
    written = for_server(call, Model("m", "0" * 64, "vllm"), CAP).body
    for name in (b"max_tokens", b"max_completion_tokens"):
        assert b'name="%b"\r\n\r\n100\r\n' % name in written


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        (CHAT, {"mirostat": 3}, "`mirostat` must be from 0 to 2"),
        ("/api/chat", {"options": {"top_p": 1.5}}, "`options.top_p` must be from"),
        (CHAT, {"repeat_penalty": 0}, "`repeat_penalty` must be from 0.01"),
        (CHAT, {"logit_bias": [[2, False]]}, "`logit_bias` must map"),
        (CHAT, {"stop": ["a"] * 65}, "`stop` must be at most 64"),
        (CHAT, {"samplers": ["infill"]}, "`samplers` must be a list of"),
        (CHAT, {"stop_token_ids": [-1]}, "`stop_token_ids` must be"),
        (CHAT, {"ignore_eos": True, "json_schema": {}}, "`ignore_eos` cannot go with"),
        (CHAT, {"grammar": 'root ::= "a"', "json_schema": {}}, "give one schema"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structural tags"),
        (CHAT, {"tools": [{"function": {"name": '"'}}]}, "`tools[0].function.name` must be"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "split the batch"),
        ("/api/generate", {"context": [-1]}, "use /api/chat"),
    ],
)
def test_what_a_server_is_not_shown_to_survive_is_refused(path, body, said):
    assert said in refusal(path, body).message


@pytest.mark.parametrize(
    ("path", "name", "item"),
    [
        (path, name, item)
        for path, route in ROUTES.items()
        for name, rule in route.shape.rules.items()
        for item in (
            ("a", {"text": "a"})
            if rule is content.SCORED
            else ("a", [1]) * isinstance(getattr(rule, "inner", rule), rules.Prompts)
        )
    ],
)
def test_a_batch_is_bounded_under_each_name_and_in_each_form(path, name, item):
    assert len(sent(path, {name: [item] * ranges.MAX_BATCH})[name]) == ranges.MAX_BATCH
    assert "split the batch" in refusal(path, {name: [item] * (ranges.MAX_BATCH + 1)}).message


@pytest.mark.parametrize("more", [{"json_schema": {}}, {"tool_choice": "required"}])
def test_llama_cpp_continues_no_turn_under_a_grammar(more):
    def fit(*turns, **fields):
        messages = [{"role": role, "content": content} for role, content in turns]
        call = parse(CHAT, {"messages": messages, **fields})
        for_server(call, Model("m", "0" * 64, "llama.cpp"), prompt_bytes=2 * long_texts.LARGE_BODY)

    question, answer = ("user", "a"), ("assistant", "b")
    fit(question, answer)
    fit(question, answer, question, **more)
    fit(answer, ("user", "a" * long_texts.LARGE_BODY), **more)
    for turns, fields in (
        ([question, answer], {}),
        ([answer, ("user", [])], {}),
        ([answer, ("user", None)], {}),
        ([question], {"continue_final_message": True}),
    ):
        with pytest.raises(Refusal, match="must end with a user's"):
            fit(*turns, **fields, **more)


def test_a_number_too_small_to_divide_by_is_zero():
    assert sent(CHAT, {"temperature": 1e-40})["temperature"] == 0
    assert sent(CHAT, {"temperature": 0.7})["temperature"] == 0.7


def test_ollama_gets_the_limit_under_the_name_that_it_reads_and_cuts_nothing():
    def asked(path, body):
        return json.loads(for_server(parse(path, body), MODEL).body)

    assert asked(CHAT, {"max_completion_tokens": 7})["max_tokens"] == 7
    assert asked("/api/chat", {})["truncate"] is False
    assert asked("/api/embed", {"truncate": True})["truncate"] is True
    assert for_server(parse(CHAT, turn("Hello")), MODEL).trial is None
    assert for_server(parse(CHAT, turn("a" * 2000)), MODEL).trial.path == "/api/chat"


def test_ollamas_trial_is_no_larger_than_what_a_token_buys():
    tokens = TokenConfig(max_request_bytes=10_000)
    assert for_server(parse(CHAT, turn("a" * 9500)), MODEL, tokens).size > 19_000
    with pytest.raises(Refusal, match="one token buys"):
        for_server(parse(CHAT, {"messages": [{}] * 1000}), MODEL, tokens)


def test_ollama_may_cut_only_a_chat_that_it_cuts_quickly():
    def fit(count, **fields):
        messages = [{"role": "user", "content": "a b c d"}] * count
        return for_server(parse("/api/chat", {"messages": messages, **fields}), MODEL)

    assert fit(900, truncate=True)
    assert fit(2000)
    with pytest.raises(Refusal, match="too long for `truncate`"):
        fit(1000, truncate=True)
    with pytest.raises(Refusal, match="too long for `truncate`"):
        fit(30, truncate=True, tools=[{"function": {"name": "f", "description": "a" * 200_000}}])


@pytest.mark.parametrize("server", ["llama.cpp", "ollama", "vllm"])
@pytest.mark.parametrize(
    "made",
    [
        lambda count: [{"role": "user", "content": "a"}] * count,
        lambda count: [{"role": "user", "content": [{"type": "text", "text": "a"}] * count}],
        lambda count: [
            {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * (count - 1)},
            {"role": "tool", "content": "a"},
        ],
    ],
)
def test_a_conversation_has_a_limited_number_of_turns(server, made):
    model = Model("m", "0" * 64, server)
    assert for_server(parse(CHAT, {"messages": made(4096)}), model)
    with pytest.raises(Refusal, match="over 4,096 messages"):
        for_server(parse(CHAT, {"messages": made(4097)}), model)


def test_what_ollama_repeats_must_be_short():
    with pytest.raises(Refusal, match="over 256 characters"):
        for_server(parse(CHAT, {"messages": [{"role": "tool", "name": "a" * 257}]}), MODEL)


@pytest.mark.parametrize("path", [CHAT, "/api/chat", "/v1/messages", "/v1/responses"])
@pytest.mark.parametrize("role", ["[IMG-0]", "\u0130mg", "a" * 65])
def test_a_role_on_ollama_is_a_plain_word(path, role):
    name = "input" if path == "/v1/responses" else "messages"
    with pytest.raises(Refusal, match="must be a word"):
        for_server(parse(path, {name: [{"role": role, "content": "a"}]}), MODEL)


def test_a_trial_leaves_the_room_that_ollama_counts_for_each_image():
    image = {"type": "image_url", "image_url": f"data:image/png;base64,{HEADS['png']}"}
    for parts in ([image] * 3, [image, {"type": "text", "text": "a"}, image, image]):
        body = {"messages": [{"role": "user", "content": parts}]}
        assert for_server(parse(CHAT, body), MODEL).trial.body.count(b" x") == 16 + 3 * 768


@pytest.mark.parametrize(
    ("role", "piece", "fits", "too_many"),
    [
        ("tool", "[", 32_700, 32_768),
        ("tool", '"a" \n:1,', 65_500, 65_536),
        ("tool", "<|im_end|>", 32_700, 32_768),
        ("tool", "\\u003c", 32_700, 32_768),
        ("assistant", "[", 1000, 1024),
    ],
)
def test_llama_cpp_gets_only_so_much_json_inside_texts(role, piece, fits, too_many):
    def fit(count):
        messages = [{"role": "user", "content": "a"}, {"role": role, "content": piece * count}]
        return for_server(parse(CHAT, {"messages": messages}), Model("m", "0" * 64, "llama.cpp"))

    assert fit(fits)
    with pytest.raises(Refusal, match="brackets"):
        fit(too_many)


@pytest.mark.parametrize("server", ["llama.cpp", "ollama"])
def test_each_prompt_of_a_batch_has_its_own_brackets(server):
    def fit(*inputs):
        return for_server(parse("/v1/embeddings", {"input": inputs}), Model("m", "0" * 64, server))

    assert fit("<" * 30_000, "<" * 30_000)
    with pytest.raises(Refusal, match="brackets"):
        fit("a", "<" * 40_000)


@pytest.mark.parametrize(("context", "most"), [(512, 1 << 20), (200_000, 1_600_000)])
def test_a_prompt_far_past_the_context_is_not_tokenised(context, most):
    def status(size):
        body = {"model": "stand-in", "input": ["a" * size, "a" * (most - 2)]}
        return client.post("/v1/embeddings", json=body).status_code

    with Sandbox(context_length=context) as sandbox, underseal.Client(sandbox.service) as client:
        assert (status(most - 2), status(most)) == (200, 400)


def test_all_of_a_request_is_one_prompt_unless_its_route_takes_batches():
    tools = [{"type": "function", "name": name, "description": "a" * 600_000} for name in "ab"]
    with pytest.raises(Refusal, match="bytes of text"):
        for_server(parse("/v1/responses", {"input": [], "tools": tools}), MODEL)


@pytest.mark.parametrize(
    ("server", "large", "refusal"),
    [("vllm", "file", None), ("vllm", "prompt", "bytes of text"), ("ollama", "file", "a chat")],
)
def test_a_forms_text_is_bounded_too(server, large, refusal):
    parts = {"model": "m", "file": "a", "prompt": "a", large: "a" * (2 << 20)}
    file = parts.pop("file").encode()
    form = httpx.Request("POST", "https://a.test", data=parts, files={"file": ("a.wav", file)})
    call = minimal.parse("POST", "/v1/audio/transcriptions", form.headers.items(), form.read())
    with pytest.raises(Refusal, match=refusal) if refusal else nullcontext():
        for_server(call, Model("m", "0" * 64, server))


def test_vllm_converts_a_format_for_only_a_few_prompts():
    def fit(count):
        body = {"prompt": ["a"] * count, "n": 4, "response_format": {"type": "json_object"}}
        return for_server(parse("/v1/completions", body), Model("m", "0" * 64, "vllm"))

    assert fit(8)
    with pytest.raises(Refusal, match="split it"):
        fit(9)


def test_a_conversation_to_embed_is_one_prompt():
    body = {"messages": [{"role": "user", "content": "a" * 600_000}] * 2}
    with pytest.raises(Refusal, match="bytes of text"):
        for_server(parse("/v1/embeddings", body), Model("m", "0" * 64, "vllm"))


def test_a_reranker_on_llama_cpp_only_reranks_and_only_plain_queries():
    def fit(path, **body):
        return for_server(
            parse(path, body), Model("m", "0" * 64, "llama.cpp", abilities=("rerank",))
        )

    assert fit("/v1/rerank", query="a", documents=["", "{query}"])
    with pytest.raises(Refusal, match="takes only /v1/rerank"):
        fit("/v1/embeddings", input="a")
    for query in ("", " ", "a {document}"):
        with pytest.raises(Refusal, match="`query` must be a text"):
            fit("/v1/rerank", query=query, documents=[""])


def test_media_are_no_part_of_that_text_and_buy_none():
    def fit(*items):
        return for_server(parse("/v1/responses", {"input": items}), model)

    model = Model("m", "0" * 64, "vllm")
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * (2 << 20)}
    assert fit({"role": "user", "content": [image]})
    model = Model("m", "0" * 64, "llama.cpp")  # It is not sent reasoning that has no content.
    with pytest.raises(Refusal, match="1,048,576 bytes of text"):
        fit({"type": "reasoning", "summary": [image]}, {"role": "user", "content": "a" * (1 << 20)})


@pytest.mark.parametrize("server", ["llama.cpp", "vllm"])
def test_a_query_counts_for_each_document_even_without_tokens(server):
    def fit(count):
        body = {"query": "a" * 100_000, "documents": ["a"] * count}
        return for_server(parse("/v1/rerank", body), Model("m", "0" * 64, server))

    assert fit(1300)
    with pytest.raises(Refusal, match="a model reads a request of 134,217,728 bytes"):
        fit(1400)


@pytest.mark.parametrize(
    ("status", "said", "code"),
    [
        (400, "the input length exceeds the context length", "context_length_exceeded"),
        (500, "context canceled", "backend_failed"),
        (400, "illegal base64 data", "invalid_field"),
    ],
)
def test_a_prompt_goes_to_ollama_only_after_a_whole_trial(status, said, code):
    async def failing(request):
        paths.append(request.path)
        return web.json_response({"error": said}, status=status)

    paths = []
    with (
        Sandbox(server="ollama") as sandbox,
        scripted_model(sandbox, failing),
        underseal.Client(sandbox.service, allow_shared_cache=True) as client,
    ):
        answer = client.post(CHAT, json=chat("a" * 2000))
    assert (answer.json()["error"]["code"], paths) == (code, ["/api/chat"])


@pytest.mark.parametrize("server", ["llama.cpp", "ollama", "vllm"])
def test_any_request_is_fitted_or_refused(server, monkeypatch):
    monkeypatch.setattr(overflow, "SHORT_PROMPT", 0)
    passed = 0
    for seed in range(300):
        path, body = generated.request(Random(seed), server, defaultdict(dict), 1)
        with suppress(Refusal):
            passed += bool(for_server(parse(path, body), Model("m", "0" * 64, server)))
    assert passed > 100


def places(rule, path=()):
    """Yields each rule of the table that holds no other, with the keys that lead to it."""
    inner = [getattr(rule, name) for name in rule.__struct_fields__]
    if not any(isinstance(each, rules.Rule | dict) for each in inner):
        yield path, rule
    path += ("*",) * isinstance(rule, rules.Each)
    for name, each in zip(rule.__struct_fields__, inner, strict=True):
        for group in each.values() if name == "kinds" else [each]:
            if isinstance(group, rules.Rule) and name != "others":
                yield from places(group, path)
            elif isinstance(group, dict):
                for key, item in group.items():
                    if isinstance(item, rules.Rule):
                        yield from places(item, (*path, key))


def test_every_schema_grammar_and_option_of_the_table_meets_a_guard():
    found = [each for route in ROUTES.values() for each in places(route.shape)]
    compiled = {
        ".".join(path) for path, rule in found if rule is rules.schema or rule is rules.grammar
    }
    chosen = {name for name in compiled if name.startswith(("tool_choice", "function_call"))}
    assert "tools.*.function.parameters" in compiled
    assert compiled - chosen <= set(" ".join(constraints.PLACES.values()).split())
    numbers = {
        path[-1]
        for path, rule in found
        if isinstance(rule, rules.Number | rules.Integer) and path[:-1] in ((), ("options",))
    }
    renamed = {name for route in ROUTES.values() for name in route.renamed}
    assert numbers - renamed <= ranges.RANGES["vllm"].keys()


@pytest.mark.parametrize("server", ["llama.cpp", "ollama", "vllm"])
@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_a_text_that_is_kept_raw_is_fitted_as_any_other(path, server, monkeypatch):
    def fitted():
        call = parse(path, turn('A "long"\ntext. ' * 200))
        return for_server(call, Model("m", "0" * 64, server), leased=True)

    expected = fitted()
    monkeypatch.setattr("underseal_core.minimal.long_texts.LARGE_BODY", 0)
    assert fitted() == expected
