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
    renamed: Mapping[str, str] = field(default_factory=dict)  # A server's own names for a field.
    named_by: tuple[str, ...] = ("model",)  # The first of these that is not empty names the model.
    whole: rules.Rule = rules.data  # For the request as one, after its fields.
    extras: Mapping[str, Rules] = field(default_factory=dict)  # What an `extra_fields` name sets.
    packs: bool = False  # A client asks for vectors in base64, and unpacks them if the app did not.

    @cached_property
    def shape(self) -> Shape:
        merged = {name: rule for group in self.fields for name, rule in group.items()}
        return Shape(merged, nullable=self.nullable)


_STEERS = Refuse("it would steer the model server, which other people share")
_STEERS_IF_SET = Refuse(_STEERS.reason, harmless=(False,))
_REPORTS = Refuse("it reports on the server's caches or load", harmless=(False,))
_RELOAD = Refuse("Ollama would load the model again for everyone")
_HISTORY = Refuse(STORED.reason, "send the whole conversation each time")

# These hold on every route. A field that is not listed is dropped too, but a release may add it.
EVERYWHERE: Rules = {
    "model": text,
    # They name the user or link requests.
    **same(drop, "user safety_identifier metadata user_profile_id workspace_id"),
    **same(drop, "request_id session_id storage_routing client_metadata"),
    # They ask for storage, a shared cache or a tier, and change no answer.
    **same(drop, "store cache_control cache_prompt cache_salt id_slot keep_alive service_tier"),
    **same(drop, "prompt_cache_key prompt_cache_options prompt_cache_retention"),
    # They offer tools that could carry the prompt out of the machine.
    **same(drop, "web_search_options mcp_servers tool_server container"),
    **same(_HISTORY, "previous_response_id conversation thread"),
    "background": Refuse(STORED.reason, harmless=(False,)),
    **same(_STEERS, "chat_template template lora vllm_xargs logits_processors mm_payload"),
    **same(_STEERS, "mm_processor_kwargs media_io_kwargs kv_transfer_params ec_transfer_params"),
    **same(_STEERS, "prompt_embeds image_data multimodal_data"),
    **same(_STEERS_IF_SET, "priority n_cache_reuse use_beam_search return_mm_kwargs"),
    **same(_REPORTS, "timings_per_token return_progress verbose response_fields t_max_predict_ms"),
    **same(_REPORTS, "_debug_render_only return_weight_versions routed_experts_prompt_start"),
}

# These meet their rule even if the server does not read them. The gateway can put the limits and
# the format in the server's own words, and with no stored state the others would lose history.
ALWAYS = frozenset(
    {"model", "stream", "max_tokens", "max_completion_tokens", "text"}
    | {"previous_response_id", "conversation", "thread", "background", "prompt"}
)

