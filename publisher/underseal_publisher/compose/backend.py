"""The check of a remote backend's compose file.

Such a file has no fixed layout, so people must judge what it runs. They can only if Compose takes
nothing from outside it: else its operator could change the code under one measurement.
"""

import re
from typing import Any

from underseal_publisher.compose import reasons
from underseal_publisher.compose.check import IMAGE, Problems, refuse
from underseal_publisher.compose.document import Document, Place, entries

API_KEYS = ("LLAMA_API_KEY", "VLLM_API_KEY")

_TOP = {"configs", "name", "networks", "services", "version", "volumes"}
_SERVICE = {
    *("cap_drop", "command", "configs", "container_name", "depends_on", "deploy", "dns"),
    *("entrypoint", "environment", "expose", "healthcheck", "image", "logging", "networks"),
    *("ports", "read_only", "restart", "runtime", "security_opt", "shm_size"),
    *("stop_grace_period", "tmpfs", "ulimits", "user", "volumes", "working_dir"),
}


def check_backend(compose: bytes, source: str) -> None:
    """Raises `ConfigError` with a line `file:line: key: reason` for each refusal."""
    document = Document(compose, source)
    refuse(document, _unmeasured(document.root, ()))


def _unmeasured(value: Any, place: Place) -> Problems:
    match place:
        case (key,) if key not in _TOP:
            yield place, _unknown(key)
        case ("services", _, key) if key not in _SERVICE:
            yield place, _unknown(key)
        case ("configs", _, key) if key != "content":
            yield place, "not allowed: only a config's inline `content` is measured"
        case ("services", _, "image") if not (isinstance(value, str) and IMAGE.fullmatch(value)):
            yield place, reasons.NO_DIGEST
        case ("services", _, "environment") if not isinstance(value, dict):
            yield place, reasons.LISTED_VARIABLES
        case ("services", _, "environment", _) if value is None:
            yield place, "a variable with no value takes it from the host"
        case ("services", _, "environment", key) if key in API_KEYS and value == f"${{{key}}}":
            pass
        case _ if isinstance(value, str) and (found := _variable(value)):
            allowed = f"{' or '.join(API_KEYS)}, as NAME: ${{NAME}}"
            yield place, f"{reasons.variable(found[0])} A backend takes only {allowed}"
        case _:
            for key, item in entries(value):
                yield from _unmeasured(item, (*place, key))


def _variable(text: str) -> re.Match[str] | None:
    return re.search(r"\$\S{0,60}", text.replace("$$", ""))  # Compose reads `$$` as a dollar sign.


def _unknown(key: str | int) -> str:
    return f"not allowed: {reasons.NEVER.get(str(key), 'not known to be safe in a backend')}"
