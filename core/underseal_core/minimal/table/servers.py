"""The top-level fields that each model server reads, by route. Any other is dropped.

They are those of llama.cpp b9222, Ollama 0.24.0 and vLLM 0.36.0, and the interop tests compare them
with those builds. On a route that is not listed here, every field of the table applies.
"""


def _names(*groups: str) -> frozenset[str]:
    return frozenset(" ".join(groups).split())


_LLAMA_SAMPLING = """
    stream stream_options temperature top_k top_p min_p typical_p top_n_sigma xtc_probability
    xtc_threshold dynatemp_range dynatemp_exponent repeat_last_n repeat_penalty frequency_penalty
    presence_penalty dry_multiplier dry_base dry_allowed_length dry_penalty_last_n
    dry_sequence_breakers mirostat mirostat_tau mirostat_eta adaptive_target adaptive_decay seed
    min_keep samplers logit_bias ignore_eos stop backend_sampling lora id_slot
    cache_prompt n_cache_reuse timings_per_token return_progress response_fields t_max_predict_ms
    verbose"""
_LLAMA_COMPLETING = """
    max_tokens max_completion_tokens n_predict n n_cmpl n_indent n_keep n_discard n_probs logprobs
    post_sampling_probs return_tokens json_schema grammar grammar_type grammar_lazy grammar_triggers
    reasoning_format chat_format chat_parser generation_prompt parse_tool_calls preserved_tokens
    reasoning_budget_tokens reasoning_budget_start_tag reasoning_budget_end_tag
    reasoning_budget_message"""
_LLAMA_TOOLS = "tools tool_choice parallel_tool_calls chat_template_kwargs thinking_budget_tokens"
_LLAMA_MESSAGES = "messages system tools tool_choice thinking chat_template_kwargs metadata"
_MESSAGES_SAMPLING = "max_tokens stream temperature top_p top_k stop_sequences"

_OLLAMA_COMPLETING = """
    max_tokens stream stream_options temperature top_p frequency_penalty presence_penalty seed stop
    logprobs _debug_render_only"""
_OLLAMA_OWN = """
    format keep_alive logprobs top_logprobs options shift stream think truncate
    _debug_render_only"""

_VLLM_SHARED = "user request_id priority cache_salt"
_VLLM_MEDIA = "chat_template_kwargs media_io_kwargs mm_processor_kwargs"
_VLLM_ENGINE = """
    min_tokens watermarking cache_salt mm_payload return_mm_kwargs vllm_xargs kv_transfer_params
    ec_transfer_params"""
_VLLM_DECODING = """
    stream temperature top_p top_k min_p seed frequency_penalty presence_penalty repetition_penalty
    include_stop_str_in_output watermarking vllm_xargs"""
_VLLM_SAMPLING = f"""
    {_VLLM_SHARED} {_VLLM_ENGINE} {_VLLM_DECODING} stop stop_token_ids ignore_eos logit_bias
    skip_special_tokens spaces_between_special_tokens structured_outputs thinking_token_budget
    session_id"""
_VLLM_TRUNCATING = "truncate_prompt_tokens truncation_side add_special_tokens"
_VLLM_COMPLETING = f"""
    {_VLLM_SAMPLING} {_VLLM_TRUNCATING} max_tokens n echo logprobs response_format stream_options
    stream_interval use_beam_search length_penalty allowed_token_ids bad_words prompt_logprobs
    logprob_token_ids repetition_detection return_tokens_as_token_ids return_token_ids
    return_token_offsets return_weight_versions routed_experts_prompt_start"""
