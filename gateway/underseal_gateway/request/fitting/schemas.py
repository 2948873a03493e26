"""Writes a JSON schema again from the keywords and values that a server is shown to survive.

A constraint that cannot go on is refused in the schema of an answer. In that of a tool it moves
to the `description`, where the model still reads it.
"""

import math
import re
from collections.abc import Callable
from functools import reduce
from typing import Any
from urllib.parse import unquote

import msgspec

from underseal_core.minimal.table.rules import Unfit, flag, integer, number, text
from underseal_gateway.request.fitting import patterns, room, unions
from underseal_gateway.request.fitting.compilers import Budget, Compiler, unsupported

Schema = dict[str, Any]

MAX_DEPTH = 24
MAX_PROPERTIES = 256
MAX_NAME = 128
MAX_OPEN_NAMES = 400  # Characters, in an object that may have further names.
MAX_CHOICES = 1000
MAX_DEFINITIONS = 128
MAX_REFERENCE = 1000
MAX_BOUND = 10**15
MAX_DATA = 64 << 10

TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_NOTES = frozenset({"title", "description", "default", "examples", "deprecated"})
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_LENGTHS = ("minLength", "maxLength"), ("minItems", "maxItems")
_FORMATS = ("date", "time", "date-time", "uuid")  # Every server enforces these.
_VLLM_FORMATS = (*_FORMATS, "duration", "email", "hostname", "ipv4", "ipv6", "uri")
# The keywords that only vLLM enforces, and those that no server is known to.
_VLLM_ONLY = ("multipleOf", "minProperties", "maxProperties")
_UNENFORCED = frozenset(
    {"not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"}
    | {"propertyNames", "patternProperties", "dependencies", "dependentRequired"}
    | {"dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "additionalItems"}
)
_SAYS_NOTHING = [("propertyNames", {"type": "string"}), ("uniqueItems", False)]
_SHAPING = frozenset({"type", "const", "enum", "$ref", "anyOf", "oneOf"})
_NESTING = frozenset({"$ref", "allOf", "anyOf", "oneOf", "properties", "items", "prefixItems"})
_plain = re.compile(r"[A-Za-z0-9_]*").fullmatch


class Schemas:
    """Rewrites the schemas of one request. Servers join its tools' definitions by their names."""

    def __init__(self, compiler: Compiler, budget: Budget) -> None:
        self.compiler = compiler
        self.budget = budget
        self.names: set[str] = set()
        self.open_names = 4 * MAX_OPEN_NAMES

    def of_answer(self, schema: Any) -> Schema:
        self.budget.read(schema)
        written = _Writer(self, schema, loose=False, depth=MAX_DEPTH).write()
        return room.padded(written) if self.compiler.cuts else written

    def of_tool(self, schema: Any) -> Schema:
        if type(schema) is not dict:
            raise Unfit("must be an object")
        self.budget.read(schema)
        try:
            written = _Writer(self, schema, loose=True, depth=MAX_DEPTH).write()
        except Unfit:  # Its parts do not go together, so only the arguments' types are kept.
            written = _Writer(self, schema, loose=True, depth=1).write()
        return written if written.keys() & _SHAPING else {**written, "type": "object"}


class _Writer:
    def __init__(self, request: Schemas, root: Any, *, loose: bool, depth: int) -> None:
        self._request = request
        self._compiler = request.compiler
        self._root = root
        self._loose = loose
        self._depth = depth
        self._named: dict[int, str] = {}  # By the identity of a reference's target.
        self._due: list[tuple[str, str, Any]] = []

    def write(self) -> Schema:
        # llama.cpp does not look at the `$defs` that stand beside a `$ref`.
        root = self._root
        written = self._schema({"allOf": [root]} if "$ref" in _object(root) else root, 0)
        definitions = {}
        for name, place, target in self._due:  # It grows on the way.
            definitions[name] = self._inside(place, target, 1)
        unions.require_survivable(written, definitions, self._compiler)
        if self._depth == 1:
            _describe(written, {key: root[key] for key in ("$defs", "definitions") if key in root})
        return written | {"$defs": definitions} if definitions else written

    def _inside(self, place: str | int, schema: Any, depth: int) -> Schema:
        try:
            return self._schema(schema, depth)
        except Unfit as unfit:
            unfit.place.append(place)
            raise

    def _schema(self, schema: Any, depth: int) -> Schema:
        given = _object(schema)
        self._request.budget.spend(1 + len(given) // 8)
        if _is_bare(given):  # As most of a tool's arguments are.
            return dict(given)
        kept: Schema = {}
        left: Schema = {}

        def attempt(step: Callable[[], Any], *keys: str) -> None:
            try:
                step()
            except Unfit as unfit:
                unfit.place.append(keys[0])
                if not self._loose:
                    raise
                for key in given.keys() & keys:
                    left[key] = given[key]
                    kept.pop(key, None)

        if "allOf" in given and depth < self._depth:
            given = dict(given)
            attempt(lambda: _replace(given, self._merged(given, 0)), "allOf")
        for key, value in given.items():
            if key in _NOTES:
                if type(value) is str or (key not in ("title", "description") and _inert(value)):
                    kept[key] = value
            elif key not in left:
                attempt(lambda: self._keyword(key, given, kept, left, depth), key)  # noqa: B023
        if not kept.keys().isdisjoint(_BOUNDS):
            attempt(lambda: _tidy_bounds(kept), *_BOUNDS)
        for least, most in _LENGTHS:
            if least in kept and most in kept:
                attempt(lambda: _require_order(kept[least], kept[most]), least, most)  # noqa: B023
        self._complete(kept)
        _describe(kept, left)
        return kept

    def _keyword(self, key: str, given: Schema, kept: Schema, left: Schema, depth: int) -> None:
        """Puts one keyword in `kept`, unless it constrains nothing."""
        value, gbnf = given[key], self._compiler.gbnf
        if value is None and key != "const":
            return
        nests = key in _NESTING or (key == "additionalProperties" and type(value) is dict)
        if nests and depth >= self._depth:
            raise unsupported(f"is nested over {MAX_DEPTH} deep; move a part to `$defs`")
        match key:
            case "type":
                kinds = _list([value] if type(value) is str else value, len(TYPES))
                if any(kind not in TYPES for kind in kinds):
                    raise Unfit(f"must be one or more of: {', '.join(TYPES)}")
                kept[key] = kinds[0] if len(set(kinds)) == 1 else list(dict.fromkeys(kinds))
            case "properties":
                kept[key] = self._properties(value, depth + 1)
            case "required":
                names = _list(value, MAX_PROPERTIES, least=0)
                kept[key] = list(dict.fromkeys(map(text.apply, names)))
            case "additionalProperties" if type(value) is bool:
                kept[key] = flag.apply(value)
            case "items" if value is False and "prefixItems" in given:
                pass
            case "items" | "prefixItems" if type(value) is list or key == "prefixItems":
                kept["prefixItems"] = self._each(value, depth + 1)
            case "items" | "additionalProperties":
                kept[key] = self._schema(value, depth + 1)
            case "anyOf" | "oneOf":
                if "anyOf" in kept:
                    raise unsupported("cannot stand beside another choice; nest one in the other")
                kept["anyOf"] = self._each(value, depth + 1)  # No server enforces "only one".
            case "$ref":
                kept[key] = f"#/$defs/{self._name(value)}"
            case "const" | "enum":
                choices = _list(value, MAX_CHOICES) if key == "enum" else [value]
                self._request.budget.spend(len(msgspec.json.encode(choices)) // 32)
                if not _inert(value):
                    raise unsupported(f"holds a `$ref`, a NUL or over {MAX_DATA:,} bytes")
                kept[key] = value
            case "minLength" | "maxLength" | "minItems" | "maxItems":
                most = self._compiler.max_length if key != "minItems" else MAX_PROPERTIES
                if not 0 <= (length := integer.apply(value)) <= most:
                    raise unsupported(f"must be from 0 to {most:,} on this server; or leave it out")
                self._request.budget.spend(min(length, 2000) // 16)
                kept[key] = length
            case "exclusiveMinimum" | "exclusiveMaximum" if type(value) is bool:
                raise unsupported("must be the bound itself, and not true or false")
            case _ if key in _BOUNDS:
                # Zod bounds each integer by what JavaScript can hold, which asks for nothing.
                if abs(bound := number.apply(value)) < MAX_BOUND:
                    self._request.budget.spend(len(str(bound)))
                    kept[key] = bound
                elif (bound < 0) != key.lower().endswith("minimum"):
                    raise unsupported(f"must be within {MAX_BOUND:,} of zero")
            case "pattern":
                try:
                    budget = self._request.budget
                    kept[key] = patterns.in_schema(text.apply(value), self._compiler, budget)
                except Unfit:
                    if "format" not in given:  # Zod says the same in both.
                        raise
            case "format":
                known = _FORMATS if gbnf else _VLLM_FORMATS
                (kept if text.apply(value) in known else left)[key] = value
            case _ if key in _VLLM_ONLY and not (gbnf or self._loose):
                if not 0 <= (amount := number.apply(value)) <= MAX_CHOICES:
                    raise unsupported(f"must be from 0 to {MAX_CHOICES:,}")
                kept[key] = amount
            case _ if (key in _UNENFORCED or key in _VLLM_ONLY) and (
                (key, value) not in _SAYS_NOTHING
            ):
                if not gbnf:
                    raise unsupported("is not enforced by this server; remove it")
                left[key] = value

    def _each(self, schemas: Any, depth: int) -> list[Schema]:
        listed = enumerate(_list(schemas, MAX_PROPERTIES))
        return [self._inside(index, schema, depth) for index, schema in listed]

    def _properties(self, properties: Any, depth: int) -> Schema:
        if type(properties) is not dict or len(properties) > MAX_PROPERTIES:
            raise unsupported(f"must be an object of at most {MAX_PROPERTIES} schemas")
        if any(not 0 < len(name) <= MAX_NAME or not name.isprintable() for name in properties):
            raise unsupported(f"must have printable names of 1 to {MAX_NAME} characters")
        if "$ref" in properties:
            raise unsupported("cannot have the name `$ref`")
        # llama.cpp makes a rule for each pair of them.
        self._request.budget.spend(len(properties) ** 2 // 32)
        return {
            name: self._inside(name, schema, depth)
            for name, schema in properties.items()
            if schema is not False
        }

    def _complete(self, kept: Schema) -> None:
        """Says outright what servers would not work out, and drops what they would trip on."""
        if "$ref" in kept:
            _replace(kept, {key: kept[key] for key in kept if key in _NOTES or key == "$ref"})
        elif kept.keys().isdisjoint(_SHAPING):
            if kind := next(filter(None, map(_IMPLIED.get, kept)), None):
                kept["type"] = kind
            elif not self._loose:
                kept["type"] = [kind for kind in TYPES if kind != "integer"]
        if "prefixItems" in kept:
            kept.pop("items", None)
        if "required" in kept and "properties" in kept:
            kept["required"] = [name for name in kept["required"] if name in kept["properties"]]
        if kept.get("additionalProperties", False) is not False and not self._may_stay_open(kept):
            del kept["additionalProperties"]  # The server then adds no name, which still fits.

    def _may_stay_open(self, kept: Schema) -> bool:
        """To tell further names from the listed ones, servers make a rule of each character."""
        names = "".join(kept.get("properties", ()))
        unescaped = self._compiler.gbnf and not _plain(names)
        if unescaped or len(names) > min(MAX_OPEN_NAMES, self._request.open_names):
            return False
        self._request.open_names -= len(names)
        return True

    def _merged(self, schema: Any, hops: int) -> Schema:
        """Returns one schema in place of an `allOf`, with its references followed."""
        given = _object(schema)
        self._request.budget.spend(1 + len(given) // 8)
        if hops > 8:
            raise unsupported("leads only to more of `allOf` and `$ref`")
        parts = list(_list(given["allOf"], 16)) if "allOf" in given else []
        if "$ref" in given:
            parts.append(self._target(given["$ref"]))
            self._request.budget.read(parts[-1])
        own = {key: value for key, value in given.items() if key not in ("allOf", "$ref")}
        return reduce(_both, (self._merged(part, hops + 1) for part in parts), own)

    def _target(self, reference: Any) -> Any:
        if len(text.apply(reference)) > MAX_REFERENCE:
            raise unsupported(f"must have at most {MAX_REFERENCE:,} characters")
        start, *steps = unquote(reference).split("/", 64)
        found = self._root if start == "#" else None
        for step in steps:
            if type(found) is list and re.fullmatch("[0-9]{1,6}", step):
                found = next(iter(found[int(step) : int(step) + 1]), None)
            else:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found.get(key) if type(found) is dict else None
        if found is None:
            raise unsupported("must point into this schema, as `#/$defs/Name` does")
        return found

    def _name(self, reference: Any) -> str:
        target, taken = self._target(reference), self._request.names
        if id(_object(target)) not in self._named:
            if len(self._due) >= MAX_DEFINITIONS:
                raise unsupported(f"is one of over {MAX_DEFINITIONS} different references")
            self._request.budget.read(target)  # One may lie inside another.
            # A server's rules are named after these, with any other character as a dash.
            name = re.sub("[^A-Za-z0-9]", "", reference.rpartition("/")[2][:40]) or "Root"
            while name in taken:
                name += str(len(taken))
            taken.add(name)
            self._named[id(_object(target))] = name
            self._due.append((name, reference, target))
        return self._named[id(_object(target))]


_ANYTHING: Schema = {}
_IMPLIED = {
    **dict.fromkeys(("properties", "required", "additionalProperties"), "object"),
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems"), "array"),
    **dict.fromkeys(("pattern", "format", "minLength", "maxLength"), "string"),
    **dict.fromkeys(_BOUNDS, "number"),
}


def _object(schema: Any) -> Schema:
    if schema is True:
        return _ANYTHING
    if type(schema) is not dict:
        raise Unfit("must be a JSON schema, which is an object")
    return schema


def _is_bare(schema: Schema) -> bool:
    """Whether it has one type, and at most a description besides."""
    described = type(schema.get("description")) is str
    return len(schema) == 1 + described and schema.get("type") in TYPES


def _list(value: Any, most: int, least: int = 1) -> list[Any]:
    if type(value) is not list or not least <= len(value) <= most:
        raise unsupported(f"must be a list of {least} to {most:,} items")
    return value


def _inert(value: Any) -> bool:
    """Whether data is safe to pass. llama.cpp follows a `$ref` even inside a default."""
    written = msgspec.json.encode(value)
    return len(written) <= MAX_DATA and b'"$ref":' not in written and b"\\u0000" not in written


def _replace(schema: Schema, other: Schema) -> None:
    schema.clear()
    schema.update(other)


def _both(a: Schema, b: Schema) -> Schema:
    both = a | b | a
    for key in a.keys() & b.keys() - _NOTES:
        ours, theirs = a[key], b[key]
        if key == "required" and type(ours) is type(theirs) is list:
            both[key] = ours + theirs
        elif key == "properties" and type(ours) is type(theirs) is dict:
            shared = ours.keys() & theirs.keys()
            both[key] = ours | theirs | {n: {"allOf": [ours[n], theirs[n]]} for n in shared}
        elif ours != theirs:
            raise unsupported("has parts that set one keyword differently; write one schema")
    return both


def _tidy_bounds(kept: Schema) -> None:
    """Leaves bounds that some number meets. Servers take whole, inclusive ones for an integer."""
    lows = [kept[key] for key in _BOUNDS[:2] if key in kept]
    highs = [kept[key] for key in _BOUNDS[2:] if key in kept]
    low, high = max(lows, default=-MAX_BOUND), min(highs, default=MAX_BOUND)
    above, below = low == kept.get("exclusiveMinimum"), high == kept.get("exclusiveMaximum")
    kinds = kept.get("type", ())
    if "integer" not in kinds:
        _require_order(low, high, strictly=above or below)
        return
    low = math.floor(low) + 1 if above else math.ceil(low)
    high = math.ceil(high) - 1 if below else math.floor(high)
    _require_order(low, high)
    for key in _BOUNDS:
        kept.pop(key, None)
    kept.update({"minimum": low} if lows else {}, **{"maximum": high} if highs else {})


def _require_order(low: float, high: float, *, strictly: bool = False) -> None:
    if low > high or (strictly and low == high):
        raise Unfit("leaves no value between the lower and the upper bound")


def _describe(kept: Schema, left: Schema) -> None:
    if left:
        note = msgspec.json.encode({key: left[key] for key in sorted(left)}).decode()
        kept["description"] = f"{kept.get('description', '')} (JSON Schema: {note})".lstrip()
