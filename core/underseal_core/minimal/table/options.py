"""The rules for options that say how a model is to answer: its tool, format and thinking.

The APIs reuse these names with small differences, so each object takes the keys of all of them.
"""

from .content import FUNCTION
from .rules import Each, Rules, Shape, TextOr, data, flag, grammar, integer, same, schema, text
from .spellings import Usual

_CHOSEN_TOOL = {**same(text, "type name"), "function": FUNCTION, "custom": Shape({"name": text})}
_ALLOWED: Rules = {"mode": text, "tools": Each(Shape(_CHOSEN_TOOL))}
_CHOICE: Rules = {"allowed_tools": Shape(_ALLOWED), "disable_parallel_tool_use": flag}
TOOL_CHOICE = Usual(
    TextOr(Shape({**_CHOSEN_TOOL, **_ALLOWED, **_CHOICE})), ("auto", {"type": "auto"})
)

_NAMED_SCHEMA: Rules = {"name": text, "description": text, "schema": schema, "strict": flag}
_ANY_FORMAT = Shape(
    {
        "type": text,
        **_NAMED_SCHEMA,
        "json_schema": Shape(_NAMED_SCHEMA),
        **same(data, "structures triggers format"),  # vLLM's structural tags.
    }
)
FORMAT = Usual(_ANY_FORMAT, ({"type": "text"},))
TEXT_OPTIONS = Usual(Shape({"format": FORMAT, "verbosity": text}), ({},))
OUTPUT_CONFIG = Shape({"format": FORMAT, "effort": text})
STRUCTURED_OUTPUTS = Shape(
    {
        "json": schema,
        "choice": Each(text),
        **same(grammar, "regex grammar structural_tag whitespace_pattern"),
        **same(flag, "json_object disable_any_whitespace disable_additional_properties"),
    }
)

REASONING = Shape(same(text, "effort summary generate_summary context mode"))
THINKING = Shape({"type": text, "budget_tokens": integer, "display": text})
