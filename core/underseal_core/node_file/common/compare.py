"""Finds what a file holds that it must not."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Protocol

from underseal_core.errors import ConfigError
from underseal_core.node_file.common import reasons
from underseal_core.node_file.common.yaml_source import Place, entries

Problems = Iterator[tuple[Place, str]]
Why = Callable[[Place], str]
# Given a text's place, the text and its first variable: why that is refused, if it is.
Variables = Callable[[Place, str, str], str | None]

IMAGE = re.compile(r"[a-z0-9][A-Za-z0-9._:/-]{0,254}@sha256:[0-9a-f]{64}")
_MAX_PROBLEMS = 20


class Source(Protocol):
    def refusal(self, place: Place, reason: str) -> ConfigError: ...


def refuse(document: Source, problems: Problems) -> None:
    found = [str(document.refusal(*problem)) for problem in islice(problems, _MAX_PROBLEMS)]
    if found:
        raise ConfigError("\n".join(found))


def hazards(value: Any, variables: Variables, place: Place = ()) -> Problems:
    """Names what no node may have. It needs no plan, so it explains any compose file."""
    in_service = len(place) == 3 and place[0] == "services"
    if (in_service or len(place) == 1) and place[-1] in reasons.NEVER:
        if (place[-1], value) != ("network_mode", "none"):
            yield place, f"not allowed: {reasons.NEVER[str(place[-1])]}"
    elif in_service and place[-1] == "image":
        if not isinstance(value, str) or not IMAGE.fullmatch(value):
            yield place, reasons.NO_DIGEST
    elif isinstance(value, dict | list):
        for key, item in entries(value):
            yield from hazards(item, variables, (*place, key))
    elif isinstance(value, str):
        found = re.search(r"\$\S{0,60}", value)
        if found and (reason := variables(place, value, found[0])):
            yield place, reason
        if "docker.sock" in value:
            yield place, "not allowed: the Docker socket gives a container the whole VM"


def differences(found: Any, wanted: Any, place: Place, why: Why = reasons.of_key) -> Problems:
    """Says where `found` is not `wanted`, and why that matters."""

    def explained(at: Place, problem: str) -> tuple[Place, str]:
        return at, f"{problem}: {why(at)}"

    if isinstance(wanted, dict) and isinstance(found := {} if found is None else found, dict):
        for key in found:
            if key in wanted:
                yield from differences(found[key], wanted[key], (*place, key), why)
            else:
                yield explained((*place, key), "not allowed")
        for key in wanted:
            if key not in found:
                yield explained((*place, key), f"is missing, and must be {_show(wanted[key])}")
    elif isinstance(wanted, list) and isinstance(found, list):
        if len(found) == len(wanted):
            for index, pair in enumerate(zip(found, wanted, strict=True)):
                yield from differences(*pair, (*place, index), why)
        elif extra := [index for index, item in enumerate(found) if item not in wanted]:
            for index in extra:
                yield explained((*place, index), f"{_show(found[index])} is not allowed")
        elif missing := [item for item in wanted if item not in found]:
            yield explained(place, f"lacks {_show(missing)}")
        else:
            yield explained(place, f"must be {_show(wanted)}")
    elif type(found) is not type(wanted) or found != wanted:  # In Python, 1 == True.
        yield explained(place, f"must be {_show(wanted)}, not {_show(found)}")


def _show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 400 else f"{text[:400]}..."
