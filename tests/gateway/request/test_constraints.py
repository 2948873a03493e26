"""The subset of schemas, patterns and grammars. tests/servers shows that servers survive it."""

import json
import re
from contextlib import suppress
from random import Random
from typing import Annotated, Literal

import pydantic
import pytest

from support import generated
from underseal_core.errors import Refusal
from underseal_core.minimal.table.rules import Unfit
from underseal_gateway.request.fitting import grammars, patterns, unions
from underseal_gateway.request.fitting.compilers import COMPILERS, Budget
from underseal_gateway.request.fitting.schemas import Schemas

LLAMA, VLLM = COMPILERS["llama.cpp"], COMPILERS["vllm"]


def answer(schema, compiler=LLAMA):
    return Schemas(compiler, Budget()).of_answer(schema)


def tool(schema):
    return Schemas(LLAMA, Budget()).of_tool(schema)


def reason(step, *given):
    with pytest.raises(Unfit) as caught:
        step(*given)
    return caught.value.reason


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.mark.parametrize(
    ("given", "written"),
    [
        (r"^(?:yes|no)$", "^(yes|no)$"),
        (r"^\+?\d{7}$", "^[+]?[0-9]{7}$"),
        (r"^(?<n>a+?)b{2,}?$", "^(a+)b{2,}$"),
        (r"^a$|^b$", "^(a|b)$"),
        (r'^"$', r"^([\x5C][\x22])$"),
        (r"^a", r"^a[^\x00-\x1F\x22\x5C]*$"),
    ],
)
def test_patterns_are_rewritten(given, written):
    assert {patterns.in_schema(given, each, Budget()) for each in (LLAMA, VLLM)} == {written}


def test_a_rewritten_pattern_matches_the_same_texts():
    random, matched = Random(0), 0
    for _ in range(300):
        given = generated.pattern(random).replace("(?<year>", "(").replace("300", "3")
        with suppress(Unfit, re.error):  # JavaScript takes `[\d-9]`, and Python does not.
            written = re.compile(patterns.in_schema(given, LLAMA, Budget()))
            for _ in range(30):
                text = "".join(random.choices('ab -."é0\\', k=random.randrange(4)))
                wanted = bool(re.search(given, text, re.ASCII))
                quoted = json.dumps(text, ensure_ascii=False)[1:-1]
                found = bool(written.fullmatch(quoted))
                assert found == wanted or (wanted and quoted != text), (given, text)
                matched += wanted
    assert matched > 300


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        ("^+?[0-9]{7}$", "nothing before it"),
        ("^(+1)?[0-9]+$", "nothing before it"),
        ("^a**$", "nothing before it"),
        ("^(?!a).$", "lookaround"),
        (r"^\p{L}$", "escape"),
        ("^a{,3}$", "no count"),
        ("^[z-a]$", "backwards"),
        ("^[a$", "inside a class"),
        ("^(a$", "away from its ends"),
        ("a)", "did not open"),
        ("^a{3,2}$", "swap"),
        ("^(a*)*$", "can be empty"),
        ("^(a+)+$", "too many ways"),
        ("^(a|a)*$", "too many ways"),
        ("a?" * 30, "too many ways"),
        ("^(a{50}){50}$", "written out"),
        ("(" * 33 + ")" * 33, "deep"),
        ("a" * 20_000, "too large"),
    ],
)
def test_other_patterns_are_refused_for_an_answer_and_described_for_a_tool(pattern, said):
    schema = holding(a={"type": "string", "pattern": pattern, "description": "A."})
    assert said in reason(answer, schema)
    note = json.dumps({"pattern": pattern}, separators=(",", ":"))
    assert tool(schema) == holding(a={"type": "string", "description": f"A. (JSON Schema: {note})"})


@pytest.mark.parametrize("compiler", [LLAMA, VLLM])
def test_usual_patterns_and_grammars_pass(compiler):
    for pattern in generated.PATTERNS:
        assert patterns.in_schema(pattern, compiler, Budget())
    for grammar in generated.GRAMMARS:
        written = grammars.rewritten(grammar, compiler, Budget())
        assert grammars.rewritten(written, compiler, Budget()) == written


@pytest.mark.parametrize(
    ("grammar", "said"),
    [
        ('root ::= root "a" | "b"', "starts with itself"),
        ('root ::= x? y\nx ::= "a"\ny ::= "b"? root', "starts with itself"),
        ('root ::= " " root | " " root | "a"', "too many ways"),
        ("root ::= x+\nx ::= [a-z]+", "too many ways"),
        ("root ::= x", "lacks the rule"),
        ('start: "a"', "not GBNF"),
        ('root ::= "a"\nroot ::= "b"', "name of its own"),
        ("root ::= " + "(" * 200 + '"a"' + ")" * 200, "deep"),
    ],
)
def test_other_grammars_are_refused(grammar, said):
    assert said in reason(grammars.rewritten, grammar, LLAMA, Budget())


TWINS = {"anyOf": [holding(a=ref("A")), holding(a=ref("A"), b={"type": "null"})]}