_PROMPTS = Plain(rules.Prompts())
_OFF = Usual(flag, (False,))
_SAMPLING: Rules = {
    **same(number, "temperature top_p min_p typical_p frequency_penalty presence_penalty"),
    **same(number, "repetition_penalty repeat_penalty mirostat_tau mirostat_eta length_penalty"),
    **same(number, "top_n_sigma xtc_probability xtc_threshold dynatemp_range dynatemp_exponent"),
    **same(number, "dry_multiplier dry_base adaptive_target adaptive_decay"),
    **same(integer, "top_k seed mirostat repeat_last_n min_keep min_tokens"),
    **same(integer, "dry_allowed_length dry_penalty_last_n"),
    **same(flag, "ignore_eos include_stop_str_in_output watermarking"),
    **same(flag, "skip_special_tokens spaces_between_special_tokens"),
    **same(Each(text), "dry_sequence_breakers bad_words"),
    **same(rules.tokens, "stop_token_ids allowed_token_ids"),
    **same(integer, "thinking_token_budget thinking_budget_tokens"),
    "backend_sampling": _STEERS_IF_SET,
    "samplers": TextOr(Each(text)),
    "repetition_detection": Shape(same(integer, "max_pattern_size min_pattern_size min_count")),
    "logit_bias": Usual(rules.data, ({},)),
    "structured_outputs": options.STRUCTURED_OUTPUTS,
    "stop": Usual(Plain(Each(text)), ([],)),
}
_TRUNCATING: Rules = {
    "truncate_prompt_tokens": integer,
    "truncation_side": text,
    "add_special_tokens": flag,
}
# Servers hand these to the template engine beside its own arguments, so the names are listed.
_TEMPLATE_OPTIONS: Rules = {
    "chat_template_kwargs": Shape(
        {
            **same(flag, "enable_thinking thinking preserve_thinking clear_thinking"),
            **same(flag, "drop_thinking truncate_history_thinking low_effort"),
            **same(text, "reasoning_effort thinking_mode"),
            "thinking_budget": integer,
        },
        others=Refuse("it could set an argument of the server's template engine"),
    )
}
_TEMPLATING: Rules = {
    **_TEMPLATE_OPTIONS,
    **same(flag, "add_generation_prompt continue_final_message"),
    "messages": content.CHAT_MESSAGES,
}
_STREAM: Rules = {
    "stream": flag,
    "stream_options": Usual(Shape(same(_OFF, "include_usage continuous_usage_stats")), ({},)),
}
_COMPLETING: Rules = {
    **_TRUNCATING,
    **same(integer, "max_tokens max_completion_tokens n_predict stream_interval"),
    **same(integer, "n_probs n_indent n_keep n_discard"),
    **same(flag, "echo post_sampling_probs return_tokens return_token_ids return_prompt_text"),
    **same(flag, "return_tokens_as_token_ids return_token_offsets"),
    **same(Usual(rules.count, (1,)), "n n_cmpl"),
    "json_schema": schema,
    "response_format": options.FORMAT,
    "grammar": grammar,
    "reasoning_format": text,
    "logprob_token_ids": rules.tokens,
    "prompt_logprobs": _STEERS,  # It takes memory for the whole vocabulary at each token.
    # llama.cpp's chat route passes these to its own parsers.
    **same(_STEERS, "chat_format chat_parser generation_prompt preserved_tokens"),
    **same(_STEERS_IF_SET, "grammar_type grammar_lazy grammar_triggers parse_tool_calls"),
    **same(_STEERS, "reasoning_budget_tokens reasoning_budget_message"),
    **same(_STEERS, "reasoning_budget_start_tag reasoning_budget_end_tag"),
}
_LLAMA_NAMES = {"n_predict": "max_tokens", "n_cmpl": "n"}
_CHAT: Rules = {
    **same(options.TOOL_CHOICE, "tool_choice function_call"),
    "logprobs": _OFF,
    **same(flag, "parallel_tool_calls include_reasoning"),
    **same(text, "reasoning_effort verbosity"),
    "top_logprobs": integer,
    "tools": content.CHAT_TOOLS,
    "functions": Each(content.FUNCTION),
    "documents": rules.data,  # For the template to print.
    "reasoning": options.REASONING,
    "prediction": Shape({"type": text, "content": content.CHAT_CONTENT}),
}
_COMPLETIONS = {"prompt": _PROMPTS, "suffix": text, "best_of": rules.count, "logprobs": integer}
_EMBEDDING: Rules = {"input": _PROMPTS, "dimensions": rules.count}
_POOLING: Rules = {
    **_TRUNCATING,
    **_TEMPLATE_OPTIONS,
    "encoding_format": Usual(text, ("float",)),
    "use_activation": flag,
    "padding": Refuse(_STEERS.reason, harmless=("do_not_pad",)),
}
_VECTORS: Rules = {
    **same(text, "embed_dtype endianness"),
    "embd_normalize": integer,
    "content": _PROMPTS,
}
_SCORING: Rules = {
    **_POOLING,
    **same(integer, "max_tokens_per_query max_tokens_per_doc"),
    "instruction": text,
}
_RERANK: Rules = {"top_n": integer, **same(flag, "return_documents return_text")}
_RANKED = ("query", "documents", "texts")
_SCORED = ("text_1", "text_2", "data_1", "data_2", "queries", "documents", "items")
_RESPONSES: Rules = {
    **same(integer, "max_output_tokens max_tool_calls top_logprobs"),
    **same(flag, "parallel_tool_calls include_reasoning enable_response_messages"),
    "instructions": text,
    "truncation": Usual(text, ("disabled",)),
    "input": content.RESPONSE_INPUT,
    "tools": Usual(content.RESPONSE_TOOLS, ([],)),
    "tool_choice": options.TOOL_CHOICE,
    "text": options.TEXT_OPTIONS,
    "reasoning": options.REASONING,
    "include": Usual(Each(text), ([],)),
    "prompt": STORED,
    "previous_input_messages": Refuse("they would reach the model unread", "send them as `input`"),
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
}
_MESSAGES_SAMPLING: Rules = {
    **same(number, "temperature top_p"),
    **same(integer, "max_tokens min_tokens top_k"),
    **same(flag, "stream watermarking"),
    "stop_sequences": Usual(Each(text), ([],)),
}
_AUDIO: Rules = {
    "file": rules.data,
    **same(text, "prompt response_format language to_language hotwords transcript_mode"),
    **same(number, "temperature top_p min_p length_penalty"),
    **same(number, "frequency_penalty presence_penalty repetition_penalty"),
    **same(integer, "seed top_k max_completion_tokens"),
    **same(flag, "stream stream_include_usage stream_continuous_usage_stats"),
    **same(flag, "include_stop_str_in_output ignore_eos watermarking"),
    "n": Usual(rules.count, (1,)),
}
_OLLAMA_OPTIONS = Usual(
    Shape(
        {
            **same(number, "temperature top_p min_p typical_p"),
            **same(number, "frequency_penalty presence_penalty repeat_penalty"),
            **same(integer, "top_k seed repeat_last_n num_predict num_keep"),
            "stop": TextOr(Each(text)),
            "num_ctx": drop,  # Apps send it unasked. The release sets the context's length.
            **same(_RELOAD, "num_batch num_gpu main_gpu num_thread use_mmap"),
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
        [EVERYWHERE, _SAMPLING, _STREAM, _COMPLETING, _TEMPLATING, _CHAT],
        renamed=_LLAMA_NAMES,
        extras={"messages.name": {"messages": content.NAMED_MESSAGES}},
        forced={"store": False},
        limits=("max_completion_tokens", "max_tokens"),
        streams=False,
        ends=(b"[DONE]",),
    ),
    "/v1/completions": Route(
        [EVERYWHERE, _SAMPLING, _STREAM, _COMPLETING, _COMPLETIONS],
        nullable=("max_tokens",),  # No limit, where leaving it out means 16.
        renamed={"max_completion_tokens": "max_tokens", **_LLAMA_NAMES},
        limits=("max_tokens",),
        streams=False,
        ends=(b"[DONE]",),
    ),
    "/v1/embeddings": Route([EVERYWHERE, _EMBEDDING, _POOLING, _VECTORS, _TEMPLATING], packs=True),
    "/v1/responses": Route(
        [EVERYWHERE, _SAMPLING, _STREAM, _TEMPLATE_OPTIONS, _RESPONSES],
        whole=Instructions(),
        forced={"store": False},
        limits=("max_output_tokens",),
        streams=False,
        ends=(b'"response.completed"', b'"response.incomplete"', b'"response.failed"'),
    ),
    "/v1/messages": Route(
        [EVERYWHERE, _MESSAGES, _MESSAGES_SAMPLING],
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
        [EVERYWHERE, dict.fromkeys(_RANKED, content.SCORED), _SCORING, _RERANK], paired=_RANKED
    ),
    "/v1/score": Route(
        [EVERYWHERE, dict.fromkeys(_SCORED, content.SCORED), _SCORING], paired=_SCORED
    ),
    "/api/chat": _ollama_route({"messages": content.OLLAMA_MESSAGES, "tools": content.CHAT_TOOLS}),
    "/api/generate": _ollama_route(
        {
            **same(text, "prompt suffix system"),
            "raw": flag,
            "images": Each(content.INLINE),
            "context": rules.tokens,
            **same(Refuse("no output cap bounds an image", harmless=(0,)), "width height steps"),
        }
    ),
    "/api/embed": Route([EVERYWHERE, _EMBEDDING, {"truncate": flag, "options": _OLLAMA_OPTIONS}]),
    "/api/embeddings": Route([EVERYWHERE, {"prompt": text, "options": _OLLAMA_OPTIONS}]),
    # A client answers this from the release. Any other's gets the server's own description.
    "/api/show": Route([EVERYWHERE, {"system": text}], named_by=("model", "name")),
}

# Where a route does not list these, a release cannot add them: some server reads each on more
# routes than it documents. They are what any route drops or refuses, and what would bring media or
# more work than the table has seen.
GUARDED = frozenset(
    {"model", "stream", "options", "tools", "chat_template_kwargs"}
    | {"messages", "prompt", "input", "content", "images", "file"}
    | {"query", "documents", "texts", "items", "data_1", "data_2"}
    | {"n", "n_cmpl", "best_of", "n_predict", "num_predict"}
    | {"max_tokens", "max_completion_tokens", "max_output_tokens"}
    | {
        name
        for route in ROUTES.values()
        for name, rule in route.shape.rules.items()
        if isinstance(rule, rules.Drop | Refuse) and name not in EVERYWHERE
    }
)

# These take GET and are answered from the manifest, as is one model under `ONE_MODEL`.
LISTINGS = ("/v1/models", "/api/tags", "/api/ps", "/api/version")
ONE_MODEL = "/v1/models/"

# What servers and other proxies take before a route: its version twice or not at all, or the API's
# name. Azure's SDK names a deployment there.
PREFIX = "(?:/(?:v1|v2|api(?=/v1/|/api/)|openai(?:/deployments/[^/]+)?|anthropic|ollama)(?=/))*"
OTHER_PATHS = {"/v1/reranking": "/v1/rerank"}
# What Ollama takes before and after a model's name, which it reads in either case.
NAME_EXTRAS = "^(?:registry[.]ollama[.]ai/)?library/|:latest$"
