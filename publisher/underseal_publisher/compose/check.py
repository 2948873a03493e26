"""Reads the operator's choices from a compose file, and refuses all else that it holds."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any
from urllib.parse import urlsplit

from underseal_core.errors import ConfigError
from underseal_core.gateway_config import ENV_CONFIG, UNMEASURED, GatewayConfig, ModelConfig
from underseal_core.schema import from_toml
from underseal_core.urls import require_https
from underseal_publisher.compose import layout, reasons
from underseal_publisher.compose.document import Document, Place
from underseal_publisher.compose.layout import LocalServer, Plan
from underseal_publisher.compose.servers import PROFILES

Problems = Iterator[tuple[Place, str]]

_GATEWAY = ("services", "gateway")
CONFIG = (*_GATEWAY, "environment", ENV_CONFIG)
IMAGE = re.compile(r"[a-z0-9][A-Za-z0-9._:/-]{0,254}@sha256:[0-9a-f]{64}")
_MAX_PROBLEMS = 20


def plan_of(compose: bytes, source: str) -> Plan:
    """Raises `ConfigError` with a line `file:line: key: reason` for each refusal."""
    return checked(Document(compose, source))


def checked(document: Document) -> Plan:
    # The first pass needs no plan, so it also explains a file that is nothing like a node's.
    refuse(document, _hazards(document.root, ()))
    plan = _plan(document)
    refuse(document, _differences(document.root, layout.layout(plan), ()))
    return plan


def refuse(document: Document, problems: Problems) -> None:
    found = [str(document.refusal(*problem)) for problem in islice(problems, _MAX_PROBLEMS)]
    if found:
        raise ConfigError("\n".join(found))


def entries(value: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def _hazards(value: Any, place: Place) -> Problems:
    in_service = len(place) == 3 and place[0] == "services"
    if (in_service or len(place) == 1) and place[-1] in reasons.NEVER:
        yield place, f"not allowed: {reasons.NEVER[str(place[-1])]}"
    elif in_service and place[-1] == "image":
        if not isinstance(value, str) or not IMAGE.fullmatch(value):
            yield place, reasons.NO_DIGEST
    elif isinstance(value, dict | list):
        for key, item in entries(value):
            yield from _hazards(item, (*place, key))
    elif isinstance(value, str):
        own = place[:-1] == CONFIG[:-1] and place[-1] in UNMEASURED and value == f"${{{place[-1]}}}"
        if (found := re.search(r"\$\S{0,60}", value)) and not own:
            yield (
                place,
                f"{reasons.variable(found[0])} Only the gateway takes any, as NAME: ${{NAME}}, "
                f"and only {', '.join(sorted(UNMEASURED))}",
            )
        if "docker.sock" in value:
            yield place, "not allowed: the Docker socket gives a container the whole VM"


def _plan(document: Document) -> Plan:
    """What is taken loosely here is still compared, as written, with the layout."""
    image = _text(document, (*_GATEWAY, "image"))
    if isinstance(document.get(CONFIG[:-1]), list):
        raise document.refusal(CONFIG[:-1], reasons.LISTED_VARIABLES)
    text = _text(document, CONFIG)
    config = from_toml(text.encode(), GatewayConfig, document.name(CONFIG))
    if config.listen != layout.LISTEN:
        raise document.refusal(CONFIG, f'listen must be "{layout.LISTEN}"')
    if config.tokens and config.tokens.sqlite not in (None, layout.SPENT_STORE):
        raise document.refusal(CONFIG, f'tokens.sqlite must be "{layout.SPENT_STORE}"')
    for model in config.models:
        if model.remote and urlsplit(model.api_url).path not in ("", "/"):
            reason = f"api_url of model {model.name} must have no path, not even /v1"
            raise document.refusal(CONFIG, reason)
    models = layout.local_models(config)
    if len(models) > layout.MAX_LOCAL_MODELS:
        raise document.refusal(CONFIG, f"at most {layout.MAX_LOCAL_MODELS} models may be local")
    servers = tuple(_server(document, model, n) for n, model in enumerate(models, 1))
    ports = _words(document, (*_GATEWAY, "ports"))
    port = re.match(r"([1-9][0-9]{0,4}):", ports[0]) if ports else None
    return Plan(image, config, text, servers, min(int(port[1]), 65535) if port else 443)


def _server(document: Document, model: ModelConfig, number: int) -> LocalServer:
    profile = PROFILES[model.server]
    if not re.fullmatch(profile.name, model.name):
        reason = f"the name of model {model.name} must have {profile.name_hint}"
        raise document.refusal(CONFIG, reason)
    if model.api_url != layout.api_url(number):
        raise document.refusal(
            CONFIG,
            f'api_url of model {model.name} must be "{layout.api_url(number)}", the fixed address '
            f'of service model-{number}; a server elsewhere needs tags = ["tee"]',
        )
    service, fetch = ("services", f"model-{number}"), ("services", f"weights-{number}", "command")
    image = _text(document, (*service, "image"))

    arguments = dict(pairwise(_words(document, fetch)))
    url, files = arguments.get("--url", ""), arguments.get("--files")
    try:
        require_https(url, "--url")
    except ValueError as error:
        raise document.refusal(fetch, str(error)) from None
    if model.server == "ollama" and not re.search(r"/manifests/[^/]+\Z", urlsplit(url).path):
        raise document.refusal(fetch, "--url of an Ollama model must end in /manifests/TAG")
    listed = hashlib.sha256((files or "").encode()).hexdigest()
    if model.server == "vllm" and (not files or listed != model.weights_sha256):
        raise document.refusal(fetch, "the SHA-256 of --files must be the model's weights_sha256")

    tuning: dict[str, str | None] = {}
    offered = list(pairwise([*_words(document, (*service, "command")), ""]))
    if isinstance(environment := document.get((*service, "environment")), dict):
        offered += [(name, str(value)) for name, value in environment.items()]
    for option, following in offered:
        value = following if profile.tuning.get(option) else None
        if profile.allows(option, value):
            tuning[option] = value
    return LocalServer(image, url, files, tuning)


def _text(document: Document, place: Place) -> str:
    if not isinstance(value := document.get(place), str):
        reason = "is missing or not text; `underseal-publisher compose` writes a node's file"
        raise document.refusal(place, reason)
    return value


def _words(document: Document, place: Place) -> list[str]:
    value = document.get(place)
    return [str(item) for item in value] if isinstance(value, list) else []


def _differences(found: Any, wanted: Any, place: Place) -> Problems:
    if isinstance(wanted, dict) and isinstance(found := {} if found is None else found, dict):
        for key in found:
            if key in wanted:
                yield from _differences(found[key], wanted[key], (*place, key))
            else:
                yield _explained((*place, key), "not allowed")
        for key in wanted:
            if key not in found:
                yield _explained((*place, key), f"is missing, and must be {_show(wanted[key])}")
    elif isinstance(wanted, list) and isinstance(found, list):
        if len(found) == len(wanted):
            for index, pair in enumerate(zip(found, wanted, strict=True)):
                yield from _differences(*pair, (*place, index))
        elif extra := [index for index, item in enumerate(found) if item not in wanted]:
            for index in extra:
                yield _explained((*place, index), f"{_show(found[index])} is not allowed")
        elif missing := [item for item in wanted if item not in found]:
            yield _explained(place, f"lacks {_show(missing)}")
        else:
            yield _explained(place, f"must be {_show(wanted)}")
    elif type(found) is not type(wanted) or found != wanted:  # In Python, 1 == True.
        yield _explained(place, f"must be {_show(wanted)}, not {_show(found)}")


def _explained(place: Place, problem: str) -> tuple[Place, str]:
    key = place[2] if place[0] == "services" and len(place) > 2 else place[0]
    return place, f"{problem}: {reasons.FIXED.get(str(key), 'only known-safe keys are released')}"


def _show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 400 else f"{text[:400]}..."
