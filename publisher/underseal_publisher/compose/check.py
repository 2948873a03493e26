"""Reads the operator's choices from a compose file, and refuses all else that it holds."""

import json
import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any
from urllib.parse import urlsplit

from underseal_core.errors import ConfigError
from underseal_core.protocol.gateway_config import (
    ENV_CONFIG,
    UNMEASURED,
    GatewayConfig,
    ModelConfig,
)
from underseal_core.schema import digest, from_toml
from underseal_core.urls import require_https
from underseal_publisher.compose import (
    fetching,
    layout,
    reasons,
    secretvm,
    secretvm_first,
    secretvm_yaml,
    settings,
)
from underseal_publisher.compose.layout import LocalServer, NodePlan
from underseal_publisher.compose.servers import PROFILES, allows
from underseal_publisher.compose.yaml_source import Document, Place, entries

Problems = Iterator[tuple[Place, str]]

_GATEWAY = ("services", "gateway")
CONFIG = (*_GATEWAY, "environment", ENV_CONFIG)
IMAGE = re.compile(r"[a-z0-9][A-Za-z0-9._:/-]{0,254}@sha256:[0-9a-f]{64}")
_MAX_PROBLEMS = 20


def plan_of(compose: bytes, source: str) -> NodePlan:
    """Reads a file of any layout that a log may hold.

    Raises `ConfigError` with a line `file:line: key: reason` for each refusal.
    """
    return checked(Document(compose, source))


def releasable(compose: bytes, source: str) -> NodePlan:
    """Reads a new release's file, which needs the present layout, in bytes the platform keeps."""
    document = Document(compose, source)
    if (plan := checked(document)).outdated:
        raise ConfigError(
            f"{source}: SecretVM would rewrite this file, which has an earlier version's layout\n"
            "hint: write it again with `underseal-publisher compose`"
        )
    secretvm_yaml.require_stable(compose, document)
    return plan


def checked(document: Document) -> NodePlan:
    # The first pass needs no plan, so it also explains a file that is nothing like a node's.
    refuse(document, _hazards(document.root, ()))
    plan = _plan(document)
    wanted = secretvm_first.node(plan) if plan.outdated else secretvm.node(plan)
    refuse(document, differences(document.root, wanted, ()))
    return plan


def refuse(document: Document, problems: Problems) -> None:
    found = [str(document.refusal(*problem)) for problem in islice(problems, _MAX_PROBLEMS)]
    if found:
        raise ConfigError("\n".join(found))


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
    elif isinstance(value, str) and value != fetching.WAIT:
        own = place[:-1] == CONFIG[:-1] and place[-1] in UNMEASURED and value == f"${{{place[-1]}}}"
        if (found := re.search(r"\$\S{0,60}", value)) and not own:
            yield (
                place,
                f"{reasons.variable(found[0])} Only the gateway takes any, as NAME: ${{NAME}}, "
                f"and only {', '.join(sorted(UNMEASURED))}",
            )
        if "docker.sock" in value:
            yield place, "not allowed: the Docker socket gives a container the whole VM"


def _plan(document: Document) -> NodePlan:
    """Reads the operator's choices loosely. The file is then compared with what they give."""
    image = _text(document, (*_GATEWAY, "image"))
    if isinstance(document.get(CONFIG[:-1]), list):
        raise document.refusal(CONFIG[:-1], reasons.LISTED_VARIABLES)
    text = _text(document, CONFIG)
    config = from_toml(text.encode(), GatewayConfig, document.name(CONFIG))
    loose = *settings.problems(config), *secretvm.problems(config)
    refuse(document, ((CONFIG, reason) for reason in loose))
    models = layout.local_models(config)
    servers = tuple(_server(document, model, n) for n, model in enumerate(models, 1))
    ports = document.words((*_GATEWAY, "ports"))
    port = re.match(r"([1-9][0-9]{0,4}):", ports[0]) if ports else None
    published = min(int(port[1]), 65535) if port else 443
    gpus = secretvm.gpu_count(document.words(("services", "model-1", "devices")))
    return NodePlan(
        image, config, text, servers, published, gpus, secretvm_first.is_first(document.root)
    )


def _server(document: Document, model: ModelConfig, number: int) -> LocalServer:
    profile = PROFILES[model.server]
    service, fetch = ("services", f"model-{number}"), ("services", f"weights-{number}", "command")
    image = _text(document, (*service, "image"))

    arguments = dict(pairwise(document.words(fetch)))
    url, files = arguments.get("--url", ""), arguments.get("--files")
    try:
        require_https(url, "--url")
    except ValueError as error:
        raise document.refusal(fetch, str(error)) from None
    if model.server == "ollama" and not re.search(r"/manifests/[^/]+\Z", urlsplit(url).path):
        raise document.refusal(fetch, "--url of an Ollama model must end in /manifests/TAG")
    listed = digest((files or "").encode())
    if model.server == "vllm" and (not files or listed != model.weights_sha256):
        raise document.refusal(fetch, "the SHA-256 of --files must be the model's weights_sha256")

    tuning: dict[str, str | None] = {}
    offered = list(pairwise([*document.words((*service, "command")), ""]))
    if isinstance(environment := document.get((*service, "environment")), dict):
        offered += [(name, str(value)) for name, value in environment.items()]
    offered += [word.partition("=")[::2] for word in document.words((*service, "entrypoint"))]
    for option, following in offered:
        value = following if profile.tuning.get(option) else None
        if allows(profile.tuning, option, value):
            tuning[option] = value
    return LocalServer(image, url, files, tuning)


def _text(document: Document, place: Place) -> str:
    if not isinstance(value := document.get(place), str):
        reason = "is missing or not text; `underseal-publisher compose` writes a node's file"
        raise document.refusal(place, reason)
    return value


def differences(found: Any, wanted: Any, place: Place) -> Problems:
    """Says where `found` is not `wanted`, and why that matters."""
    if isinstance(wanted, dict) and isinstance(found := {} if found is None else found, dict):
        for key in found:
            if key in wanted:
                yield from differences(found[key], wanted[key], (*place, key))
            else:
                yield _explained((*place, key), "not allowed")
        for key in wanted:
            if key not in found:
                yield _explained((*place, key), f"is missing, and must be {_show(wanted[key])}")
    elif isinstance(wanted, list) and isinstance(found, list):
        if len(found) == len(wanted):
            for index, pair in enumerate(zip(found, wanted, strict=True)):
                yield from differences(*pair, (*place, index))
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
