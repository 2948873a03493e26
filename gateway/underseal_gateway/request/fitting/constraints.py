"""Finds all that a server would compile in a request, and rewrites each for that server."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from underseal_core.errors import Refusal
from underseal_core.minimal import json_body
from underseal_core.minimal.table.rules import Unfit
from underseal_gateway.request.fitting import grammars, patterns
from underseal_gateway.request.fitting.compilers import Budget, Compiler, unsupported
from underseal_gateway.request.fitting.schemas import MAX_CHOICES, Schemas

_tool_name = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:/ -]{0,127}").fullmatch


class _Constraints:
    def __init__(self, compiler: Compiler) -> None:
        self.on_answer = 0
        self._compiler = compiler
        self._budget = Budget()
        self._schemas = Schemas(compiler, self._budget)

    def tool(self, schema: Any) -> Any:
        return self._schemas.of_tool(schema)

    def tool_name(self, name: str) -> str:
        self._budget.spend(8)
        if not _tool_name(name):
            raise Unfit("must be 1 to 128 letters, digits, spaces and `_ . : / -`")
        return name

    def answer(self, schema: Any) -> Any:
        self.on_answer += 1
        return self._schemas.of_answer(schema)

    def answer_or_text(self, schema: Any) -> Any:
        return self.answer(json_body.read(schema.encode()) if type(schema) is str else schema)

    def answer_or_word(self, schema: Any) -> Any:
        return schema if schema in ("", "json") else self.answer(schema)

    def grammar(self, grammar: str) -> str:
        self.on_answer += bool(grammar)
        return grammar and grammars.rewritten(grammar, self._compiler, self._budget)

    def regex(self, pattern: str) -> str:
        self.on_answer += 1
        return patterns.whole(pattern, self._compiler, self._budget)

    def spacing(self, pattern: str) -> str:
        return patterns.whole(pattern, self._compiler, self._budget)

    def choices(self, choices: list[str]) -> list[str]:
        self.on_answer += 1
        self._budget.spend(sum(map(len, choices)) // 4)
        if not 0 < len(choices) <= MAX_CHOICES or any("\0" in choice for choice in choices):
            raise Unfit(f"must be 1 to {MAX_CHOICES:,} strings without a NUL")
        return choices

    def tags(self, _: Any) -> Any:
        raise unsupported("is refused: use a JSON schema, a regex or a grammar for structural tags")


def _inside(holders: str, places: str) -> str:
    return " ".join(f"{holder}.{place}" for holder in holders.split() for place in places.split())


_FORMATS = "response_format text.format output_config.format output_format"
_TOOLS = "functions.* messages.*.content.*.tool.definition " + _inside(
    "tools input.*.tools messages.*.tools", "* *.function *.tools.*"
)
# `*` stands for each item of a list.
PLACES: dict[Callable[[_Constraints, Any], Any], str] = {
    _Constraints.answer: "json_schema " + _inside(_FORMATS, "schema json_schema.schema"),
    _Constraints.answer_or_text: "structured_outputs.json",
    _Constraints.answer_or_word: "format",
    _Constraints.grammar: "grammar structured_outputs.grammar",
    _Constraints.regex: "structured_outputs.regex",
    _Constraints.spacing: "structured_outputs.whitespace_pattern",
    _Constraints.choices: "structured_outputs.choice",
    _Constraints.tags: "structured_outputs.structural_tag "
    + _inside(_FORMATS, "structures triggers format"),
    _Constraints.tool: _inside(_TOOLS, "parameters input_schema"),
    _Constraints.tool_name: _inside(_TOOLS, "name"),
}


def _tree() -> dict[str, Any]:
    root: dict[str, Any] = {}
    for fit, places in PLACES.items():
        for place in places.split():
            node, (*steps, last) = root, place.split(".")
            for step in steps:
                node = node.setdefault(step, {})
            node[last] = fit
    return root


_TREE = _tree()


def apply(checked: dict[str, Any], compiler: Compiler) -> None:
    constraints = _Constraints(compiler)
    _visit(checked, _TREE, constraints)
    if constraints.on_answer > 1:
        raise Refusal(400, "invalid_field", "give one schema, grammar or regex for the answer")
    if not checked.keys().isdisjoint(_CONSTRAINING):
        for name in ("ignore_eos", "min_tokens", "allowed_token_ids", "bad_words"):
            if checked.get(name):
                reason = "cannot go with a format or tools: it could leave no token to write"
                raise Unfit(reason, "unsupported_field", name)


_CONSTRAINING = _TREE.keys() - {"messages", "input"}


def may_compile(holder: Any, tree: dict[str, Any] = _TREE) -> bool:
    """Whether a request as it came has tools or a format, which can take long however short."""
    for key in _keys(holder, tree):
        below = tree["*" if type(key) is int else key]
        if key == "tools" or type(below) is not dict:
            return True
        if type(holder[key]) is not str and may_compile(holder[key], below):
            return True
    return False


def _keys(holder: Any, tree: dict[str, Any]) -> Sequence[Any]:
    if type(holder) is dict:
        return [key for key in holder if key in tree]
    if type(holder) is list and "*" in tree and holder and type(holder[0]) is not int:
        return range(len(holder))
    return ()


def _visit(holder: Any, tree: dict[str, Any], constraints: _Constraints) -> None:
    for key in _keys(holder, tree):
        below = tree["*" if type(key) is int else key]
        try:
            if type(below) is not dict:
                holder[key] = below(constraints, holder[key])
            elif type(holder[key]) is not str:
                _visit(holder[key], below, constraints)
        except Unfit as unfit:
            unfit.place.append(key)
            raise
