"""Writes and reads the compose file that SecretVM measures."""

from dataclasses import replace

from underseal_core.errors import ConfigError
from underseal_core.node_file.common import choices, reasons
from underseal_core.node_file.common.compare import differences, hazards, refuse
from underseal_core.node_file.common.layout import NodePlan
from underseal_core.node_file.common.yaml_source import Document, Place
from underseal_core.node_file.secretvm import fetching, first_layout, node, stable_yaml
from underseal_core.protocol.gateway_config import UNMEASURED


def write(plan: NodePlan) -> bytes:
    kept = replace(plan, config_text=node.CONFIG_HEADER + plan.config_text)
    return stable_yaml.dump(node.build(kept))


def read(compose: bytes, source: str) -> NodePlan:
    return _checked(Document(compose, source))


def read_new(compose: bytes, source: str) -> NodePlan:
    """Reads a file that has the present layout, in bytes that the platform keeps."""
    document = Document(compose, source)
    if (plan := _checked(document)).outdated:
        raise ConfigError(
            f"{source}: SecretVM would rewrite this file, which has an earlier version's layout\n"
            "hint: write it again with `underseal-publisher compose`"
        )
    stable_yaml.require_stable(compose, document)
    return plan


def rewrite(compose: bytes, source: str) -> bytes:
    _checked(document := Document(compose, source))
    return stable_yaml.dump(document.root)


def _checked(document: Document) -> NodePlan:
    refuse(document, hazards(document.root, _variable))
    plan = replace(
        choices.plan(document, node.problems, fetching.read),
        gpu_count=node.gpu_count(document.words(("services", "model-1", "devices"))),
        outdated=first_layout.is_first(document.root),
    )
    wanted = first_layout.build(plan) if plan.outdated else node.build(plan)
    refuse(document, differences(document.root, wanted, ()))
    return plan


def _variable(place: Place, text: str, variable: str) -> str | None:
    secret = place[:-1] == choices.CONFIG[:-1] and place[-1] in UNMEASURED
    if text == fetching.WAIT or (secret and text == f"${{{place[-1]}}}"):
        return None
    return (
        f"{reasons.variable(variable)} Only the gateway takes any, as NAME: ${{NAME}}, "
        f"and only {', '.join(sorted(UNMEASURED))}"
    )
