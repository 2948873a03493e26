"""The objects that say how a model is to answer: which tool, in what format, with what thought.

The APIs reuse these names with small differences, so each object takes the keys of all of them.
"""

from underseal_core.minimal.table.content import FUNCTION
from underseal_core.minimal.table.grammars import grammar, schema
from underseal_core.minimal.table.rules import Each, Either, Rule, Shape, data, flag, integer, text

_TOOL: dict[str, Rule] = {
    "type": text,
    "name": text,
    "function": FUNCTION,
    "custom": Shape({"name": text}),
}
_ALLOWED: dict[str, Rule] = {"mode": text, "tools": Each(Shape(_TOOL))}
TOOL_CHOICE = Either(
    Shape(
        {**_TOOL, **_ALLOWED, "allowed_tools": Shape(_ALLOWED), "disable_parallel_tool_use": flag}
    )
)

_SCHEMA: dict[str, Rule] = {"name": text, "description": text, "schema": schema, "strict": flag}
FORMAT = Shape(
    {
        "type": text,
        **_SCHEMA,
        "json_schema": Shape(_SCHEMA),
        # vLLM's structural tags.
        **dict.fromkeys(("structures", "triggers", "format"), data),
    }
)
TEXT = Shape({"format": FORMAT, "verbosity": text})
OUTPUT_CONFIG = Shape({"format": FORMAT, "effort": text})
STRUCTURED_OUTPUTS = Shape(
    {
        "json": schema,
        "choice": Each(text),
        **dict.fromkeys(("regex", "grammar", "structural_tag", "whitespace_pattern"), grammar),
        **dict.fromkeys(
            ("json_object", "disable_any_whitespace", "disable_additional_properties"), flag
        ),
    }
)

REASONING = Shape(dict.fromkeys(("effort", "summary", "generate_summary", "context", "mode"), text))
THINKING = Shape({"type": text, "budget_tokens": integer, "display": text})
