"""Writes and reads `app-compose.json`. All of it follows from the compose text that it holds."""

import re

import yaml
from yaml.emitter import ScalarAnalysis

from underseal_core.errors import ConfigError
from underseal_core.node_file.common import reasons
from underseal_core.node_file.common.compare import differences, refuse
from underseal_core.node_file.common.layout import NodePlan, Tree
from underseal_core.node_file.common.yaml_source import Document, Place
from underseal_core.node_file.dstack import node
from underseal_core.node_file.dstack.json_source import (
    REWRITE_HINT,
    JsonDocument,
    dump,
    first_difference,
)

_TEXT = "docker_compose_file"
_KEPT_DISK = "a disk key that outlives a boot lets earlier software leave code on the disk"
_SCRIPT = "a script runs as root, outside the containers"
_GATEWAY = "it would join the VM to dstack's own gateway"
_BOOT = "clients require the exact events of a boot, and this changes them"
_WHY = {
    "manifest_version": "older images would ignore the requirements",
    "runner": "only Docker Compose runs the text that was checked",
    **dict.fromkeys(("key_provider", "key_provider_id", "kms_enabled"), _KEPT_DISK),
    **dict.fromkeys(("local_key_provider_enabled", "unsafe_allow_disk_migration"), _KEPT_DISK),
    **dict.fromkeys(("init_script", "pre_launch_script", "bash_script"), _SCRIPT),
    **dict.fromkeys(("gateway_enabled", "tproxy_enabled", "features", "port_policy"), _GATEWAY),
    **dict.fromkeys(("no_instance_id", "event_log_version"), _BOOT),
    "allowed_envs": "the values of variables are not measured",
    "public_logs": "anyone could read the containers' logs",
    "public_sysinfo": "anyone could watch the load, and so see when a prompt is answered",
    "public_tcbinfo": "a node shows nothing but its gateway's evidence",
    "secure_time": "the host would set the clock",
    "storage_fs": "only ZFS notices when the host changes a block",
    "storage_discard": "the host would see which blocks are free",
    "swap_size": "prompts would reach the disk",
    "platforms": "a release is measured for TDX alone",
    "ephemeral_data_disk": "without it the VM fails at its second boot",
    "gpu_policy": "clients require the default policy, which is the strictest",
    "verity_volumes": "the VM mounts the volumes of the compose text's weights, and no others",
}


def write(plan: NodePlan) -> bytes:
    return dump(_document(plan, _spelled(node.build(plan))))


def read(data: bytes, source: str) -> NodePlan:
    """Takes one spelling alone: a comment could show a reader another image than the VM runs."""
    plan, text = _checked(document := JsonDocument(data, source))
    document.require_canonical()
    if number := first_difference(_unquoted(document.root[_TEXT]), _unquoted(text)):
        raise ConfigError(
            f"{source}: {_TEXT}:{number}: not allowed: a comment, or other spacing or quotes than "
            f"`compose` writes, could mislead a reader\n{REWRITE_HINT}"
        )
    return plan


def rewrite(data: bytes, source: str) -> bytes:
    _, text = _checked(document := JsonDocument(data, source))
    return dump(document.root | {_TEXT: text})


def _spelled(root: Tree) -> str:
    return yaml.dump(root, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def _unquoted(text: str) -> bytes:
    """Drops the quotes around values. They hide nothing, and a template's blanks have them."""
    return re.sub(r"(?m)^( *(?:- )?(?:[\w.-]+: )?)'(.*)'$", r"\1\2", text).encode()


def _document(plan: NodePlan, text: str) -> Tree:
    """Spells out each default that matters, so that a later image cannot change it."""
    roots = dict.fromkeys(server.verity_root for server in plan.servers)
    return {
        "manifest_version": "3",
        "name": "underseal",
        "runner": "docker-compose",
        "key_provider": "none",
        "kms_enabled": False,
        "local_key_provider_enabled": False,
        "gateway_enabled": False,
        "allowed_envs": [],
        "no_instance_id": True,
        "public_logs": False,
        "public_sysinfo": False,
        "public_tcbinfo": False,
        "secure_time": True,
        "storage_fs": "zfs",
        "storage_discard": False,
        "swap_size": 0,
        "requirements": {"platforms": ["dstack-tdx"], "ephemeral_data_disk": True},
        "verity_volumes": [
            {"source": f"{root}.img", "verity_root": root, "target": node.MOUNTED + root}
            for root in roots
        ],
        _TEXT: text,
    }


def _checked(document: JsonDocument) -> tuple[NodePlan, str]:
    """Returns the plan, and the compose text as `write` would spell it."""
    if not isinstance(text := document.root.get(_TEXT), str):
        reason = "is missing or not text; `underseal-publisher compose` writes a node's file"
        raise document.refusal((_TEXT,), reason)
    # Compose gets the text from `jq -r`, which adds a line break.
    compose = Document(f"{text}\n".encode(errors="surrogatepass"), f"{document.source}: {_TEXT}")
    plan = node.checked(compose)
    refuse(document, differences(document.root, _document(plan, text), (), _why))
    return plan, _spelled(compose.root)


def _why(place: Place) -> str:
    return next((_WHY[str(key)] for key in place if key in _WHY), reasons.UNKNOWN)


class _Dumper(yaml.SafeDumper):
    """Writes only the part of YAML that `Document` reads."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def analyze_scalar(self, scalar: str) -> ScalarAnalysis:
        # PyYAML would use escapes for a line that ends with a space.
        analysis: ScalarAnalysis = super().analyze_scalar(scalar)
        analysis.allow_block = scalar.replace("\n", "").isprintable()
        return analysis

    def text(self, value: str) -> yaml.Node:
        # PyYAML quotes `no` and `null` by itself, but takes `1e3` for text.
        word = re.fullmatch(r"(--)?[A-Za-z/][\w./:@-]*", value)
        style = "|" if "\n" in value else None if word else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", value, style)


_Dumper.add_representer(str, _Dumper.text)