_VLLM_TOOLS = f"{_VLLM_MEDIA} tools tool_choice parallel_tool_calls top_logprobs include_reasoning"
_VLLM_TEMPLATING = "messages chat_template add_generation_prompt continue_final_message"
_VLLM_MESSAGES = "messages system tools tool_choice thinking output_config chat_template_kwargs"
_VLLM_POOLING = f"{_VLLM_SHARED} {_VLLM_MEDIA} {_VLLM_TRUNCATING} padding use_activation"
_VLLM_SCORING = f"{_VLLM_POOLING} documents instruction max_tokens_per_query max_tokens_per_doc"
_VLLM_AUDIO = f"""
    {_VLLM_DECODING} file prompt language to_language hotwords response_format n use_beam_search
    length_penalty max_completion_tokens stream_include_usage stream_continuous_usage_stats"""

READS: dict[str, dict[str, frozenset[str]]] = {
    "llama.cpp": {
        "/v1/chat/completions": _names(
            _LLAMA_SAMPLING,
            _LLAMA_COMPLETING,
            _LLAMA_TOOLS,
            "messages response_format top_logprobs add_generation_prompt continue_final_message",
        ),
        "/v1/completions": _names(_LLAMA_SAMPLING, _LLAMA_COMPLETING, "prompt echo best_of suffix"),
        "/v1/responses": _names(
            _LLAMA_SAMPLING, _LLAMA_TOOLS, "input instructions max_output_tokens"
        ),
        "/v1/messages": _names(_LLAMA_MESSAGES, _MESSAGES_SAMPLING),
        "/v1/messages/count_tokens": _names(_LLAMA_MESSAGES),
        "/v1/embeddings": _names("input content encoding_format embd_normalize"),
        "/v1/rerank": _names("query documents texts top_n return_text"),
    },
    "ollama": {
        "/v1/chat/completions": _names(
            _OLLAMA_COMPLETING,
            "messages tools response_format reasoning reasoning_effort top_logprobs",
        ),
        "/v1/completions": _names(_OLLAMA_COMPLETING, "prompt suffix"),
        "/v1/responses": _names(
            "input instructions tools text reasoning include truncation max_output_tokens stream",
            "temperature top_p background conversation",
        ),
        "/v1/messages": _names(
            _MESSAGES_SAMPLING, "messages system tools tool_choice thinking output_config metadata"
        ),
        "/v1/embeddings": _names("input dimensions encoding_format"),
        "/api/chat": _names(_OLLAMA_OWN, "messages tools"),
        "/api/generate": _names(
            _OLLAMA_OWN, "prompt suffix system template raw images context width height steps"
        ),
        "/api/embed": _names("input dimensions truncate options keep_alive"),
        "/api/embeddings": _names("prompt options keep_alive"),
    },
    "vllm": {
        "/v1/chat/completions": _names(
            _VLLM_COMPLETING,
            _VLLM_TOOLS,
            _VLLM_TEMPLATING,
            "max_completion_tokens reasoning_effort documents return_prompt_text",
        ),
        "/v1/completions": _names(_VLLM_COMPLETING, "prompt prompt_embeds suffix"),
        "/v1/responses": _names(
            _VLLM_SAMPLING,
            _VLLM_TOOLS,
            "input instructions text reasoning include truncation max_output_tokens max_tool_calls",
            "prompt previous_response_id previous_input_messages enable_response_messages",
            "background store metadata service_tier safety_identifier",
            "prompt_cache_key prompt_cache_options prompt_cache_retention",
        ),
        "/v1/messages": _names(_VLLM_MESSAGES, _MESSAGES_SAMPLING, _VLLM_ENGINE, "metadata"),
        "/v1/messages/count_tokens": _names(_VLLM_MESSAGES),
        "/v1/embeddings": _names(
            _VLLM_POOLING,
            _VLLM_TEMPLATING,
            "input dimensions encoding_format embed_dtype endianness",
        ),
        "/v1/rerank": _names(_VLLM_SCORING, "query top_n return_documents"),
        "/v1/score": _names(_VLLM_SCORING, "text_1 text_2 data_1 data_2 queries items"),
        "/v1/audio/transcriptions": _names(
            _VLLM_AUDIO, "timestamp_granularities[] transcript_mode ignore_eos"
        ),
        "/v1/audio/translations": _names(_VLLM_AUDIO),
    },
}
