"""What SecretVM adds to a node's compose file.

Its deployment gives every service an `env_file` that is not measured. `environment` overrides
only the names that it lists, so each service starts through a first program that drops the rest.
"""

from collections.abc import Iterator

from underseal_core.node_file.common import layout
from underseal_core.node_file.common.layout import NodePlan, Tree
from underseal_core.node_file.common.platform import Hosting, Provider
from underseal_core.node_file.common.servers import PROFILES
from underseal_core.node_file.secretvm import fetching
from underseal_core.protocol import gateway_config
from underseal_core.protocol.gateway_config import SECRETVM_ATTEST_URL, GatewayConfig

HOSTINGS: dict[Hosting, Provider] = {
    "scrt-tdx": "tdx-guest",
    "gcp-tdx": "configfs-tsm",
    "sev-snp": "sev-guest",
}
ENV_FILE = "usr/.env"
# Of the attest server's pages that can be closed, such as /logs, only the compose file stays open.
SETTINGS_KEY, SETTINGS = "x-secretvm", {"private_mode": True, "endpoints_mask": "01000"}
# A block with a word longer than a line is left as it is, so the configuration stays readable.
CONFIG_HEADER = "#_Keep_this_long_line:_it_stops_SecretVM_from_folding_the_text_that_follows.\n"

# These act before a first program can: by them the C library loads code, or changes how it runs.
LOADER = dict.fromkeys(
    ("LD_PRELOAD", "LD_LIBRARY_PATH", "LD_AUDIT", "GLIBC_TUNABLES", "GCONV_PATH", "LOCPATH"), ""
)
# So do these, which NVIDIA's runtime reads as it makes the container.
WITH_GPU = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
WITHOUT_GPU = {"NVIDIA_VISIBLE_DEVICES": "void"}
# An image's own health check would run beside the first program, with every variable.
NO_HEALTHCHECK = {"disable": True}

ENV = ["/usr/bin/env", "-i"]
# The gateway's image has no `env`. This runs what follows `--` with the variables named before it.
_KEEP = """\
import os, sys
end = sys.argv.index("--")
kept = {name: os.environ[name] for name in sys.argv[1:end]}
os.execve(sys.argv[end + 1], sys.argv[end + 1 :], kept)
"""
PYTHON_ENV = ["/usr/bin/python3.11", "-ISc", _KEEP]
_GATEWAY = "/usr/local/bin/underseal-gateway"


def build(plan: NodePlan) -> Tree:
    """Builds a node's whole compose file."""
    root = unshielded(plan)
    models = {f"model-{number}": model for number, model, _ in layout.numbered(plan)}
    for name, service in root["services"].items():
        own = service.pop("environment", {})
        gpu = name in models and plan.config.hardware.gpu
        if name in models:
            wanted = {**PROFILES[models[name].server].image_environment, **own}
            settings = [f"{variable}={value}" for variable, value in wanted.items()]
            service["entrypoint"], own = [*ENV, *settings, *service["entrypoint"]], {}
            service["healthcheck"] = dict(NO_HEALTHCHECK)
        else:
            service["entrypoint"] = [*PYTHON_ENV, *own, "--", _GATEWAY]
        if gpu:
            service["devices"] = gpu_devices(plan.gpu_count)
        secrets = {
            variable: "" for variable in sorted(gateway_config.UNMEASURED) if variable not in own
        }
        service["environment"] = LOADER | (WITH_GPU if gpu else WITHOUT_GPU) | secrets | own
        service["env_file"] = [ENV_FILE]
    return root | {SETTINGS_KEY: dict(SETTINGS)}


def unshielded(plan: NodePlan) -> Tree:
    """Builds a node with its weights, its quote device and its secrets, but no `env_file`."""
    root = layout.node(plan)
    fetching.add(root, plan)
    gateway, provider = root["services"]["gateway"], plan.config.hardware.provider
    if provider == "tdx-guest":
        gateway["devices"] = _granted("tdx_guest")
        # Docker's default profile refuses vsock, and a profile of ours would be an unmeasured file.
        gateway["security_opt"].append("seccomp=unconfined")
    elif provider == "sev-guest":
        gateway["devices"] = _granted("sev-guest")
    else:
        gateway.setdefault("volumes", []).insert(0, "/sys/kernel/config:/sys/kernel/config")
    secrets = {name: f"${{{name}}}" for name in _secrets(plan.config)}
    gateway["environment"] = secrets | gateway["environment"]
    return root


def problems(config: GatewayConfig) -> Iterator[str]:
    """Yields each setting that a gateway's configuration must not have on this platform."""
    if config.hardware.provider not in HOSTINGS.values():
        yield (
            f'hardware.provider "{config.hardware.provider}" is not of SecretVM; for dstack, give '
            "the whole app-compose.json"
        )
    if config.hardware.attest_url not in (None, SECRETVM_ATTEST_URL):
        yield (
            f'hardware.attest_url must be "{SECRETVM_ATTEST_URL}", the attest server of this VM: '
            "another would give evidence of another machine's GPUs"
        )


def gpu_devices(count: int) -> list[str]:
    """Lists the devices of `count` GPUs. Under SecretVM's `no-cgroups`, reserving grants none."""
    gpus = (f"nvidia{number}" for number in range(count))
    return _granted("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", *gpus)


def gpu_count(devices: list[str]) -> int:
    """How many GPUs a list like that of `gpu_devices` asks for."""
    return min(max(len(devices) - len(gpu_devices(0)), 1), layout.MAX_GPUS)


def _granted(*devices: str) -> list[str]:
    return [f"/dev/{device}:/dev/{device}" for device in devices]


def _secrets(config: GatewayConfig) -> list[str]:
    secrets = [
        gateway_config.ENV_TLS_CERTIFICATE,
        gateway_config.ENV_TLS_KEY,
        gateway_config.ENV_RELAY_CREDENTIAL,
    ]
    if any(model.remote for model in config.models):
        secrets.append(gateway_config.ENV_BACKEND_API_KEY)
    if config.tokens and not config.tokens.sqlite:
        secrets.append(gateway_config.ENV_SPENT_STORE)
    return secrets
