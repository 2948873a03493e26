"""Weights on an ordinary volume: the step that fetches and checks them, and the wait for it."""

import re
from dataclasses import replace
from urllib.parse import urlsplit

from underseal_core.node_file.common import choices, layout
from underseal_core.node_file.common.layout import LocalServer, NodePlan, Tree
from underseal_core.node_file.common.servers import PROFILES, WEIGHTS
from underseal_core.node_file.common.yaml_source import Document
from underseal_core.protocol.gateway_config import ModelConfig
from underseal_core.urls import require_https

# After a reset Docker starts containers by itself and ignores `depends_on`. So a server waits for
# the file that `fetch-weights --mark-boot` leaves, whose name no earlier boot could have known.
WAIT = f"""\
read boot </proc/sys/kernel/random/boot_id || exit
until [ -e {WEIGHTS}/.checked-$$boot ]; do sleep 1; done
exec "$$@"
"""
WAITING = ("/bin/sh", "-c", WAIT, "sh")  # The server's own program follows.


def add(root: Tree, plan: NodePlan) -> None:
    """Gives each model server its weights, by a service `weights-N`."""
    for number, model, server in layout.numbered(plan):
        # New weights get a new volume, since the fetch step refuses to find other files in it.
        name = f"weights-{number}"
        volume = f"{name}-{model.weights_sha256}"
        volume += f"-{model.projector_sha256}" if model.projector_sha256 else ""
        root.setdefault("volumes", {})[volume] = {}
        root["services"][name] = layout.confined(plan.gateway_image, layout.NOBODY, "no") | {
            "command": _command(model, server),
            "networks": {"outside": {}},
            "volumes": [f"{volume}:{WEIGHTS}"],
        }
        root["services"][f"model-{number}"] |= {
            "volumes": [f"{volume}:{WEIGHTS}:ro"],
            "depends_on": {name: {"condition": "service_completed_successfully"}},
            "entrypoint": [*WAITING, *PROFILES[model.server].program],
        }


def _command(model: ModelConfig, server: LocalServer) -> list[str]:
    command = ["fetch-weights", "--server", model.server, "--url", server.weights_url]
    command += ["--sha256", model.weights_sha256, "--into", WEIGHTS]
    command += ["--projector-url", server.projector_url] if model.projector_sha256 else []
    return [*command, *layout.weights_arguments(model, server), "--mark-boot"]


def read(document: Document, model: ModelConfig, number: int, server: LocalServer) -> LocalServer:
    """Reads the address of a model's weights from its fetch step."""
    step = choices.weights_step(number)
    url = choices.argument(document, step, "--url")
    projector_url = choices.argument(document, step, "--projector-url")
    try:
        require_https(url, "--url")
        if model.projector_sha256:
            require_https(projector_url, "--projector-url")
    except ValueError as error:
        raise document.refusal(step, str(error)) from None
    if model.server == "ollama" and not re.search(r"/manifests/[^/]+\Z", urlsplit(url).path):
        raise document.refusal(step, "--url of an Ollama model must end in /manifests/TAG")
    return replace(server, weights_url=url, projector_url=projector_url)
