"""The steps on each platform, and the file that the operator deploys for each.

Each changes one thing. One refused container stops a whole file, so a grant has a step to itself.
"""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from underseal_gateway.commands.first_vm import probe

PROJECT = "underseal-probe"  # Also the name of the probe's container.
LEFTOVER_PORT = 8001
UNCONFINED = "seccomp=unconfined"


class Step(StrEnum):
    START = "start"
    REBOOT = "reboot"
    UPDATE = "update"
    SECCOMP = "seccomp"
    DEVICE = "device"
    ENV = "env"


# At these, a probe that does not start is itself the finding.
MAY_NOT_START = (Step.SECCOMP, Step.DEVICE, Step.ENV)

_DEPLOY = "Update the VM to {file}, keeping its disk"
INSTRUCTIONS = {
    Step.START: "Deploy {file} on a new VM with a production image",
    Step.REBOOT: "Reboot the VM, and change nothing",
    Step.UPDATE: f"{_DEPLOY}, and reboot it unless the update does",
    Step.SECCOMP: _DEPLOY,
    Step.DEVICE: _DEPLOY,
    Step.ENV: f"{_DEPLOY}, with the variables COMPOSE_FILE=absent.yaml and {probe.CANARY}=1",
}


@dataclass(frozen=True)
class Hosting:
    provider: Any  # As in a gateway's configuration.
    grant: tuple[str, str]  # The key of a service, and the path in the VM, that give it quotes.
    without: tuple[Step, ...]

    @property
    def steps(self) -> list[Step]:
        return [step for step in Step if step not in self.without]

    @property
    def is_dstack(self) -> bool:
        return bool(self.provider == "dstack")


PLATFORMS = {
    "scrt-tdx": Hosting("tdx-guest", ("devices", "/dev/tdx_guest"), ()),
    "gcp-tdx": Hosting("configfs-tsm", ("volumes", "/sys/kernel/config"), (Step.SECCOMP,)),
    "sev-snp": Hosting("sev-guest", ("devices", "/dev/sev-guest"), (Step.SECCOMP,)),
    "dstack-tdx": Hosting("dstack", ("volumes", "/var/run/dstack.sock"), (Step.SECCOMP, Step.ENV)),
}


def deployed_at(step: Step) -> Step:
    """The step whose file the VM runs during `step`."""
    return Step.START if step is Step.REBOOT else step


def file_name(hosting: Hosting, step: Step) -> str:
    return f"{deployed_at(step)}.{'json' if hosting.is_dstack else 'yaml'}"


def file_for(hosting: Hosting, step: Step, image: str, unconfined: bool) -> bytes:
    """Makes the step's file. `unconfined` is whether Docker has allowed that in an earlier step."""
    step = deployed_at(step)
    services = {"probe": _probe(hosting, step, image, unconfined)}
    if step is Step.START:
        services["leftover"] = _service(image, "leftover", LEFTOVER_PORT) | {"restart": "always"}
    if step is Step.UPDATE:
        # Compose attaches to every container if all services opt out. A node's gateway does not.
        services["attached"] = _service(image, "attached", probe.PORT) | {"ports": []}
    root: dict[str, Any] = {"name": PROJECT, "services": services, "volumes": {"marks": {}}}
    if hosting.is_dstack:
        return json.dumps(_app_compose(_yaml(root)), indent=2).encode() + b"\n"
    if step is Step.START:  # As in a release. Later files leave the log open, to read it.
        root["x-secretvm"] = {"private_mode": True, "endpoints_mask": "01000"}
    return _yaml(root).encode()


def _probe(hosting: Hosting, step: Step, image: str, unconfined: bool) -> dict[str, Any]:
    service = _service(image, step, probe.PORT)
    service["container_name"] = PROJECT
    if step is Step.UPDATE:  # Silenced, as a release silences a model server.
        service |= {"attach": False, "logging": {"driver": "none"}}
    if step is Step.SECCOMP or (step is Step.DEVICE and unconfined):
        service["security_opt"].append(UNCONFINED)
    if step is Step.DEVICE:
        key, path = hosting.grant
        service.setdefault(key, []).append(f"{path}:{path}")
        service["command"] += ["--provider", hosting.provider]
    if step is Step.ENV:
        service["env_file"] = ["usr/.env"]
    return service


def _service(image: str, name: str, port: int) -> dict[str, Any]:
    return {
        "image": image,
        "command": ["probe", "--step", name],
        "user": "0:0",
        "read_only": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "ports": [f"{port}:{probe.PORT}"],
        "volumes": [f"marks:{probe.MARKS}"],
    }


def _app_compose(compose: str) -> dict[str, Any]:
    """The settings of a release, whose effects are what is tested."""
    off = ("kms_enabled", "local_key_provider_enabled", "gateway_enabled", "storage_discard")
    return {
        "manifest_version": "3",
        "name": PROJECT,
        "runner": "docker-compose",
        "docker_compose_file": compose,
        "key_provider": "none",
        "allowed_envs": [],
        "no_instance_id": True,
        **dict.fromkeys((*off, "public_logs", "public_sysinfo", "public_tcbinfo"), False),
        "secure_time": True,
        "storage_fs": "zfs",
        "swap_size": 0,
        "requirements": {"platforms": ["dstack-tdx"], "ephemeral_data_disk": True},
    }


def _yaml(tree: dict[str, Any], indent: str = "") -> str:
    """Writes mappings as blocks and all else as JSON, which is YAML too."""
    return "".join(
        f"{indent}{key}:\n{_yaml(value, indent + '  ')}"
        if isinstance(value, dict) and value
        else f"{indent}{key}: {json.dumps(value)}\n"
        for key, value in tree.items()
    )
