"""What each server's compiler of schemas, patterns and grammars is shown to survive."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from underseal_core.errors import Refusal
from underseal_core.minimal.table.rules import Unfit
from underseal_core.protocol.manifest import Server


class Compiler(NamedTuple):
    # llama.cpp's, which Ollama also uses. It follows each reading of an ambiguous grammar apart,
    # and ignores the keywords that it lacks.
    gbnf: bool
    max_length: int  # Of a string or a list.
    cuts: bool = False  # Whether it cuts the grammar of an answer's schema to a length.


COMPILERS: dict[Server, Compiler] = {
    "llama.cpp": Compiler(gbnf=True, max_length=1500),
    "ollama": Compiler(gbnf=True, max_length=1500, cuts=True),
    "vllm": Compiler(gbnf=False, max_length=100_000),
}
MAX_STEPS = 16_000
MAX_BYTES = 2 << 20


def unsupported(reason: str) -> Unfit:
    return Unfit(reason, "unsupported_field")


@dataclass
class Budget:
    """Bounds the work for one request, here and in the server, however its parts share it out."""

    steps: int = MAX_STEPS
    size: int = MAX_BYTES

    def read(self, schema: Any) -> None:
        """Counts a schema's text, each time that it is used. No looser schema gets past this."""
        self.size -= len(msgspec.json.encode(schema))
        if self.size < 0:
            message = f"the request's schemas come to over {MAX_BYTES >> 20} MiB, written out"
            raise Refusal(413, "too_large", message)

    def spend(self, steps: int) -> None:
        if steps > self.steps:
            raise unsupported("makes the request's schemas too large to compile; use fewer parts")
        self.steps -= steps
