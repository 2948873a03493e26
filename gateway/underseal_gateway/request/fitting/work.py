"""How much work a request may ask of a model server."""

from typing import Any

import msgspec

from underseal_core.errors import Refusal
from underseal_core.minimal.table.routes import Route
from underseal_core.protocol.constants import Code
from underseal_gateway.request.fitting.ranges import INT32, MAX_BATCH

# llama.cpp prepares a grammar anew for each answer, and vLLM for each prompt. For DRY, llama.cpp
# also scans its vocabulary for each byte of the sequence breakers, in about 8 ms.
MAX_SET_UPS, MAX_BREAKER_BYTES = 8, 256
MAX_TURNS = 4096  # A chat template can go over all the messages for each one.
MAX_READ = 128 << 20  # A server holds a prompt once for each answer.
_SET_UP = {
    "llama.cpp": ("dry_multiplier", "grammar", "json_schema"),
    "vllm": ("structured_outputs", "response_format"),
}
_BESIDE_EACH = ("instruction", "suffix")  # A server puts these with every item of a batch.


def _prompt_count(checked: dict[str, Any]) -> int:
    batch = checked.get("prompt")
    return len(batch) if type(batch) is list and batch and type(batch[0]) is not int else 1


def _answer_count(checked: dict[str, Any]) -> int:
    return int(max(checked.get("n", 1), checked.get("best_of", 1)))


def bytes_read(checked: dict[str, Any], route: Route, size: int) -> int:
    """Counts the bytes that a server reads. With no cache, it rereads for each answer and pair."""
    sides = [v if type(v := checked.get(name, [])) is list else [v] for name in route.paired]
    beside = [[checked[name]] for name in _BESIDE_EACH if name in checked]
    lone = sum(len(msgspec.json.encode(side)) for side in sides + beside if len(side) == 1)
    batch = max([_prompt_count(checked), *map(len, sides)])
    return (size + lone * (batch - 1)) * _answer_count(checked)


def cap_output(checked: dict[str, Any], route: Route, cap: int | None) -> None:
    """Writes the limit on an answer under each name that servers read, and within any cap."""
    parent = route.limits[0].rpartition(".")[0]
    holder = checked.get(parent, {}) if parent else checked
    names = [limit.rpartition(".")[2] for limit in route.limits]
    asked = next((holder[name] for name in names if holder.get(name) is not None), -1)
    share = INT32 if cap is None else _share(checked, cap)
    # Servers read a negative limit as none, and Ollama reads zero so too.
    if asked >= 0 or cap is not None:
        holder.update(dict.fromkeys(names, share if asked < 0 else min(max(asked, 1), share)))
        if parent:
            checked[parent] = holder


def sequences(checked: dict[str, Any]) -> int:
    """Counts the answers that the request would have the server generate."""
    return _answer_count(checked) * _prompt_count(checked)


def require_few(answers: int, most: int = MAX_BATCH) -> None:
    if answers > most:
        message = f"`n`, `best_of` and `prompt` ask for more than {most} answers"
        raise Refusal(400, Code.TOO_MUCH_WORK, message)


def require_few_turns(checked: dict[str, Any]) -> None:
    """Counts a message once for each part and each call, since a server may split it up."""
    count, items = 0, checked.get("messages", checked.get("input"))
    for item in items if type(items) is list and items and type(items[0]) is dict else ():
        listed = map(item.get, ("content", "tool_calls")) if type(item) is dict else ()
        count += max(sum(len(each) for each in listed if type(each) is list), 1)
        if count > MAX_TURNS:
            message = f"the conversation has over {MAX_TURNS:,} messages, parts and calls"
            raise Refusal(413, Code.TOO_MUCH_WORK, f"{message}; shorten it")


def require_few_set_ups(checked: dict[str, Any], server: str) -> None:
    if name := next(filter(checked.get, _SET_UP.get(server, ())), None):
        count = _prompt_count(checked) if server == "vllm" else sequences(checked)
        breakers = len("".join(checked.get("dry_sequence_breakers", ())).encode())
        if count > MAX_SET_UPS:
            message = f"with `{name}`, a request may ask for {MAX_SET_UPS} answers; split it"
            raise Refusal(400, Code.TOO_MUCH_WORK, message)
        if count * breakers > MAX_BREAKER_BYTES:
            message = f"`dry_sequence_breakers` may have {MAX_BREAKER_BYTES} bytes over all answers"
            raise Refusal(400, Code.TOO_MUCH_WORK, message)


def _share(checked: dict[str, Any], cap: int) -> int:
    require_few(answers := sequences(checked), cap)
    return cap // answers
