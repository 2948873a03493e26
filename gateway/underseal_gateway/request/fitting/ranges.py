"""The values of each option that a server is shown to survive, and the lengths of its lists."""

import re
from collections.abc import Callable
from typing import Any

from underseal_core.minimal.table.routes import ROUTES
from underseal_core.minimal.table.rules import Unfit, number, text
from underseal_core.protocol.manifest import Server
from underseal_gateway.request.fitting.compilers import unsupported

Check = Callable[[Any], Any]
Checks = dict[str, Check]

INT32 = (1 << 31) - 1
MAX_BATCH = 2048
LEAST = 1e-9  # Servers divide by some options, in single precision.
_SAMPLERS = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature adaptive_p"
_token_id = re.compile("[0-9]{1,9}").fullmatch


def _between(least: float, most: float, names: str) -> Checks:
    def check(value: Any) -> Any:
        if type(value) is bool:  # Chat's `logprobs`.
            return value
        amount = value if type(value) is float else number.apply(value)
        if not least <= amount <= most:
            raise Unfit(f"must be from {least:,} to {most:,}")
        return amount if abs(amount) >= LEAST else 0

    return dict.fromkeys(names.split(), check)


def _texts(count: int, length: int, names: str) -> Checks:
    def check(value: Any) -> Any:
        listed = value if type(value) is list else [value]
        if len(listed) > count or any(len(text.apply(each)) > length for each in listed):
            raise Unfit(f"must be at most {count:,} strings of at most {length:,} characters")
        return [each for each in listed if each]

    return dict.fromkeys(names.split(), check)


def _token_ids(count: int, names: str) -> Checks:
    def check(value: Any) -> Any:
        if len(value) > count or not all(0 <= each <= INT32 for each in value):
            raise Unfit(f"must be at most {count:,} token numbers")
        return value

    return dict.fromkeys(names.split(), check)


def _bias(value: Any) -> Any:
    """Takes OpenAI's form alone. llama.cpp's own can forbid every token that a grammar allows."""
    fits = type(value) is dict and len(value) <= 1024 and all(map(_token_id, value))
    if not fits or not all(abs(number.apply(bias)) <= 100 for bias in value.values()):
        raise Unfit("must map at most 1,024 token numbers to numbers from -100 to 100")
    return value


def _samplers(value: Any) -> Any:
    known = _SAMPLERS.split()
    if type(value) is not list or len(value) > len(set(value)) or not set(value) <= set(known):
        raise Unfit(f"must be a list of these, without repeats: {', '.join(known)}")
    return value


def _batch(value: Any) -> Any:
    if type(value) is list and len(value) > MAX_BATCH:
        raise Unfit(f"must have at most {MAX_BATCH:,} items; split the batch")
    return value


def _prompts(value: Any) -> Any:
    """A list of tokens or of messages is one prompt."""
    several = type(value) is list and value and type(value[0]) in (str, list)
    return _batch(value) if several else value


def _context(value: Any) -> Any:
    if value:
        raise unsupported("is refused: Ollama exits on a token that it lacks; use /api/chat")
    return value


_EVERY_SERVER = {
    **_between(0, 1, "top_p min_p typical_p xtc_probability xtc_threshold mirostat_eta"),
    **_between(0, 100, "temperature dynatemp_range dry_multiplier mirostat_tau"),
    **_between(-2, 2, "frequency_penalty presence_penalty"),
    **_between(0.01, 10, "repetition_penalty repeat_penalty dynatemp_exponent"),
    **_between(0, 10, "dry_base"),
    **_between(-10, 10, "length_penalty top_n_sigma"),
    **_between(-1, 1, "adaptive_target"),
    **_between(0, 0.99, "adaptive_decay"),
    **_between(0, 2, "mirostat"),
    **_between(0, 20, "logprobs top_logprobs n_probs"),
    **_between(1, 128, "n best_of"),
    **_between(-(1 << 63), (1 << 63) - 1, "seed"),
    # Servers allocate as much as some of these say.
    **_between(-1, 1 << 20, "top_k repeat_last_n dry_penalty_last_n n_keep num_keep top_n"),
    **_between(0, 1 << 20, "min_keep min_tokens dry_allowed_length n_indent n_discard dimensions"),
    **_between(0, 1 << 20, "stream_interval max_tokens_per_query max_tokens_per_doc"),
    **_between(-1, 16, "embd_normalize"),
    **_between(-1, INT32, "thinking_token_budget thinking_budget_tokens truncate_prompt_tokens"),
    **_between(-2, INT32, "max_tokens max_completion_tokens max_output_tokens num_predict"),
    **_between(0, INT32, "max_tool_calls thinking.budget_tokens"),
    **_between(0, 1024, "repetition_detection.max_pattern_size repetition_detection.min_count"),
    **_between(0, 1024, "repetition_detection.min_pattern_size"),
    **_texts(64, 1000, "stop stop_sequences"),
    **_texts(128, 100, "bad_words"),
    **_texts(16, 16, "dry_sequence_breakers"),  # For each, llama.cpp scans its vocabulary.
    **_token_ids(1024, "allowed_token_ids logprob_token_ids"),
    # vLLM adds the model's own after it has counted them, and its sampler exits above 128.
    **_token_ids(64, "stop_token_ids"),
    **dict.fromkeys(("prompt", "input", "content"), _prompts),
    **{name: _batch for route in ROUTES.values() for name in route.paired},
    "logit_bias": _bias,
    "samplers": _samplers,
}
RANGES: dict[Server, Checks] = {
    "llama.cpp": _EVERY_SERVER,
    "ollama": _EVERY_SERVER | {"context": _context},
    "vllm": _EVERY_SERVER | _between(0, 2, "temperature"),
}


def apply(holder: dict[str, Any], checks: Checks, prefix: str = "") -> None:
    """Checks a request's options. Ollama's own routes have them inside `options`."""
    for name, value in holder.items():
        try:
            if (check := checks.get(prefix + name)) and value is not None:
                holder[name] = check(value)
            elif name in ("options", "thinking", "repetition_detection") and type(value) is dict:
                apply(value, checks, "" if name == "options" else f"{name}.")
        except Unfit as unfit:
            unfit.place.append(name)
            raise
