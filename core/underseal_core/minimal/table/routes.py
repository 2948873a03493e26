"""Lists every route that reaches a model, and what becomes of each of its fields."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from msgspec import field

from underseal_core.schema import Record

from . import content, options, rules
from .content import STORED
from .rules import (
    Each,
    Refuse,
    Rules,
    Shape,
    TextOr,
    drop,
    flag,
    grammar,
    integer,
    number,
    same,
    schema,
    text,
)
from .spellings import Instructions, Plain, Usual


class Route(Record, dict=True):
    """Says which fields a path takes, and how its output is bounded and streamed."""

    fields: list[Rules]  # Where two groups name a field, the later one wins.
    nullable: tuple[str, ...] = ()
    forced: Mapping[str, Any] = field(default_factory=dict)
    limits: tuple[str, ...] = ()  # The fields that bound the output; the first one present wins.
    streams: bool | None = None  # Whether it streams when not told; None if it never does.
    ends: tuple[bytes, ...] = ()  # The events that end a stream.
    form: bool = False  # multipart/form-data, not JSON.
    paired: tuple[str, ...] = ()  # A lone one of these is read again with each item of another.
    whole: rules.Rule = rules.data  # For the request as one, after its fields.
    extras: Mapping[str, Rules] = field(default_factory=dict)  # What an `extra_fields` name sets.
    packs: bool = False  # A client asks for vectors in base64, and unpacks them if the app did not.

    @cached_property
    def shape(self) -> Shape:
        merged = {name: rule for group in self.fields for name, rule in group.items()}
        return Shape(merged, nullable=self.nullable)


_SERVER_TOOL = Refuse("tools that run on the server could carry the prompt out of it")
_STEERS = Refuse("it would steer the model server, which other people share")
_REPORTS = Refuse("it reports on the server's caches or load", harmless=(False,))
_RELOAD = Refuse(
    "Ollama would load the model again for everyone; leave it out to use the release's own"
)

# These hold on every route.
EVERYWHERE: Rules = {
    "model": text,
    # They name the user or link requests.
    **same(drop, "user safety_identifier metadata user_profile_id workspace_id"),
    **same(drop, "request_id session_id storage_routing client_metadata"),
    # They ask for storage or a shared cache, and change no answer.
    **same(drop, "store cache_control cache_prompt cache_salt id_slot keep_alive"),
    **same(drop, "prompt_cache_key prompt_cache_options prompt_cache_retention"),
    **same(STORED, "previous_response_id conversation container thread"),
    "background": Refuse(STORED.reason, harmless=(False,)),
    **same(_SERVER_TOOL, "web_search_options mcp_servers tool_server"),
    **same(_STEERS, "chat_template template lora vllm_xargs logits_processors"),
    **same(_STEERS, "mm_processor_kwargs media_io_kwargs kv_transfer_params ec_transfer_params"),
    **same(_STEERS, "n_cache_reuse prompt_embeds image_data multimodal_data"),
    "priority": Refuse(_STEERS.reason, harmless=(0,)),
    "service_tier": Refuse("there is one tier", harmless=("auto", "default", "standard_only")),
    **same(
        _REPORTS, "timings_per_token return_progress verbose response_fields _debug_render_only"
    ),
}

# Where a route does not list these, a release cannot add them: some server reads each on more
# routes than it documents, and would take media or more work from it than the table has seen.
GUARDED = frozenset(
    {"model", "stream", "options", "tools", "chat_template_kwargs"}
    | {"messages", "previous_input_messages", "prompt", "input", "content", "images", "file"}
    | {"query", "documents", "items", "data_1", "data_2"}
    | {"n", "n_cmpl", "best_of", "use_beam_search", "n_predict", "num_predict"}
    | {"max_tokens", "max_completion_tokens", "max_output_tokens"}
)

_PROMPTS = Plain(rules.Prompts())
_OFF = Usual(flag, (False,))
_SAMPLING: Rules = {
    **same(number, "temperature top_p min_p typical_p frequency_penalty presence_penalty"),
    **same(number, "repetition_penalty repeat_penalty mirostat_tau mirostat_eta"),
    **same(integer, "top_k seed mirostat"),
    "repeat_last_n": integer,
    "stop": TextOr(Each(text)),
}
# Servers hand these to the template engine beside its own arguments, so the names are listed.
_TEMPLATE_OPTIONS: Rules = {
    "chat_template_kwargs": Shape(
        {
            **same(flag, "enable_thinking thinking preserve_thinking clear_thinking"),
            "reasoning_effort": text,
            "thinking_budget": integer,
        }
    )
}
_STREAM: Rules = {
    "stream": flag,
    "stream_options": Usual(
        Shape({**same(_OFF, "include_usage continuous_usage_stats"), "include_obfuscation": drop}),
        ({},),
    ),
}
_COMPLETING: Rules = {
    **same(integer, "max_tokens min_tokens"),
    **same(flag, "echo ignore_eos skip_special_tokens include_stop_str_in_output"),
    "logit_bias": Usual(rules.data, ({},)),
    "json_schema": schema,
    "response_format": options.FORMAT,
    "structured_outputs": options.STRUCTURED_OUTPUTS,
    "grammar": grammar,
    "stop_token_ids": rules.tokens,
    "stop": Usual(Plain(Each(text)), ([],)),
    "n": Usual(rules.count, (1,)),
}
_CHAT: Rules = {
    **same(options.TOOL_CHOICE, "tool_choice function_call"),
    "logprobs": _OFF,
    **same(flag, "parallel_tool_calls include_reasoning"),
    **same(flag, "add_generation_prompt continue_final_message"),
    **same(integer, "max_completion_tokens thinking_token_budget"),
    **same(text, "reasoning_effort reasoning_format verbosity"),
    "messages": content.CHAT_MESSAGES,
    "top_logprobs": integer,
    "tools": content.CHAT_TOOLS,
    "functions": Each(content.FUNCTION),
    "reasoning": options.REASONING,
    "prediction": Shape({"type": text, "content": content.CHAT_CONTENT}),
    "modalities": Refuse("the models answer in text", harmless=(["text"],)),
}
_COMPLETIONS = {"prompt": _PROMPTS, "suffix": text, "best_of": rules.count, "logprobs": integer}
_EMBEDDING: Rules = {"input": _PROMPTS, "dimensions": rules.count}
_POOLING: Rules = {"encoding_format": Usual(text, ("float",)), "truncate_prompt_tokens": integer}
_RERANK = {**same(integer, "top_n truncate_prompt_tokens"), "return_documents": flag}
_RESPONSES: Rules = {
    **same(integer, "max_output_tokens max_tool_calls"),
    "instructions": text,
    "truncation": Usual(text, ("disabled",)),
    "input": content.RESPONSE_INPUT,
    "tools": Usual(Each(content.RESPONSE_TOOL), ([],)),
    "tool_choice": options.TOOL_CHOICE,
    "text": options.TEXT_OPTIONS,
    "reasoning": options.REASONING,
    "parallel_tool_calls": flag,
    "top_logprobs": integer,
    "include": Usual(Each(text), ([],)),
    "prompt": STORED,
}
_MESSAGES: Rules = {
    **_TEMPLATE_OPTIONS,
    "tool_choice": options.TOOL_CHOICE,
    "thinking": options.THINKING,
    "output_config": options.OUTPUT_CONFIG,
    "output_format": options.FORMAT,
    "messages": content.ANTHROPIC_MESSAGES,
    "system": Plain(content.TEXT_BLOCKS, "text"),
    "tools": content.ANTHROPIC_TOOLS,
    "speed": Refuse("there is one speed", harmless=("standard",)),
    "context_management": Refuse(
        "the server does not edit a conversation",
        harmless=({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    ),
}
_MESSAGES_SAMPLING = {**same(number, "temperature top_p"), **same(integer, "max_tokens top_k")}
_AUDIO: Rules = {
    "file": rules.data,
    **same(text, "prompt response_format language to_language"),
    **same(number, "temperature top_p"),
    "seed": integer,
    "stream": flag,
}
_OLLAMA_OPTIONS = Usual(
    Shape(
        {
            **_SAMPLING,
            **same(integer, "num_predict num_keep"),
            **same(_RELOAD, "num_ctx num_batch num_gpu main_gpu num_thread use_mmap"),
        }
    ),
    ({},),
)
_OLLAMA: Rules = {
    **same(flag, "stream logprobs truncate"),
    "shift": Refuse(_RELOAD.reason, harmless=(True,)),
    "format": schema,
    "think": TextOr(flag),
    "top_logprobs": integer,
    "options": _OLLAMA_OPTIONS,
}


def _audio_route(own: Rules) -> Route:
    return Route(
        [EVERYWHERE, _AUDIO, own],
        limits=("max_completion_tokens", "max_tokens"),
        streams=False,
        ends=(b"[DONE]", b'"transcript.text.done"'),
        form=True,
    )


def _ollama_route(own: Rules) -> Route:
    return Route([EVERYWHERE, _OLLAMA, own], limits=("options.num_predict",), streams=True)


# All of these take POST.
ROUTES: dict[str, Route] = {
    "/v1/chat/completions": Route(
        [EVERYWHERE, _SAMPLING, _STREAM, _COMPLETING, _TEMPLATE_OPTIONS, _CHAT],
        extras={"messages.name": {"messages": content.NAMED_MESSAGES}},
        forced={"store": False},
        limits=("max_completion_tokens", "max_tokens"),
        streams=False,
        ends=(b"[DONE]",),
    ),
    "/v1/completions": Route(
        [EVERYWHERE, _SAMPLING, _STREAM, _COMPLETING, _COMPLETIONS],
        nullable=("max_tokens",),  # No limit, where leaving it out means 16.
        limits=("max_tokens",),
        streams=False,
        ends=(b"[DONE]",),
    ),
    "/v1/embeddings": Route([EVERYWHERE, _EMBEDDING, _POOLING], packs=True),
    "/v1/responses": Route(
        [EVERYWHERE, _SAMPLING, _STREAM, _TEMPLATE_OPTIONS, _RESPONSES],
        whole=Instructions(),
        forced={"store": False},
        limits=("max_output_tokens",),
        streams=False,
        ends=(b'"response.completed"', b'"response.incomplete"', b'"response.failed"'),
    ),
    "/v1/messages": Route(
        [
            EVERYWHERE,
            _MESSAGES,
            _MESSAGES_SAMPLING,
            {"stop_sequences": Usual(Each(text), ([],)), "stream": flag},
        ],
        limits=("max_tokens",),
        streams=False,
        ends=(b'"message_stop"',),
    ),
    "/v1/messages/count_tokens": Route([EVERYWHERE, _MESSAGES]),
    "/v1/audio/transcriptions": _audio_route(
        same(Each(text), "timestamp_granularities[] include[] keywords[] languages[]")
    ),
    "/v1/audio/translations": _audio_route({}),
    "/v1/rerank": Route(
        [EVERYWHERE, same(content.SCORED, "query documents"), _RERANK],
        paired=("query", "documents"),
    ),
    "/v1/score": Route(
        [EVERYWHERE, same(content.SCORED, "text_1 text_2 queries documents"), _POOLING],
        paired=("text_1", "text_2", "queries", "documents"),
    ),
    "/api/chat": _ollama_route({"messages": content.OLLAMA_MESSAGES, "tools": content.CHAT_TOOLS}),
    "/api/generate": _ollama_route(
        {
            **same(text, "prompt suffix system"),
            "raw": flag,
            "images": Each(content.INLINE),
            "context": rules.tokens,
        }
    ),
    "/api/embed": Route([EVERYWHERE, _EMBEDDING, {"truncate": flag, "options": _OLLAMA_OPTIONS}]),
    "/api/embeddings": Route([EVERYWHERE, {"prompt": text, "options": _OLLAMA_OPTIONS}]),
    # Its answer describes the published weights alone. Go's client always sends these two fields.
    "/api/show": Route([EVERYWHERE, {"system": text, "name": drop}]),
}

# These take GET and are answered from the manifest, as is one model under `ONE_MODEL`.
LISTINGS = ("/v1/models", "/api/tags")
ONE_MODEL = "/v1/models/"
