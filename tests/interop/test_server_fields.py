"""Holds the table's lists of what each model server reads to the pinned servers themselves."""

import pytest

from support.data import ROOT
from support.server_fields import go_fields, pydantic_fields
from underseal_core.minimal.table import content, routes
from underseal_core.minimal.table.servers import READS

CACHE = ROOT / ".cache"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
OLLAMA = {
    CHAT: "openai.ChatCompletionRequest",
    COMPLETIONS: "openai.CompletionRequest",
    "/v1/responses": "openai.ResponsesRequest",
    "/v1/messages": "anthropic.MessagesRequest",
    "/v1/embeddings": "openai.EmbedRequest",
    "/api/chat": "api.ChatRequest",
    "/api/generate": "api.GenerateRequest",
    "/api/embed": "api.EmbedRequest",
    "/api/embeddings": "api.EmbeddingRequest",
}
VLLM = {
    CHAT: "ChatCompletionRequest",
    COMPLETIONS: "CompletionRequest",
    "/v1/responses": "ResponsesRequest",
    "/v1/messages": "AnthropicMessagesRequest",
    "/v1/messages/count_tokens": "AnthropicCountTokensRequest",
    "/v1/embeddings": "EmbeddingCompletionRequest EmbeddingChatRequest",
    "/v1/rerank": "RerankRequest",
    "/v1/score": "ScoreDataRequest ScoreTextRequest ScoreQueriesDocumentsRequest "
    "ScoreQueriesItemsRequest",
    "/v1/audio/transcriptions": "TranscriptionRequest",
    "/v1/audio/translations": "TranslationRequest",
}


def listed(server):
    return {
        path: {"model", *(name.removesuffix("[]") for name in read)}
        for path, read in READS[server].items()
    }


def shape_in(rule):
    while not hasattr(rule, "rules"):
        rule = getattr(rule, "inner", None) or rule.item
    return rule.rules.keys()


def test_ollama():
    nested = ["api.Options", "api.Message", "openai.Message"]
    found = go_fields(CACHE / "fields/ollama/bin/ollama", [*OLLAMA.values(), *nested])
    assert {path: found[name] for path, name in OLLAMA.items()} == listed("ollama")
    assert found["api.Options"] == shape_in(routes.ROUTES["/api/chat"].shape.rules["options"])
    assert found["api.Message"] == shape_in(content.OLLAMA_MESSAGES)
    assert found["openai.Message"] <= shape_in(content.CHAT_MESSAGES)


def test_vllm():
    (wheel,) = CACHE.glob("fields/vllm-*.whl")
    message = "CustomChatCompletionMessageParam"
    found = pydantic_fields(wheel, [*" ".join(VLLM.values()).split(), message])
    assert listed("vllm") == {
        path: {field for name in names.split() for field in found[name]}
        for path, names in VLLM.items()
    }
    assert {"role"} < found[message] <= shape_in(content.CHAT_MESSAGES)


@pytest.fixture(scope="module")
def llama():
    return (CACHE / "llm/llama/bin/llama-server").read_bytes()


def test_llama_cpp_has_each_field(llama):
    """A linker may keep a string as the end of another."""
    names = set().union(*READS["llama.cpp"].values())
    assert {name for name in names if name.encode() + b"\0" not in llama} == set()


@pytest.mark.parametrize(
    ("first", "last", "others"),
    [
        ("timings_per_token", "ignore_eos", {"include_usage", "params_from_json_cmpl"}),
        ("add_generation_prompt", "n_probs", {"enable_thinking"}),
    ],
)
def test_llama_cpp_has_no_new_field(llama, first, last, others):
    """It declares no types, but the strings of the functions that read a request lie together.

    A name that another file used first lies elsewhere, so this can miss one.
    """
    start = llama.index(b"\0%b\0" % first.encode())
    strings = llama[start : llama.index(b"\0%b\0" % last.encode(), start)].decode().split("\0")
    names = {name for name in strings if name.replace(".", "_").isidentifier()}
    assert names - READS["llama.cpp"][CHAT] == others
