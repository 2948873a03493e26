"""msgspec's view of a type, as a TypeScript type and as a schema for src/formats/schema.ts.

JSON Schema would not do: it bounds bytes by their base64, and so only to the nearest three.
"""

import json
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from rules._values import braces, key, literal

_PLAIN = {
    inspect.AnyType: ("any", "unknown"),
    inspect.BoolType: ("bool", "boolean"),
    inspect.NoneType: ("null", "null"),
}
_RECORDS = inspect.StructType | inspect.DataclassType | inspect.NamedTupleType


class _Written(NamedTuple):
    schema: str
    type: str


def records(kinds: dict[str, Any]) -> str:
    writer = _Writer({kind: name for name, kind in kinds.items() if isinstance(kind, type)})
    for name, kind in kinds.items():
        written = writer.write(inspect.type_info(kind))
        if written.type != name:
            writer.declare(name, kind, f"type {name} = {written.type};", written.schema)
    return 'import type { Schema } from "../formats/schema.ts";\n' + "".join(writer.lines)


class _Writer:
    def __init__(self, names: dict[type, str]) -> None:
        self.lines: list[str] = []
        self._names = names
        self._declared: dict[str, object] = {}

    def declare(self, name: str, kind: object, declaration: str, schema: str) -> None:
        if name not in self._declared:
            self.lines.append(
                f"\nexport {declaration}\nexport const {name}: Schema<{name}> = {schema};\n"
            )
        if self._declared.setdefault(name, kind) != kind:
            raise ValueError(f"two records are called {name}; name one of them in RECORDS")

    def write(self, info: inspect.Type) -> _Written:
        if type(info) in _PLAIN:
            word, name = _PLAIN[type(info)]
            return _Written(_schema(word), name)
        if isinstance(info, _RECORDS):
            return self._record(info)
        match info:
            case inspect.IntType(gt=None, multiple_of=None):
                most = info.le if info.lt is None else info.lt - 1
                return _Written(_schema("int", min=info.ge, max=most), "number")
            case inspect.FloatType(gt=None, lt=None, multiple_of=None):
                return _Written(_schema("float", min=info.ge, max=info.le), "number")
            case inspect.StrType(min_length=None, max_length=None):
                pattern = info.pattern and info.pattern.replace(r"\A", "^").replace(r"\Z", "$")
                return _Written(_schema("str", pattern=pattern and f"/{pattern}/"), "string")
            case inspect.BytesType():
                return _Written(_schema("bytes", **_lengths(info)), "Uint8Array")
            case inspect.LiteralType():
                return _one_of(info.values)
            case inspect.CollectionType():
                item = self.write(info.item_type)
                schema = _schema("list", item=item.schema, **_lengths(info))
                return _Written(schema, f"ReadonlyArray<{item.type}>")
            case inspect.TupleType():
                schemas, types = zip(*map(self.write, info.item_types), strict=True)
                schema = _schema("tuple", items=f"[{', '.join(schemas)}]")
                return _Written(schema, f"readonly [{', '.join(types)}]")
            case inspect.DictType():
                keys, item = self.write(info.key_type), self.write(info.value_type)
                schema = _schema("map", key=keys.schema, item=item.schema, **_lengths(info))
                return _Written(schema, f"ReadonlyMap<{keys.type}, {item.type}>")
            case inspect.UnionType():
                schemas, types = zip(*map(self.write, info.types), strict=True)
                return _Written(_schema("union", of=f"[{', '.join(schemas)}]"), " | ".join(types))
        raise TypeError(f"no schema is known for {info}")

    def _record(self, info: Any) -> _Written:
        name = self._names.get(info.cls, info.cls.__name__.lstrip("_"))
        fields = {info.tag_field: _one_of([info.tag])} if getattr(info, "tag", None) else {}
        defaults, optional = {}, []
        for field in info.fields:
            fields[field.encode_name] = self.write(field.type)
            factory = field.default_factory
            default = field.default if factory is msgspec.NODEFAULT else factory()
            if default not in (msgspec.NODEFAULT, msgspec.UNSET):
                defaults[field.encode_name] = msgspec.to_builtins(default)
            elif not field.required:
                optional.append(field.encode_name)
        array = getattr(info, "array_like", isinstance(info, inspect.NamedTupleType))
        schema = _schema(
            "record",
            fields=braces({field: each.schema for field, each in fields.items()}),
            tag=json.dumps(info.tag_field) if getattr(info, "tag", None) else None,
            defaults=literal(defaults) if defaults else None,
            optional=literal(optional) if optional else None,
            array="true" if array else None,
            open=None if getattr(info, "forbid_unknown_fields", array) else "true",
        )
        members = "".join(
            f"  readonly {key(field)}{'?' * (field in optional)}: {each.type};\n"
            for field, each in fields.items()
        )
        self.declare(name, info.cls, f"interface {name} {{\n{members}}}", schema)
        return _Written(name, name)


def _one_of(values: Any) -> _Written:
    return _Written(_schema("enum", values=literal(values)), " | ".join(map(literal, values)))


def _lengths(info: Any) -> dict[str, int | None]:
    return {"min": info.min_length, "max": info.max_length}


def _schema(word: str, **members: object) -> str:
    given = {name: str(value) for name, value in members.items() if value is not None}
    return braces({"is": f'"{word}"', **given})
