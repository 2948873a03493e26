"""The one step between the table and a model server. It runs before a token is spent."""

import secrets
from typing import NamedTuple

from underseal_core.errors import Refusal
from underseal_core.minimal.request import Call, Fields, refusal_of
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.minimal.table.rules import Unfit
from underseal_core.protocol.constants import Code
from underseal_core.protocol.gateway_config import PROMPT_BYTES, TokenConfig
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import (
    constraints,
    dialects,
    functions,
    images,
    ollama_turns,
    overflow,
    prefill,
    ranges,
    texts,
    work,
)
from underseal_gateway.request.fitting.compilers import COMPILERS

_PLACEABLE = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_RERANK = "/v1/rerank"
_PRESENTED_SIZE = 512  # About the bytes that each such tool takes.


class Fitted(NamedTuple):
    fields: Fields
    body: bytes
    answers: int  # Each takes one of the server's slots.
    placeable: bool  # llama.cpp would run it in the one slot that it names.
    trial: overflow.Trial | None  # What Ollama must accept first.
    presented: functions.Presented

    @property
    def size(self) -> int:
        """The memory that it holds, which can be far more than the request did."""
        trial = len(self.trial.body) if self.trial else 0
        return len(self.body) + trial + self.kept

    @property
    def kept(self) -> int:
        """The part of its size that is held until the answer ends."""
        return _PRESENTED_SIZE * len(self.presented)


def for_server(
    call: Call,
    model: Model,
    tokens: TokenConfig | None = None,
    *,
    leased: bool = False,
    prompt_bytes: int = PROMPT_BYTES,
) -> Fitted:
    """Returns what the model's server gets, or raises `Refusal`.

    Unless it is `leased`, the body keeps the server from its cache.
    """
    route = ROUTES[call.path]
    # Asked for embeddings, a llama.cpp reranker answers with its memory, and others' prompts in it.
    if model.server == "llama.cpp" and "rerank" in (model.abilities or ()) and call.path != _RERANK:
        raise Refusal(404, "unknown_route", f"this model takes only {_RERANK}")
    checked = call.checked(model)
    caps = [cap for cap in (model.max_output_tokens, tokens and tokens.max_output_tokens) if cap]
    if route.limits:
        work.cap_output(checked, route, min(caps) if caps else None)
    work.require_few_turns(checked)
    try:
        presented = functions.present(call.path, checked, model.server)
        dialects.translate(call.path, checked, model.server)
        ranges.apply(checked, ranges.RANGES[model.server])
        constraints.apply(checked, COMPILERS[model.server])
        if model.server == "llama.cpp":
            prefill.require_survivable(checked)
        work.require_few_set_ups(checked, model.server)
    except Unfit as unfit:
        raise refusal_of(unfit) from None
    work.require_few(answers := work.sequences(checked))
    if route.form:  # It has only strings, and vLLM reads no salt there.
        if model.server == "vllm" and model.keeps_cache:
            raise Refusal(404, "unknown_route", "a model that keeps a cache takes no audio")
        if model.server == "ollama":  # It makes a chat of the form, and takes no limit for that.
            raise Refusal(404, "unknown_route", "send Ollama audio as a part of a chat")
    elif model.server == "llama.cpp" and not leased:
        checked["cache_prompt"] = False
    elif model.server == "vllm" and not leased:
        checked["cache_salt"] = secrets.token_hex(32)
    fields, body = call.write(checked)
    _require_allowed(work.bytes_read(checked, route, len(body)), tokens)
    texts.require_readable(call, checked, body, model.server, prompt_bytes)
    if call.media and model.server != "vllm":
        repeats = images.repeats_on_ollama(body) if model.server == "ollama" else 0
        images.require_small(call.media, repeats)
    trial = None
    if model.server == "ollama":
        ollama_turns.require_plain_roles(checked)
        overflow.require_quick_cut(checked, len(body) - sum(map(len, call.media)))
        trial = overflow.trial(call.path, checked, len(body))
    if trial:
        _require_allowed(len(trial.body), tokens)
    placeable = call.path in _PLACEABLE and answers == 1
    return Fitted(fields, body, answers, placeable, trial, presented)


def _require_allowed(size: int, tokens: TokenConfig | None) -> None:
    most = tokens.max_request_bytes if tokens else work.MAX_READ
    if size > most:
        raise Refusal(
            413,
            Code.TOO_MUCH_WORK,
            f"{'one token buys' if tokens else 'a model reads'} a request of {most:,} bytes; a "
            "prompt counts once for each answer, and a query or an instruction once for each "
            "document",
        )
