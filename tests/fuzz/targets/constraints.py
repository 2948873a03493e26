"""The gateway's readers of patterns, grammars and JSON schemas."""

import json
import re
from contextlib import contextmanager
from random import Random

import msgspec

from fuzz.harness import Target, no_error
from support import generated
from underseal_core.minimal import json_body
from underseal_core.minimal.request import refusal_of
from underseal_core.minimal.table.rules import Unfit
from underseal_gateway.request.fitting import grammars, patterns, schemas
from underseal_gateway.request.fitting.compilers import COMPILERS, Budget

target = Target(schemas)

LLAMA, VLLM = COMPILERS["llama.cpp"], COMPILERS["vllm"]


@contextmanager
def refusals():
    try:
        yield
    except Unfit as unfit:
        raise refusal_of(unfit) from None


@target.parser(lambda: map(str.encode, generated.PATTERNS))
def pattern(data):
    given = data.decode(errors="replace")
    with refusals():
        re.compile(patterns.whole(given, VLLM, Budget()))  # Raises `re.error`, which is a fault.
        written = patterns.in_schema(given, LLAMA, Budget())
    # These end llama.cpp or Ollama. Outside a class, nothing is escaped.
    outside = re.sub(r"\[[^\]]+\]", "a", written)
    assert not re.search(r"\\|\([?*+{|)]|[|^][?*+{|)]|[?*+}][?*+{]", outside), written


@target.parser(lambda: map(str.encode, generated.GRAMMARS))
def grammar(data):
    with refusals():
        written = grammars.rewritten(data.decode(errors="replace"), LLAMA, Budget())
    with no_error(), refusals():
        assert grammars.rewritten(written, LLAMA, Budget(10**6)) == written


@target.parser(lambda: (json.dumps(generated.schema(Random(n))).encode() for n in range(60)))
def schema(data):
    given = json_body.read(data)
    before = msgspec.json.encode(given)
    with refusals():
        for compiler in (VLLM, LLAMA):
            require_closed(schemas.Schemas(compiler, Budget()).of_tool(given))
        for compiler in (VLLM, LLAMA):
            require_closed(schemas.Schemas(compiler, Budget()).of_answer(given))
    assert msgspec.json.encode(given) == before


def require_closed(written):
    """Each reference that a server could follow leads to a definition beside it."""
    targets = {f"#/$defs/{name}".encode() for name in written.get("$defs", ())}
    assert set(re.findall(rb'[{,]"\$ref":"?([^"]*)', msgspec.json.encode(written))) <= targets
