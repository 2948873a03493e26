"""The one step between the table and a model server. It runs before a token is spent."""

import secrets

from underseal_core.errors import Refusal
from underseal_core.minimal.request import Call, Fields, refusal_of
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.minimal.table.rules import Integer, Unfit
from underseal_core.protocol.constants import Code
from underseal_core.protocol.gateway_config import TokenConfig
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import dialects, grammars, places, work

_RANGES = {
    "top_logprobs": Integer((0, 20)),
    "n_probs": Integer((0, 20)),
    "dry_penalty_last_n": Integer((-1, 1 << 20)),
    **dict.fromkeys(("n_discard", "min_keep", "dry_allowed_length"), Integer((0, 1 << 20))),
    "n_keep": Integer((-1, 1 << 20)),
    "repeat_last_n": Integer((-1, 1 << 20)),
    "options.repeat_last_n": Integer((-1, 1 << 20)),
}


def for_server(call: Call, model: Model, tokens: TokenConfig | None = None) -> tuple[Fields, bytes]:
    """Returns the header fields and body that the model's server gets, or raises `Refusal`."""
    route = ROUTES[call.path]
    checked = call.checked(model)
    try:
        for name, rule in _RANGES.items():
            places.change(checked, name.split("."), rule.apply)
        if call.path == "/v1/completions":
            places.change(checked, ["logprobs"], _RANGES["top_logprobs"].apply)
        for path in places.ANSWER_SCHEMAS + places.TOOL_SCHEMAS:
            places.change(checked, path, grammars.schema.apply)
        for path in places.GRAMMARS:
            places.change(checked, path, grammars.grammar.apply)
    except Unfit as unfit:
        raise refusal_of(unfit) from None
    dialects.translate(call.path, checked, model.server)
    caps = [cap for cap in (model.max_output_tokens, tokens and tokens.max_output_tokens) if cap]
    if caps and route.limits:
        work.cap_output(checked, route, min(caps))
    # A form has only strings, and llama.cpp would not read one as a flag.
    if model.server == "llama.cpp" and not route.form:
        checked["cache_prompt"] = False
    elif model.server == "vllm" and not route.form:
        checked["cache_salt"] = secrets.token_hex(32)
    fields, body = call.write(checked)
    if tokens and work.bytes_read(checked, route, len(body)) > tokens.max_request_bytes:
        raise Refusal(
            413,
            Code.TOO_MUCH_WORK,
            f"one token buys a request of {tokens.max_request_bytes:,} bytes; a prompt counts "
            "once for each answer, and a query once for each document",
        )
    return fields, body
