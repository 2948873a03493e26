"""The compose text of a node on dstack.

Each boot starts from an empty disk and no variable reaches a container, so no service needs a
first program. Weights are on verity volumes, which the kernel checks whenever they are read.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from underseal_core.node_file.common import choices, layout, reasons
from underseal_core.node_file.common.compare import differences, hazards, refuse
from underseal_core.node_file.common.layout import LocalServer, NodePlan, Tree
from underseal_core.node_file.common.servers import WEIGHTS
from underseal_core.node_file.common.yaml_source import Document, Place
from underseal_core.protocol.gateway_config import (
    DSTACK_SOCKET,
    DSTACK_USER_CONFIG,
    GatewayConfig,
    ModelConfig,
)

VERITY_ROOT = re.compile(r"[0-9a-f]{64}")
MOUNTED = "/run/weights-"  # With its root, where the VM has a volume.
# The folder around this file holds the disk's key, so only the file is mounted.
_USER_CONFIG = "/dstack/.host-shared/.user-config"


def build(plan: NodePlan) -> Tree:
    root = layout.node(plan)
    services = root["services"]
    services["gateway"]["volumes"] = [
        _bound(DSTACK_SOCKET, DSTACK_SOCKET),
        _bound(_USER_CONFIG, DSTACK_USER_CONFIG),
    ]
    for number, model, server in layout.numbered(plan):
        # A root says nothing of single files, so this step ties the volume to weights_sha256.
        name, volumes = f"weights-{number}", [_bound(MOUNTED + server.verity_root, WEIGHTS)]
        command = ["check-weights", "--server", model.server, "--sha256", model.weights_sha256]
        services[name] = layout.confined(plan.gateway_image, layout.NOBODY, "no") | {
            "command": [*command, "--folder", WEIGHTS, *layout.weights_arguments(model, server)],
            "network_mode": "none",
            "volumes": volumes,
        }
        services[f"model-{number}"] |= {
            "volumes": volumes,
            "depends_on": {name: {"condition": "service_completed_successfully"}},
        }
    return root


def checked(document: Document) -> NodePlan:
    refuse(document, hazards(document.root, _variable))
    plan = choices.plan(document, _problems, _volume)
    refuse(document, differences(document.root, build(plan), ()))
    return plan


def _bound(source: str, target: str) -> Tree:
    """A read-only mount. In the short syntax, Docker would make a folder for a missing source."""
    mount = {"type": "bind", "source": source, "target": target, "read_only": True}
    return mount | {"bind": {"create_host_path": False}}


def _variable(place: Place, text: str, variable: str) -> str:
    return f"{reasons.variable(variable)} A node on dstack takes none"


def _problems(config: GatewayConfig) -> Iterator[str]:
    if config.hardware.provider != "dstack":
        yield 'hardware.provider must be "dstack"'
    if config.tokens and config.tokens.sqlite:
        yield (
            "tokens.sqlite is not allowed: dstack's disk is new at each boot, so every token "
            "could be spent again. Use --tokens valkey, and spent_store in the user-config file"
        )
    for model in config.models:
        if model.remote:
            yield f"model {model.name} is remote, and remote backends exist on SecretVM alone"


def _volume(
    document: Document, model: ModelConfig, number: int, server: LocalServer
) -> LocalServer:
    place = ("services", f"model-{number}", "volumes")
    match document.get(place):
        case [{"source": str(path)}, *_] if VERITY_ROOT.fullmatch(path.removeprefix(MOUNTED)):
            return replace(server, verity_root=path.removeprefix(MOUNTED))
    raise document.refusal(place, f"must start with a bind mount of {MOUNTED}<verity root>")
