"""The table: every route that reaches a model, and what becomes of each of its fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from underseal_core.minimal.table import content, options
from underseal_core.minimal.table.content import STORED
from underseal_core.minimal.table.grammars import grammar, schema
from underseal_core.minimal.table.rules import (
    Each,
    Either,
    Refuse,
    Rule,
    Shape,
    between,
    count,
    data,
    drop,
    flag,
    inline,
    integer,
    number,
    prompts,
    text,
    tokens,
)


@dataclass(frozen=True)
class Route:
    shape: Shape
    forced: Mapping[str, Any] = field(default_factory=dict)
    limits: tuple[str, ...] = ()  # The fields that bound the output; the first one present wins.
    streams: bool | None = None  # Whether it streams when not told; None if it never does.
    ends: tuple[bytes, ...] = ()  # The events that end a stream.
    form: bool = False  # multipart/form-data, not JSON.
    paired: tuple[str, ...] = ()  # A lone one of these is read again with each item of another.


def _all(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_SERVER_TOOL = Refuse("tools that run on the server could carry the prompt out of it")
_STEERS = Refuse("it would steer the model server, which other people share")
_RELOAD = "Ollama would load the model again for everyone; leave it out to use the release's own"

# These hold on every route.
EVERYWHERE: dict[str, Rule] = {
    # They name the user or link requests.
    **_all(drop, "user safety_identifier metadata user_profile_id workspace_id"),
    **_all(drop, "request_id session_id storage_routing client_metadata"),
    # They ask for storage or a shared cache, and change no answer.
    **_all(drop, "store cache_control cache_prompt cache_salt id_slot keep_alive"),
    **_all(drop, "prompt_cache_key prompt_cache_options prompt_cache_retention"),
    **_all(STORED, "previous_response_id conversation container thread"),
    "background": Refuse(STORED.reason, harmless=(False,)),
    **_all(_SERVER_TOOL, "web_search_options mcp_servers tool_server"),
    **_all(_STEERS, "chat_template template lora vllm_xargs logits_processors"),
    **_all(_STEERS, "mm_processor_kwargs media_io_kwargs kv_transfer_params ec_transfer_params"),
    **_all(_STEERS, "n_cache_reuse prompt_embeds image_data multimodal_data"),
    "priority": Refuse(_STEERS.reason, harmless=(0,)),
    "service_tier": Refuse("there is one tier", harmless=("auto", "default", "standard_only")),
    **_all(
        Refuse("it reports on the server's caches or load", harmless=(False,)),
        "timings_per_token return_progress verbose response_fields _debug_render_only",
    ),
}

# Where a route does not list these, a release cannot add them: some server reads each on more
# routes than it documents, and would take media or more work from it than the table has seen.
GUARDED = frozenset(
    name
    for names in (
        "model stream options tools chat_template_kwargs",
        "messages previous_input_messages prompt input content images file",
        "query documents items data_1 data_2",
        "n n_cmpl best_of use_beam_search n_predict num_predict",
        "max_tokens max_completion_tokens max_output_tokens",
    )
    for name in names.split()
)

# llama.cpp allocates as much as this or `repeat_last_n` says. OpenAI and vLLM stop at 20 too.
_LOGPROBS = between(0, 20)
_SAMPLING: dict[str, Rule] = {
    **_all(number, "temperature top_p min_p typical_p frequency_penalty presence_penalty"),
    **_all(number, "repetition_penalty repeat_penalty mirostat_tau mirostat_eta"),
    **_all(integer, "top_k seed mirostat"),
    "repeat_last_n": between(-1, 1 << 20),
    "stop": Either(Each(text)),
}
# Servers hand these to the template engine beside its own arguments, so the names are listed.
_TEMPLATE_OPTIONS: dict[str, Rule] = {
    "chat_template_kwargs": Shape(
        {
            **_all(flag, "enable_thinking thinking preserve_thinking clear_thinking"),
            "reasoning_effort": text,
            "thinking_budget": integer,
        }
    )
}
_STREAM: dict[str, Rule] = {
    "stream": flag,
    "stream_options": Shape(
        {"include_usage": flag, "continuous_usage_stats": flag, "include_obfuscation": drop}
    ),
}
_COMPLETING: dict[str, Rule] = {
    **_SAMPLING,
    **_STREAM,
    **_all(integer, "max_tokens min_tokens"),
    **_all(flag, "echo ignore_eos skip_special_tokens include_stop_str_in_output"),
    "logit_bias": data,
    "json_schema": schema,
    "response_format": options.FORMAT,
    "structured_outputs": options.STRUCTURED_OUTPUTS,
    "grammar": grammar,
    "stop_token_ids": tokens,
    "n": count,
}
_MESSAGES: dict[str, Rule] = {
    **_TEMPLATE_OPTIONS,
    "tool_choice": options.TOOL_CHOICE,
    "thinking": options.THINKING,
    "output_config": options.OUTPUT_CONFIG,
    "output_format": options.FORMAT,
    "messages": Each(content.ANTHROPIC_MESSAGE),
    "system": content.TEXT_BLOCKS,
    "tools": Each(content.ANTHROPIC_TOOL),
    "speed": Refuse("there is one speed", harmless=("standard",)),
    "context_management": Refuse(
        "the server does not edit a conversation",
        harmless=({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    ),
}
_AUDIO: dict[str, Rule] = {
    "file": data,
    **_all(text, "prompt response_format language to_language"),
    **_all(number, "temperature top_p"),
    "seed": integer,
    "stream": flag,
}
_OLLAMA_OPTIONS = Shape(
    {
        **_SAMPLING,
        **_all(integer, "num_predict num_keep"),
        **_all(Refuse(_RELOAD), "num_ctx num_batch num_gpu main_gpu num_thread use_mmap"),
    }
)
_OLLAMA: dict[str, Rule] = {
    **_all(flag, "stream logprobs truncate"),
    "shift": Refuse(_RELOAD, harmless=(True,)),
    "format": schema,
    "think": Either(flag),
    "top_logprobs": _LOGPROBS,
    "options": _OLLAMA_OPTIONS,
}


def _scored(value: Any) -> Any:
    return Each(content.SCORED)(value) if type(value) is list else content.SCORED(value)


def _fields(*groups: Mapping[str, Rule], nullable: tuple[str, ...] = ()) -> Shape:
    rules = {**EVERYWHERE, "model": text}
    for group in groups:
        rules.update(group)
    return Shape(rules, nullable=nullable)


def _audio_route(rules: Mapping[str, Rule]) -> Route:
    return Route(
        _fields(_AUDIO, rules),
        limits=("max_completion_tokens", "max_tokens"),
        streams=False,
        ends=(b"[DONE]", b'"transcript.text.done"'),
        form=True,
    )


def _ollama_route(rules: Mapping[str, Rule]) -> Route:
    return Route(_fields(_OLLAMA, rules), limits=("options.num_predict",), streams=True)


# All of these take POST.
ROUTES: dict[str, Route] = {
    "/v1/chat/completions": Route(
        _fields(
            _COMPLETING,
            _TEMPLATE_OPTIONS,
            _all(options.TOOL_CHOICE, "tool_choice function_call"),
            _all(flag, "logprobs parallel_tool_calls include_reasoning"),
            _all(flag, "add_generation_prompt continue_final_message"),
            _all(integer, "max_completion_tokens thinking_token_budget"),
            _all(text, "reasoning_effort reasoning_format verbosity"),
            {
                "messages": Each(content.CHAT_MESSAGE),
                "top_logprobs": _LOGPROBS,
                "tools": Each(content.CHAT_TOOL),
                "functions": Each(content.FUNCTION),
                "reasoning": options.REASONING,
                "prediction": Shape({"type": text, "content": content.CHAT_CONTENT}),
                "modalities": Refuse("the models answer in text", harmless=(["text"],)),
            },
        ),
        forced={"store": False},
        limits=("max_completion_tokens", "max_tokens"),
        streams=False,
        ends=(b"[DONE]",),
    ),
    "/v1/completions": Route(
        _fields(
            _COMPLETING,
            {"prompt": prompts, "suffix": text, "best_of": count, "logprobs": _LOGPROBS},
            nullable=("max_tokens",),  # No limit, where leaving it out means 16.
        ),
        limits=("max_tokens",),
        streams=False,
        ends=(b"[DONE]",),
    ),
    "/v1/embeddings": Route(
        _fields(
            {
                "input": prompts,
                "dimensions": count,
                "encoding_format": text,
                "truncate_prompt_tokens": integer,
            }
        )
    ),
    "/v1/responses": Route(
        _fields(
            _SAMPLING,
            _STREAM,
            _TEMPLATE_OPTIONS,
            _all(integer, "max_output_tokens max_tool_calls"),
            _all(text, "instructions truncation"),
            {
                "input": Either(Each(content.RESPONSE_ITEM)),
                "tools": Each(content.RESPONSE_TOOL),
                "tool_choice": options.TOOL_CHOICE,
                "text": options.TEXT,
                "reasoning": options.REASONING,
                "parallel_tool_calls": flag,
                "top_logprobs": _LOGPROBS,
                "include": Each(text),
                "prompt": STORED,
            },
        ),
        forced={"store": False},
        limits=("max_output_tokens",),
        streams=False,
        ends=(b'"response.completed"', b'"response.incomplete"', b'"response.failed"'),
    ),
    "/v1/messages": Route(
        _fields(
            _MESSAGES,
            _all(number, "temperature top_p"),
            _all(integer, "max_tokens top_k"),
            {"stop_sequences": Each(text), "stream": flag},
        ),
        limits=("max_tokens",),
        streams=False,
        ends=(b'"message_stop"',),
    ),
    "/v1/messages/count_tokens": Route(_fields(_MESSAGES)),
    "/v1/audio/transcriptions": _audio_route(
        _all(Each(text), "timestamp_granularities[] include[] keywords[] languages[]")
    ),
    "/v1/audio/translations": _audio_route({}),
    "/v1/rerank": Route(
        _fields(
            _all(_scored, "query documents"),
            _all(integer, "top_n truncate_prompt_tokens"),
            {"return_documents": flag},
        ),
        paired=("query", "documents"),
    ),
    "/v1/score": Route(
        _fields(
            _all(_scored, "text_1 text_2 queries documents"),
            {"encoding_format": text, "truncate_prompt_tokens": integer},
        ),
        paired=("text_1", "text_2", "queries", "documents"),
    ),
    "/api/chat": _ollama_route(
        {"messages": Each(content.OLLAMA_MESSAGE), "tools": Each(content.CHAT_TOOL)}
    ),
    "/api/generate": _ollama_route(
        {
            **_all(text, "prompt suffix system"),
            "raw": flag,
            "images": Each(inline),
            "context": tokens,
        }
    ),
    "/api/embed": Route(
        _fields(
            {"input": prompts, "truncate": flag, "dimensions": count, "options": _OLLAMA_OPTIONS}
        )
    ),
    "/api/embeddings": Route(_fields({"prompt": text, "options": _OLLAMA_OPTIONS})),
    # Its answer describes the published weights alone. Go's client always sends these two fields.
    "/api/show": Route(_fields({"system": text, "name": drop})),
}

# These take GET and are answered from the manifest, as is one model under `ONE_MODEL`.
LISTINGS = ("/v1/models", "/api/tags")
ONE_MODEL = "/v1/models/"
