"""Where the table's requests hold what a server compiles. `*` stands for each item of a list."""

from collections.abc import Callable, Sequence
from typing import Any

from underseal_core.minimal.table.rules import Unfit


def _paths(text: str) -> list[list[str]]:
    return [path.split(".") for path in text.split()]


def _formats(inside: str) -> str:
    holders = "response_format", "text.format", "output_config.format", "output_format"
    return " ".join(f"{holder}.{name}" for holder in holders for name in inside.split())


ANSWER_SCHEMAS = _paths(
    "json_schema format structured_outputs.json " + _formats("schema json_schema.schema")
)
TOOL_SCHEMAS = _paths(
    """tools.*.function.parameters tools.*.parameters tools.*.tools.*.parameters
    tools.*.input_schema functions.*.parameters messages.*.tools.*.function.parameters
    input.*.tools.*.parameters input.*.tools.*.tools.*.parameters
    messages.*.content.*.tool.definition.input_schema"""
)
GRAMMARS = _paths(
    """grammar structured_outputs.grammar structured_outputs.regex
    structured_outputs.whitespace_pattern structured_outputs.structural_tag"""
)


def change(holder: Any, path: Sequence[str], fit: Callable[[Any], Any]) -> None:
    """Replaces each value at `path` with what `fit` makes of it."""
    step, *rest = path
    if step == "*":
        keys: Sequence[Any] = range(len(holder)) if type(holder) is list else ()
    else:
        keys = (step,) if type(holder) is dict and step in holder else ()
    for key in keys:
        try:
            if rest:
                change(holder[key], rest, fit)
            else:
                holder[key] = fit(holder[key])
        except Unfit as unfit:
            unfit.place.append(key)
            raise
