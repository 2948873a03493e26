"""The one description of a node's compose file.

The generator writes it out, and the release check compares a file with it. So the allow-list
is this module: a `Plan` holds all that an operator may choose, and the rest is fixed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from underseal_core import gateway_config as names
from underseal_core.gateway_config import GatewayConfig, ModelConfig
from underseal_publisher.compose.servers import PORT, PROFILES, WEIGHTS

GATEWAY_PORT = 8443
LISTEN = f"0.0.0.0:{GATEWAY_PORT}"
SPENT_STORE = "/var/lib/underseal/spent.sqlite"
MAX_LOCAL_MODELS = 16
_NOBODY = "65532:65532"


@dataclass(frozen=True)
class LocalServer:
    image: str
    weights_url: str
    weights_files: str | None = None  # vLLM only: the listing whose digest is weights_sha256.
    tuning: Mapping[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    gateway_image: str
    config: GatewayConfig
    config_text: str
    servers: tuple[LocalServer, ...]  # One for each of the local models, in their order.
    port: int = 443


def local_models(config: GatewayConfig) -> list[ModelConfig]:
    return [model for model in config.models if not model.remote]


def api_url(number: int) -> str:
    """An address and never a name: the host answers DNS, and could lead a name out of the VM."""
    return f"http://{_address(number, 3)}:{PORT}"


def _address(number: int, host: int) -> str:
    return f"10.213.{number}.{host}"


def _volume(model: ModelConfig, number: int) -> str:
    """New weights get a new volume, since the fetch step refuses to find other files in it."""
    return f"weights-{number}-{model.weights_sha256}"


def layout(plan: Plan) -> dict[str, Any]:
    gateway = _gateway(plan)
    services = {"gateway": gateway}
    networks: dict[str, Any] = {"outside": {}}
    volumes: dict[str, Any] = {}
    for number, (model, server) in enumerate(
        zip(local_models(plan.config), plan.servers, strict=True), 1
    ):
        name, weights = f"model-{number}", f"weights-{number}"
        services[weights] = _fetcher(plan, model, server, number)
        services[name] = _server(plan, model, server, number)
        subnet = f"{_address(number, 0)}/29"
        networks[name] = {"internal": True, "ipam": {"config": [{"subnet": subnet}]}}
        volumes[_volume(model, number)] = {}
        gateway["networks"][name] = {"ipv4_address": _address(number, 2)}
        gateway.setdefault("depends_on", {})[name] = {"condition": "service_started"}
    if plan.config.tokens and plan.config.tokens.sqlite:
        gateway.setdefault("volumes", []).append(f"spent:{SPENT_STORE.rpartition('/')[0]}")
        volumes["spent"] = {}
    root = {"name": "underseal", "services": services, "networks": networks}
    return root | {"volumes": volumes} if volumes else root


def _confined(image: str, user: str) -> dict[str, Any]:
    return {
        "image": image,
        "user": user,
        "read_only": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "ulimits": {"core": 0},
        # With `always`, Docker would start a model at boot before its weights are checked.
        "restart": "on-failure",
    }


def _gateway(plan: Plan) -> dict[str, Any]:
    config = plan.config
    # The quote devices belong to root. It keeps no capability.
    service = _confined(plan.gateway_image, "0:0")
    if config.hardware.provider == "tdx-guest":
        service["devices"] = ["/dev/tdx_guest:/dev/tdx_guest"]
        # Docker's default profile refuses vsock, and a profile of ours would be an unmeasured file.
        service["security_opt"].append("seccomp=unconfined")
    elif config.hardware.provider == "sev-guest":
        service["devices"] = ["/dev/sev-guest:/dev/sev-guest"]
    else:
        service["volumes"] = ["/sys/kernel/config:/sys/kernel/config"]
    unmeasured = [names.ENV_TLS_CERTIFICATE, names.ENV_TLS_KEY, names.ENV_RELAY_CREDENTIAL]
    if any(model.remote for model in config.models):
        unmeasured.append(names.ENV_BACKEND_API_KEY)
    if config.tokens and not config.tokens.sqlite:
        unmeasured.append(names.ENV_SPENT_STORE)
    # Compose cannot put an inline `configs` entry into a container whose root is read-only.
    environment = {name: f"${{{name}}}" for name in unmeasured} | {
        names.ENV_CONFIG: plan.config_text
    }
    return service | {
        "stop_grace_period": "30s",  # It drains for 25.
        "ports": [f"{plan.port}:{GATEWAY_PORT}"],
        "networks": {"outside": {}},
        "environment": environment,
    }


def _fetcher(plan: Plan, model: ModelConfig, server: LocalServer, number: int) -> dict[str, Any]:
    command = ["fetch-weights", "--server", model.server, "--url", server.weights_url]
    command += ["--sha256", model.weights_sha256, "--into", WEIGHTS]
    if model.server == "ollama":
        command += ["--name", model.name]
    if model.server == "vllm":
        command += ["--files", server.weights_files or ""]
    return _confined(plan.gateway_image, _NOBODY) | {
        "restart": "no",
        "command": command,
        "networks": {"outside": {}},
        "volumes": [f"{_volume(model, number)}:{WEIGHTS}"],
    }


def _server(plan: Plan, model: ModelConfig, server: LocalServer, number: int) -> dict[str, Any]:
    profile = PROFILES[model.server]
    command = [word.format(name=model.name) for word in profile.command.split()]
    environment = {"HOME": "/tmp", **profile.environment}
    for option, value in server.tuning.items():
        if option.startswith("--"):
            command += [option] if value is None else [option, value]
        else:
            environment[option] = value or ""
    service = _confined(server.image, _NOBODY) | {
        "command": command,
        "environment": environment,
        "depends_on": {f"weights-{number}": {"condition": "service_completed_successfully"}},
        "logging": {"driver": "none"},
        "networks": {f"model-{number}": {"ipv4_address": _address(number, 3)}},
        # Docker before 26 forwards the DNS queries of an internal network (CVE-2024-29018).
        "dns": ["127.0.0.1"],
        "volumes": [f"{_volume(model, number)}:{WEIGHTS}:ro"],
        "tmpfs": ["/tmp:exec"],  # Memory only. GPU kernels are compiled and loaded there.
    }
    if model.server == "vllm":
        service["shm_size"] = "8g"  # Its workers talk through shared memory.
    if plan.config.hardware.gpu:
        gpus = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
    else:
        # CUDA images ask for every GPU, and get them unattested if NVIDIA's runtime is the default.
        environment["NVIDIA_VISIBLE_DEVICES"] = "void"
    return service
