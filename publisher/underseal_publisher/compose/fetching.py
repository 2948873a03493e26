"""Weights on an ordinary volume: the step that fetches and checks them, and the wait for it."""

from underseal_core.protocol.gateway_config import ModelConfig
from underseal_publisher.compose import layout
from underseal_publisher.compose.layout import LocalServer, NodePlan, Tree
from underseal_publisher.compose.servers import PROFILES, WEIGHTS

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
    if model.server == "ollama":
        command += ["--name", model.name]
    if model.server == "vllm":
        command += ["--files", server.weights_files or ""]
    return [*command, "--mark-boot"]
