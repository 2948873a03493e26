"""Schemas and grammars pass as they are, but a model server compiles them, and by recursion.

These rules refuse the forms that are known to overflow llama.cpp's stack.
"""

import re
from typing import Any

import msgspec

from underseal_core.minimal.json_body import MAX_DEPTH, MAX_VALUES
from underseal_core.minimal.table.rules import Unfit, text

MAX_GROUPS = 1000
MAX_HOPS = 16

# In compact JSON, so that a schema without these keys is not walked at all.
_FOUND = re.compile(rb'"(\$ref|pattern)":("(?:[^"\\]++|\\.)*+")')
_INDEX = re.compile(r"\s*+[+-]?0*([0-9]{1,9})")


def grammar(value: Any) -> str:
    """Counts groups and not their depth, which quoted brackets could hide."""
    if text(value).count("(") > MAX_GROUPS:
        raise Unfit(f"has a grammar or pattern with more than {MAX_GROUPS:,} groups")
    return text(value)


def schema(value: Any) -> Any:
    targets: dict[str, Any] = {}
    for key, quoted in set(_FOUND.findall(msgspec.json.encode(value))):
        found = msgspec.json.decode(quoted)
        if key == b"pattern":
            grammar(found)
        else:
            targets[found] = _target(value, found)
    for target in targets.values():
        for _ in range(MAX_HOPS):
            if type(target) is not dict or type(target.get("$ref")) is not str:
                break
            target = targets[target["$ref"]]
        else:
            raise Unfit("has a `$ref` that leads only to more of them")
    return value


def _target(root: Any, reference: str) -> Any:
    """As llama.cpp resolves it: only pointers into this schema, and with no unescaping."""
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
    """C's `stoul` skips spaces and zeros, and stops at whatever follows the digits."""
    if len(step) < 9 and step.isdecimal():
        return int(step)
    found = _INDEX.match(step)
    return int(found[1]) if found else MAX_VALUES
