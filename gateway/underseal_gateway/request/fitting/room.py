"""Makes room for a schema's grammar in Ollama, whose runner dies of one that is cut short.

It writes the grammar into 32 KiB, or into four times the schema's length up to 1 MiB. A rule is
named after the whole way to it, so a grammar can be far longer than that.
"""

from typing import Any

import msgspec

from underseal_gateway.request.fitting.compilers import unsupported

Schema = dict[str, Any]

_LEAST, _MOST, _FACTOR = 32 << 10, 1 << 20, 4
_BUILT_IN = 4096  # The rules for strings, numbers, dates and the like.


def padded(schema: Schema) -> Schema:
    """Takes a rewritten schema, and lengthens it with a comment if its grammar may need that."""
    size = grammar_size(schema)
    if size >= _MOST:
        raise unsupported("is too large for Ollama; use fewer parts, levels or shorter names")
    lacking = size // _FACTOR + 1 - len(msgspec.json.encode(schema))
    return schema | {"$comment": " " * lacking} if size >= _LEAST and lacking > 0 else schema


def grammar_size(schema: Schema) -> int:
    """Returns an upper bound on the bytes of the grammar that llama.cpp's converter writes."""
    named = schema.get("$defs", {}).items()
    return _BUILT_IN + _size(schema, 4) + sum(_size(each, len(name) + 12) for name, each in named)


def _size(schema: Any, name: int) -> int:
    """`name` is the length of the schema's rule's name."""
    if type(schema) is not dict:
        return 0
    kinds = len(schema["type"]) if type(schema.get("type")) is list else 1
    data = [schema[key] for key in ("const", "enum", "$ref") if key in schema]
    size = 10 * name + 200 + kinds * (2 * name + 4 * len(msgspec.json.encode(data)))
    pattern: str = schema.get("pattern", "")
    size += 8 * len(pattern) + pattern.count("{") * 3 * (name + 8)
    digits = (len(str(schema[key])) for key in ("minimum", "maximum") if key in schema)
    size += sum(count * (15 * count + 100) for count in digits)
    further = schema.get("additionalProperties", False)
    for key, each in schema.get("properties", {}).items():
        length = len(key.encode())
        size += _size(each, name + 1 + length) + length * (4 if further is False else 50)
    inner = [*schema.get("anyOf", ()), *schema.get("prefixItems", ()), schema.get("items")]
    inner.append({} if further is True else further)
    return size + sum(_size(each, name + 20) for each in inner)
