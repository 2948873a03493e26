"""What each server's compiler of schemas, patterns and grammars is shown to survive."""

from dataclasses import dataclass
from typing import NamedTuple

from underseal_core.minimal.table.rules import Unfit
from underseal_core.protocol.manifest import Server


class Compiler(NamedTuple):
    # llama.cpp's, which Ollama also uses. It matches a pattern against a string's JSON text,
    # follows each reading of an ambiguous grammar apart, and ignores the keywords that it lacks.
    gbnf: bool
    max_length: int  # Of a string or a list.


COMPILERS: dict[Server, Compiler] = {
    "llama.cpp": Compiler(gbnf=True, max_length=1500),
    "ollama": Compiler(gbnf=True, max_length=1500),
    "vllm": Compiler(gbnf=False, max_length=100_000),
}
MAX_STEPS = 16_000


def unsupported(reason: str) -> Unfit:
    return Unfit(reason, "unsupported_field")


@dataclass
class Budget:
    """Bounds the work for one request, here and in the server, however its parts share it out."""

    steps: int = MAX_STEPS

    def spend(self, steps: int) -> None:
        if steps > self.steps:
            raise unsupported("makes the request's schemas too large to compile; use fewer parts")
        self.steps -= steps
