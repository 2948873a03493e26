"""Refuses the schemas and grammars that are known to overflow llama.cpp's stack.

A model server compiles them by recursion. All others pass as they are.
"""

import re
from typing import Any

import msgspec

from underseal_core.minimal.json_body import MAX_DEPTH, MAX_VALUES
from underseal_core.minimal.table.rules import Rule, Unfit, text

MAX_GROUPS = 1000
MAX_HOPS = 16

# In compact JSON, so that a schema without these keys is not walked at all.
_REF_OR_PATTERN = re.compile(rb'"(\$ref|pattern)":("(?:[^"\\]++|\\.)*+")')
_INDEX = re.compile(r"\s*+[+-]?0*([0-9]{1,9})")


class Grammar(Rule, tag="grammar"):
    """Limits a grammar's groups. It counts them, since quoted brackets could hide their depth."""

    max_groups: int

    def apply(self, value: Any) -> Any:
        if text.apply(value).count("(") > self.max_groups:
            raise Unfit(f"has a grammar or pattern with more than {self.max_groups:,} groups")
        return value


class Schema(Rule, tag="schema"):
    """Limits each `pattern` of a JSON schema, and each chain of one `$ref` to another."""

    pattern: Rule
    max_hops: int

    def apply(self, value: Any) -> Any:
        targets: dict[str, Any] = {}
        for key, quoted in set(_REF_OR_PATTERN.findall(msgspec.json.encode(value))):
            found = msgspec.json.decode(quoted)
            if key == b"pattern":
                self.pattern.apply(found)
            else:
                targets[found] = _resolve(value, found)
        for target in targets.values():
            for _ in range(self.max_hops):
                if type(target) is not dict or type(target.get("$ref")) is not str:
                    break
                target = targets[target["$ref"]]
            else:
                raise Unfit("has a `$ref` that leads only to more of them")
        return value


grammar = Grammar(MAX_GROUPS)
schema = Schema(grammar, MAX_HOPS)


def _resolve(root: Any, reference: str) -> Any:
    """Follows a `$ref` as llama.cpp does: only into this schema, and with no unescaping."""
    start, *steps = reference.split("/", MAX_DEPTH + 1)
    if start != "#":
        return None
    for step in steps:
        if type(root) is dict:
            root = root.get(step)
        elif type(root) is list and (index := _index(step)) < len(root):
            root = root[index]
        else:
            return None
    return root


def _index(step: str) -> int:
    """Reads a list index as C's `stoul` does: past spaces and zeros, and until the digits end."""
    if len(step) < 9 and step.isdecimal():
        return int(step)
    found = _INDEX.match(step)
    return int(found[1]) if found else MAX_VALUES
