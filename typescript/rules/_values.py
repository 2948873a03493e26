"""Python values as TypeScript literals."""

import json
import re
from collections.abc import Mapping
from types import ModuleType

import msgspec


def pick(module: ModuleType, names: str) -> dict[str, object]:
    """Returns a module's constants, each under its name without a leading underscore."""
    return {name.lstrip("_"): getattr(module, name) for name in names.split()}


def literal(value: object) -> str:
    """Bytes become hex, sets are sorted, and an integer that no double holds is a bigint."""
    if isinstance(value, bytes):
        return json.dumps(value.hex())
    if isinstance(value, int) and abs(value) >= 1 << 53:
        return f"{value}n"
    if isinstance(value, msgspec.Struct):
        return literal(msgspec.structs.asdict(value))
    if isinstance(value, Mapping):
        return braces({key: literal(item) for key, item in value.items()})
    if isinstance(value, set | frozenset):
        return literal(sorted(value))
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(literal, value))}]"
    return json.dumps(value)


def braces(members: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{key(name)}: {text}" for name, text in members.items()) + "}"


def key(name: object) -> str:
    return str(name) if re.fullmatch(r"[A-Za-z_]\w*|\d+", str(name)) else json.dumps(name)
