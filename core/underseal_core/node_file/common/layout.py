"""What a node's compose file holds on any platform.

A platform's module completes it. The generator writes the result out, and the release check
compares a file with it. A `NodePlan` holds all that an operator may choose; the rest is fixed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from underseal_core.errors import ConfigError
from underseal_core.node_file.common.servers import PORT, PROFILES, WEIGHTS, Options, is_flag
from underseal_core.protocol.gateway_config import ENV_CONFIG, GatewayConfig, ModelConfig

Tree = dict[str, Any]

GATEWAY_PORT = 8443
LISTEN = f"0.0.0.0:{GATEWAY_PORT}"
SPENT_STORE = "/var/lib/underseal/spent.sqlite"
MAX_LOCAL_MODELS = 16
MAX_GPUS = 8
# llama.cpp and Ollama tokenise a word, and parse an answer, by recursion. With the usual stack of
# 8 MiB, one user could end them. A thread takes this memory only as it uses it.
STACK = 900 << 20  # A letter takes about 400 bytes, and a level of an answer 4 KiB.
NOBODY = "65532:65532"
# `docker compose up` copies a container's output to its own, whatever the logging driver.
SILENT: Tree = {"attach": False, "logging": {"driver": "none"}}


@dataclass(frozen=True)
class LocalServer:
    image: str
    weights_url: str = ""  # Where a SecretVM fetches the weights.
    weights_files: str | None = None  # vLLM only: the listing whose digest is weights_sha256.
    tuning: Options = field(default_factory=dict)
    verity_root: str = ""  # Of the volume on which dstack mounts them.
    projector_url: str = ""


@dataclass(frozen=True)
class NodePlan:
    gateway_image: str
    config: GatewayConfig
    config_text: str
    servers: tuple[LocalServer, ...]  # One for each of the local models, in their order.
    port: int = 443
    gpu_count: int = 1  # It counts only on SecretVM, with hardware.gpu.
    outdated: bool = False  # Whether the file has the first layout, which only old logs hold.


def local_models(config: GatewayConfig) -> list[ModelConfig]:
    return [model for model in config.models if not model.remote]


def numbered(plan: NodePlan) -> Iterator[tuple[int, ModelConfig, LocalServer]]:
    """Each local model, with the number in the name of its service."""
    pairs = zip(local_models(plan.config), plan.servers, strict=True)
    return ((number, model, server) for number, (model, server) in enumerate(pairs, 1))


def api_url(number: int) -> str:
    """Returns a local server's address. A name would let the host's DNS lead out of the VM."""
    return f"http://{_address(number, 3)}:{PORT}"


def _address(number: int, host: int) -> str:
    return f"10.213.{number}.{host}"


def node(plan: NodePlan) -> Tree:
    """Builds the gateway and the model servers, as yet with no quote device, secrets or weights."""
    gateway = _gateway(plan)
    root: Tree = {
        "name": "underseal",
        "services": {"gateway": gateway},
        "networks": {"outside": {}},
    }
    for number, model, server in numbered(plan):
        name = f"model-{number}"
        root["services"][name] = _server(plan, model, server, number)
        root["networks"][name] = {
            "internal": True,
            # Or the VM has an address there, by which the model reaches all that listens on it.
            "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"},
            "ipam": {"config": [{"subnet": f"{_address(number, 0)}/29"}]},
        }
        gateway["networks"][name] = {"ipv4_address": _address(number, 2)}
        gateway.setdefault("depends_on", {})[name] = {"condition": "service_started"}
    if plan.config.tokens and plan.config.tokens.sqlite:
        gateway["volumes"] = [f"spent:{SPENT_STORE.rpartition('/')[0]}"]
        root["volumes"] = {"spent": {}}
    return root


def confined(image: str, user: str, restart: str) -> Tree:
    return {
        "image": image,
        "user": user,
        "read_only": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "ulimits": {"core": 0},
        "restart": restart,
    }


def weights_arguments(model: ModelConfig, server: LocalServer) -> list[str]:
    """What the step that checks a model's weights needs to know beyond their digest."""
    if model.server == "ollama":
        return ["--name", model.name]
    if model.projector_sha256:
        return ["--projector-sha256", model.projector_sha256]
    return ["--files", server.weights_files or ""] if model.server == "vllm" else []


def options_for(model: ModelConfig) -> Options:
    """Returns the options that a local model's server must have."""
    options = dict(PROFILES[model.server].required)
    if model.projector_sha256:
        options["--mmproj"] = f"{WEIGHTS}/mmproj.gguf"
    if model.server == "vllm" and model.published().keeps_cache:
        # The gateway's salts keep the prompts apart: one for each lease, or else for each request.
        del options["--no-enable-prefix-caching"]
        options["--enable-prefix-caching"] = None
    return options


def require_reranker(model: ModelConfig) -> None:
    """The gateway goes by this ability to refuse the routes on which a reranker leaks memory."""
    if "rerank" not in (model.abilities or ()):
        raise ConfigError(
            f"model {model.name} runs with --reranking, so it needs the ability rerank"
        )


def _gateway(plan: NodePlan) -> Tree:
    # The quote devices and sockets belong to root. It keeps no capability.
    return confined(plan.gateway_image, "0:0", "on-failure") | {
        "stop_grace_period": "630s",  # It drains for 600, and then for 25.
        "ports": [f"{plan.port}:{GATEWAY_PORT}"],
        "networks": {"outside": {}},
        # Compose cannot put an inline `configs` entry into a container whose root is read-only.
        "environment": {ENV_CONFIG: plan.config_text},
    }


def _server(plan: NodePlan, model: ModelConfig, server: LocalServer, number: int) -> Tree:
    profile = PROFILES[model.server]
    if "--reranking" in server.tuning and not plan.outdated:
        require_reranker(model)
    command = [profile.operand[0]] if profile.operand else []
    environment = {"HOME": "/tmp"}
    for option, value in {**profile.node, **options_for(model), **server.tuning}.items():
        words = [] if value is None else [value.format(name=model.name)]
        if is_flag(option):
            command += [option, *words]
        else:
            environment[option] = words[0]
    service = {
        **confined(server.image, NOBODY, "always"),  # vLLM exits with 0 when its engine dies.
        "command": command,
        "environment": environment,
        **SILENT,
        "networks": {f"model-{number}": {"ipv4_address": _address(number, 3)}},
        # Docker before 26 forwards the DNS queries of an internal network (CVE-2024-29018).
        "dns": ["127.0.0.1"],
        "tmpfs": ["/tmp:exec"],  # Memory only. GPU kernels are compiled and loaded there.
    }
    if model.server == "vllm":
        service["shm_size"] = "8g"  # Its workers talk through shared memory.
    else:
        service["ulimits"]["stack"] = STACK
    if plan.config.hardware.gpu:
        gpus = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
    else:
        # CUDA images ask for every GPU, and get them unattested if NVIDIA's runtime is the default.
        environment["NVIDIA_VISIBLE_DEVICES"] = "void"
    return service
