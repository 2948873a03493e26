"""The files that a sandbox's machines are measured to run, and the registry of their images.

They are real files from the publisher's generator, so that a monitor or an audit can check them.
No container starts from one: the sandbox runs the gateway itself.
"""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

import msgspec

from underseal_core.attestation.types import Policy
from underseal_core.node_file.common import layout
from underseal_core.node_file.common.layout import LocalServer, NodePlan
from underseal_core.node_file.common.platform import Provider
from underseal_core.node_file.dstack import registry as dstack_registry
from underseal_core.node_file.release import containers_of
from underseal_core.node_file.secretvm import fetching, node, stable_yaml
from underseal_core.node_file.secretvm.backend import IDLE
from underseal_core.protocol.gateway_config import GatewayConfig, LogConfig, ModelConfig
from underseal_core.protocol.manifest import Server
from underseal_core.schema import digest, to_json
from underseal_core.workload.secretvm.images import TdxImage
from underseal_publisher.compose.generate import generate, node_config, with_slots
from underseal_sandbox.hardware import image
from underseal_sandbox.hardware.dstack import dstack_image
from underseal_sandbox.plan import SandboxOptions


def container(name: str) -> str:
    """Names a container image that does not exist."""
    return f"sandbox.underseal.invalid/{name}@sha256:{digest(name.encode())}"


def weights_files(model: str) -> str:
    """Lists a model's files. The sandbox never sees weights, so a digest stands for the name."""
    return f"{digest(model.encode())}  model.safetensors\n"


def provider(options: SandboxOptions) -> Provider:
    if options.workload == "dstack":
        return "dstack"
    return "tdx-guest" if options.platform == "tdx" else "sev-guest"


def node_file(config: GatewayConfig, given: NodePlan | None, gateway: str | None = None) -> bytes:
    """Writes a node's file, with the containers of `given` if an operator gave a file."""
    models, number = [], 0
    for model in config.models:
        if not model.remote:
            model = msgspec.structs.replace(model, api_url=layout.api_url(number := number + 1))
        models.append(model)
    config = msgspec.structs.replace(config, listen=layout.LISTEN, models=tuple(models))
    plan = given or _plan(config)
    return generate(gateway or plan.gateway_image, config, plan.servers, plan.port, plan.gpu_count)


def containers(config: GatewayConfig, given: NodePlan | None) -> tuple[str, ...]:
    return containers_of(given or _plan(config))


@cache
def backend_file(servers: tuple[Server, ...], build: str = "server") -> bytes:
    """Writes a backend that runs each server as a node does, on weights that its image holds."""
    models = [ModelConfig("model:tag", layout.api_url(1), digest(b""), each) for each in servers]
    config = node_config("tdx-guest", True, LogConfig("https://log.invalid", ""), models, Policy())
    plan = _plan(config)
    plan = replace(plan, servers=tuple(replace(s, image=container(build)) for s in plan.servers))
    plan = replace(plan, servers=tuple(map(with_slots, models, plan.servers)))
    services = {}
    for name, service in node.build(plan)["services"].items():
        if name.startswith("model-"):
            words = service["entrypoint"]
            start = words.index(fetching.WAITING[0])
            del words[start : start + len(fetching.WAITING)]
            del service["depends_on"], service["networks"], service["volumes"]
            services[name] = service
    services[IDLE] = {
        "image": container(build),
        "entrypoint": [*node.ENV, "/bin/sleep", "infinity"],
        "network_mode": "none",
        "healthcheck": dict(node.NO_HEALTHCHECK),
        "environment": node.LOADER | node.WITHOUT_GPU,
        "env_file": [node.ENV_FILE],
    }
    return stable_yaml.dump({"services": services})


def registry(options: SandboxOptions) -> bytes:
    """Writes the simulated images, with and without a GPU, in their platform's own format."""
    if options.workload == "dstack":
        return dstack_registry.dump(dstack_image(gpu=gpu) for gpu in (False, True))
    rows = [image(options.platform, gpu=gpu) for gpu in (False, True)]
    if options.platform == "snp":
        return to_json([msgspec.structs.asdict(row) for row in rows])
    return _csv(TdxImage.__struct_fields__, map(msgspec.structs.astuple, rows))


def _plan(config: GatewayConfig) -> NodePlan:
    servers = tuple(map(_server, layout.local_models(config)))
    return NodePlan(container("gateway"), config, "", servers)


def _server(model: ModelConfig) -> LocalServer:
    url = "https://sandbox.underseal.invalid/weights"
    url += "/manifests/latest" if model.server == "ollama" else ""
    files = weights_files(model.name) if model.server == "vllm" else None
    return LocalServer(container("server"), url, files, verity_root=model.weights_sha256)


def _csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([header, *rows])
    return text.getvalue().encode()
