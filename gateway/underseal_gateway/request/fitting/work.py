"""How much work a request may ask of a model server."""

from typing import Any

import msgspec

from underseal_core.errors import Refusal
from underseal_core.minimal.table.routes import Route
from underseal_core.protocol.constants import Code


def _answer_count(checked: dict[str, Any]) -> int:
    return int(max(checked.get("n", 1), checked.get("best_of", 1)))


def bytes_read(checked: dict[str, Any], route: Route, size: int) -> int:
    """Counts the bytes that a server reads. With no cache, it rereads for each answer and pair."""
    sides = [v if type(v := checked.get(name, [])) is list else [v] for name in route.paired]
    lone = sum(len(msgspec.json.encode(side)) for side in sides if len(side) == 1)
    return size * _answer_count(checked) + lone * (max(map(len, sides), default=1) - 1)


def cap_output(checked: dict[str, Any], route: Route, max_output_tokens: int) -> None:
    """Shares the cap among all the sequences that the request would have the server generate."""
    sequences = _answer_count(checked)
    batch = checked.get("prompt")
    if type(batch) is list and batch and type(batch[0]) is not int:
        sequences *= len(batch)
    share = max_output_tokens // sequences
    if not share:
        raise Refusal(
            400,
            Code.TOO_MUCH_WORK,
            f"`n`, `best_of` and `prompt` ask for more than {max_output_tokens} answers",
        )
    parent = route.limits[0].rpartition(".")[0]
    holder = checked.setdefault(parent, {}) if parent else checked
    names = [limit.rpartition(".")[2] for limit in route.limits]
    asked = next((holder[name] for name in names if holder.get(name) is not None), -1)
    # Servers read a negative limit as none, and Ollama reads zero so too. They differ in which
    # name they read, so each gets the value.
    holder.update(dict.fromkeys(names, share if asked < 0 else min(max(asked, 1), share)))
