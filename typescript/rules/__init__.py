"""Exports Python's rules as TypeScript data, so that each is written once.

Every module here that has `RECORDS` or `FILES` is read:

    RECORDS = {"Service": Service}          a type and a schema in src/generated/records.ts
    FILES = {"snp": {"SIZE": 1184}}         constants in src/generated/snp.ts
"""

import importlib
import pkgutil
from pathlib import Path
from typing import Any

from rules._schemas import records
from rules._values import literal

GENERATED = Path(__file__).parent.parent / "src" / "generated"
_HEADER = "// Written by `make typescript-rules` from the Python source. Do not edit.\n"


def render() -> dict[str, str]:
    """Returns the text of each generated file, by its name."""
    kinds: dict[str, Any] = {}
    texts = {}
    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{found.name}")
        kinds |= getattr(module, "RECORDS", {})
        for name, values in getattr(module, "FILES", {}).items():
            texts[name] = "".join(_constant(*each) for each in values.items())
    texts["records"] = records(kinds)
    return {f"{name}.ts": _HEADER + text for name, text in texts.items()}


def stale() -> list[str]:
    """Names the generated files that are missing, outdated or left over."""
    wanted, found = render(), {path.name: path.read_text("utf-8") for path in GENERATED.iterdir()}
    return sorted(name for name in wanted | found if wanted.get(name) != found.get(name))


def _constant(name: str, value: object) -> str:
    text = literal(value)
    return f"export const {name} = {text}{' as const' if text[0] in '[{' else ''};\n"
