"""Reads an operator's choices loosely. The platform then compares the file with what they give."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

from underseal_core.node_file.common import layout, reasons, settings
from underseal_core.node_file.common.compare import refuse
from underseal_core.node_file.common.layout import LocalServer, NodePlan
from underseal_core.node_file.common.servers import PROFILES, Options, allows, parallel_of
from underseal_core.node_file.common.yaml_source import Document, Place, entries
from underseal_core.protocol.gateway_config import ENV_CONFIG, GatewayConfig, ModelConfig
from underseal_core.protocol.manifest import Server
from underseal_core.schema import digest, from_toml

_GATEWAY = ("services", "gateway")
CONFIG = (*_GATEWAY, "environment", ENV_CONFIG)

# Completes a numbered model's server with where its weights come from.
Weights = Callable[[Document, ModelConfig, int, LocalServer], LocalServer]


def plan(
    document: Document, problems: Callable[[GatewayConfig], Iterator[str]], weights: Weights
) -> NodePlan:
    """`problems` yields the settings of the gateway that the platform does not allow."""
    image = _text(document, (*_GATEWAY, "image"))
    if isinstance(document.get(CONFIG[:-1]), list):
        raise document.refusal(CONFIG[:-1], reasons.LISTED_VARIABLES)
    text = _text(document, CONFIG)
    config = from_toml(text.encode(), GatewayConfig, document.name(CONFIG))
    loose = *settings.problems(config), *problems(config)
    refuse(document, ((CONFIG, reason) for reason in loose))
    servers = tuple(
        weights(document, model, number, _server(document, model, number))
        for number, model in enumerate(layout.local_models(config), 1)
    )
    ports = document.words((*_GATEWAY, "ports"))
    port = re.match(r"([1-9][0-9]{0,4}):", ports[0]) if ports else None
    return NodePlan(image, config, text, servers, min(int(port[1]), 65535) if port else 443)


def weights_step(number: int) -> Place:
    return "services", f"weights-{number}", "command"


def argument(document: Document, command: Place, flag: str) -> str:
    return dict(pairwise(document.words(command))).get(flag, "")


def backend_parallel(document: Document, server: Server) -> int | None:
    """Returns how many prompts a backend's compose file has its server run at once, if it says."""
    patterns, services = PROFILES[server].tuning, entries(document.get(("services",)))
    found = (parallel_of(_tuning(document, ("services", name), patterns)) for name, _ in services)
    return next(filter(None, found), None)


def _server(document: Document, model: ModelConfig, number: int) -> LocalServer:
    service, step = ("services", f"model-{number}"), weights_step(number)
    server = LocalServer(_text(document, (*service, "image")))
    if model.server == "vllm":
        files = argument(document, step, "--files")
        if not files or digest(files.encode()) != model.weights_sha256:
            reason = "the SHA-256 of --files must be the model's weights_sha256"
            raise document.refusal(step, reason)
        server = replace(server, weights_files=files)
    return replace(server, tuning=_tuning(document, service, PROFILES[model.server].tuning))


def _tuning(document: Document, service: Place, patterns: Options) -> Options:
    tuning = {}
    offered = list(pairwise([*document.words((*service, "command")), ""]))
    if isinstance(environment := document.get((*service, "environment")), dict):
        offered += [(name, str(value)) for name, value in environment.items()]
    offered += [word.partition("=")[::2] for word in document.words((*service, "entrypoint"))]
    for option, following in offered:
        value = following if patterns.get(option) else None
        if allows(patterns, option, value):
            tuning[option] = value
    return tuning


def _text(document: Document, place: Place) -> str:
    if not isinstance(value := document.get(place), str):
        reason = "is missing or not text; `underseal-publisher compose` writes a node's file"
        raise document.refusal(place, reason)
    return value