@pytest.mark.parametrize(
    ("part", "said"),
    [
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value between"),
        ({"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2}, "no value between"),
        ({"type": "array", "minItems": 2, "maxItems": 1}, "no value between"),
        ({"type": "string", "maxLength": 5000}, "from 0 to 1,500"),
        ({"type": "text"}, "one or more of"),
        ({"enum": []}, "1 to 1,000"),
        ({"const": {"$ref": "#"}}, "holds a `$ref`"),
        ({"$ref": "https://schemas.test/a"}, "into this schema"),
        ({"anyOf": [ref("A"), {"type": "null"}]}, "back to itself"),
        ({"allOf": [ref("A")]}, "only to more"),
        (TWINS, "start alike"),
        (holding(**{"a" * 129: {}}), "printable names"),
    ],
)
def test_other_schemas_are_refused_for_an_answer_and_loosened_for_a_tool(part, said):
    schema = holding(a=ref("A"), b={"type": "string"}) | {"$defs": {"A": part}}
    assert said in reason(answer, schema)
    loosened = tool(schema)
    assert loosened["properties"]["b"] == {"type": "string"}
    assert "JSON Schema: " in json.dumps(loosened)
    assert answer(loosened)


@pytest.mark.parametrize("write", [answer, tool])
def test_no_schema_grows_past_the_limit(write):
    def repeating(size):
        uses = holding(**{f"p{n}": {"allOf": [ref("A")]} for n in range(100)})
        return uses | {"$defs": {"A": {"description": "a" * size}}}

    assert len(json.dumps(write(repeating(10_000)))) > 1_000_000
    with pytest.raises(Refusal, match="over 2 MiB"):
        write(repeating(30_000))


def test_a_definition_is_looked_at_once_however_many_choices_name_it(monkeypatch):
    written = []
    monkeypatch.setattr(unions, "repr", written.append, raising=False)
    choices = [holding(**{f"p{n}": ref("A")}) for n in range(100)]
    assert answer({"anyOf": [*choices, ref("A")], "$defs": {"A": {"const": [1]}}})
    assert written == [[1]]


def test_unknown_keywords_and_long_references_count():
    assert "too large" in reason(answer, {f"k{n}": 0 for n in range(130_000)})
    assert "at most 1,000" in reason(answer, ref("a" * 1000) | {"$defs": {"a" * 1000: {}}})


def test_further_names_are_left_out_where_a_server_could_not_compile_them():
    def opened(*names):
        return holding(**{name: {"type": "null"} for name in names}) | {
            "additionalProperties": True
        }

    def count(schema, compiler):
        return json.dumps(answer(schema, compiler)).count("additionalProperties")

    assert (count(opened("a b"), LLAMA), count(opened("a b"), VLLM)) == (0, 1)
    long = [f"{n:0100}" for n in range(5)]
    assert count(opened(*long), VLLM) == 0
    assert count({"prefixItems": [opened(*long[:4])] * 9}, VLLM) == 4


def test_ollama_gets_room_for_a_long_grammar():
    def nested(levels, width):
        schema = holding(**{f"p{n}": {"type": "null"} for n in range(width)})
        for _ in range(levels):
            schema = holding(**{"n" * 100: schema})
        return schema

    ollama = COMPILERS["ollama"]
    assert answer(nested(1, 2), ollama) == nested(1, 2)
    padded = answer(nested(10, 20), ollama)
    assert 4 * len(padded.pop("$comment")) > 20 * 4 * 1000  # Four times each long name.
    assert padded == nested(10, 20)
    assert "too large for Ollama" in reason(answer, nested(10, 200), ollama)


def test_vllm_takes_more():
    for part in ({"type": "string", "maxLength": 5000}, {"type": "integer", "multipleOf": 2}):
        assert answer(part, VLLM) == part
    assert answer(ref("A") | {"$defs": {"A": TWINS}}, VLLM)
    assert "not enforced" in reason(answer, {"not": {}}, VLLM)


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]
    value: Annotated[int, pydantic.Field(gt=0, le=9)]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    name: str | None = None
    children: list["Branch | Leaf"]


def test_pydantics_schemas_keep_their_meaning():
    written = answer(Branch.model_json_schema())
    assert written["required"] == ["kind", "children"]
    assert written["properties"]["children"]["items"] == {"anyOf": [ref("Branch"), ref("Leaf")]}
    value = written["$defs"]["Leaf"]["properties"]["value"]
    assert (value["minimum"], value["maximum"]) == (1, 9)


def test_zods_schemas_lose_only_what_asks_for_nothing():
    given = holding(
        count={"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        env={"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
        day={"type": "string", "format": "date", "pattern": "^(?!0000)"},
    )
    assert tool(given | {"$schema": "https://json-schema.org/draft/2020-12/schema"}) == holding(
        count={"type": "integer"},
        env={"type": "object", "additionalProperties": {}},
        day={"type": "string", "format": "date"},
    )


def test_two_tools_never_share_a_definition():
    schemas = Schemas(LLAMA, Budget())
    a, b = (schemas.of_tool(holding(a=ref("A")) | {"$defs": {"A": {"const": n}}}) for n in (1, 2))
    assert a["$defs"].keys().isdisjoint(b["$defs"])


def test_any_schema_is_rewritten_or_refused_and_is_left_as_it_was():
    for seed in range(400):
        schema = generated.schema(Random(seed))
        assert tool(schema)
        with suppress(Unfit):
            assert answer(answer(schema))
        assert schema == generated.schema(Random(seed))
