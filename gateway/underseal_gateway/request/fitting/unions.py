"""Refuses the choices and references of a rewritten schema that a server would never finish.

llama.cpp keeps one stack for each reading of the text so far. So choices that start alike add up,
those inside them multiply, and those inside themselves double at each level.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from underseal_gateway.request.fitting.compilers import Compiler, unsupported

Schema = dict[str, Any]
Start = tuple[Hashable, ...]

MAX_READINGS = 64
_ROUNDS = 8


def require_survivable(root: Schema, definitions: dict[str, Schema], compiler: Compiler) -> None:
    try:
        if heads := {name: [*_heads(each)] for name, each in definitions.items()}:
            TopologicalSorter(heads).prepare()
    except CycleError:
        raise unsupported(
            "has a `$ref` that leads back to itself with no object or array between"
        ) from None
    if compiler.gbnf and _Readings(definitions).of(root) > MAX_READINGS:
        raise unsupported(
            "has too many choices that start alike; give each object of an `anyOf` a first, "
            "required property with a `const` of its own"
        )


def _name(schema: Schema) -> str:
    return str(schema["$ref"].rpartition("/")[2])


def _heads(schema: Schema) -> Iterator[str]:
    if "$ref" in schema:
        yield _name(schema)
    for choice in schema.get("anyOf", ()):
        yield from _heads(choice)


class _Readings:
    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions = definitions
        self._known = dict.fromkeys(definitions, 1)
        self._starts: dict[int, Start] = {}  # By identity: many references share one schema.
        for _ in range(_ROUNDS):
            before = dict(self._known)
            for name in reversed(definitions):
                self._known[name] = self.of(definitions[name])
            if self._known == before:
                return
        self._known = dict.fromkeys(definitions, MAX_READINGS + 1)

    def of(self, schema: Schema) -> int:
        if "$ref" in schema:
            return self._known[_name(schema)]
        most = 1
        inner = (schema.get("items"), schema.get("additionalProperties"))
        for each in (
            *inner,
            *schema.get("prefixItems", ()),
            *schema.get("properties", {}).values(),
        ):
            if type(each) is dict:
                most = max(most, self.of(each))
        if "anyOf" not in schema:
            return most
        alike: Counter[Start] = Counter()
        for choice in schema["anyOf"]:
            alike[self._start(choice)] += self.of(choice)
        # A choice of which less is known is a rival of all that it could start as.
        rivals = (sum(alike[start[:known]] for known in range(len(start) + 1)) for start in alike)
        return min(max(most, *rivals), MAX_READINGS + 1)

    def _start(self, schema: Schema) -> Start:
        """Returns as much as is sure of a value's type, its first name, and that name's value."""
        schema = self._resolved(schema)
        if id(schema) not in self._starts:
            self._starts[id(schema)] = self._find_start(schema)
        return self._starts[id(schema)]

    def _find_start(self, schema: Schema) -> Start:
        fixed = [schema["const"]] if "const" in schema else schema.get("enum", ())
        kind = schema.get("type")
        if len(fixed) == 1:
            return "const", repr(fixed[0])
        if "anyOf" in schema or type(kind) is not str:
            return ()
        required, properties = set(schema.get("required", ())), schema.get("properties", {})
        first = next((name for name in properties if name in required), None)
        if kind != "object" or first is None:
            return (kind,)
        value = self._resolved(properties[first])
        is_fixed = "const" in value or len(value.get("enum", ())) == 1
        return (kind, first, self._start(value)[1]) if is_fixed else (kind, first)

    def _resolved(self, schema: Schema) -> Schema:
        return self._definitions[_name(schema)] if "$ref" in schema else schema
