"""The first layout of a SecretVM node. Logs keep such files for good, so monitors read them."""

from typing import Any

from underseal_core.node_file.common import layout
from underseal_core.node_file.common.layout import NodePlan, Tree
from underseal_core.node_file.common.yaml_source import entries
from underseal_core.node_file.secretvm import node


def is_first(root: Tree) -> bool:
    """Whether a file has neither of the keys that the present layout has for SecretVM."""
    services: Any = root.get("services")
    keys = {key for _, service in entries(services) for key, _ in entries(service)}
    return node.SETTINGS_KEY not in root and "env_file" not in keys


def build(plan: NodePlan) -> Tree:
    root = node.unshielded(plan)
    root["services"]["gateway"]["stop_grace_period"] = "30s"
    for number, model, _ in layout.numbered(plan):
        server = root["services"][f"model-{number}"]
        server["restart"] = "on-failure"
        del server["attach"], server["entrypoint"]
        server["environment"].pop("VLLM_XGRAMMAR_CACHE_MB", None)
        server["ulimits"].pop("stack", None)
        if model.server == "vllm":
            at = server["command"].index("--shutdown-timeout")
            del server["command"][at : at + 2]
        if model.server == "llama.cpp":
            at = server["command"].index("--slot-prompt-similarity")
            del server["command"][at : at + 2]
            server["command"].remove("--no-mmap")
        del root["networks"][f"model-{number}"]["driver_opts"]
        root["services"][f"weights-{number}"]["command"].remove("--mark-boot")
    return root
