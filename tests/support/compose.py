"""Compose files that the release check accepts, and a registry to release them on."""

import hashlib
import random
import re

from underseal_core.node_file.check import plan_of
from underseal_core.node_file.common import layout
from underseal_core.node_file.common.yaml_source import Document
from underseal_core.node_file.secretvm import stable_yaml
from underseal_core.protocol.gateway_config import (
    GatewayConfig,
    HardwareConfig,
    LogConfig,
    ModelConfig,
)
from underseal_core.protocol.manifest import Backend
from underseal_core.workload.dstack.images import DstackImage
from underseal_core.workload.secretvm.images import SnpImage, TdxImage
from underseal_publisher.compose.generate import generate


def digest(text, algorithm="sha256"):
    return hashlib.new(algorithm, text.encode()).hexdigest()


COMMIT = digest("commit", "sha1")
GATEWAY_IMAGE = f"registry.example/underseal-gateway@sha256:{digest('gateway')}"
SERVER_IMAGE = f"registry.example/server@sha256:{digest('server')}"
VERITY_ROOT = digest("volume")
LOG_KEY = "log.example+00000000+AQ=="
FILES = f"{digest('config')}  config.json\n{digest('tensors')}  model.safetensors\n"


def tdx_image(vm_type="prod", version="v0.0.34", template="small"):
    registers = (digest(f"{n} {version} {template}", "sha384") for n in range(4))
    return TdxImage(template, vm_type, version, *registers, digest(vm_type + version))


def snp_image(vm_type="prod", version="v0.0.34"):
    hashes = (digest(f"{n} {vm_type} {version}") for n in range(3))
    return SnpImage(vm_type, version, *hashes, digest("ovmf", "sha384"), 0x80FC00, 0x80B004, ())


REGISTRY = (
    tdx_image(),
    tdx_image("dev"),
    tdx_image("prod-gcp"),
    tdx_image("dev-gcp"),
    *(snp_image(kind) for kind in ("prod", "dev", "gpu_prod", "gpu_dev")),
)


def dstack_row(version="0.6.6", shape="small"):
    registers = (digest(f"{n} {version} {shape}", "sha384") for n in range(4))
    return DstackImage(version, digest(version), shape, *registers)


def _hardware(provider, gpu):
    return HardwareConfig(
        provider, None if provider == "dstack" else "https://172.17.0.1:29343", gpu
    )


def node_compose(
    name="smol:135m", server="llama.cpp", provider="tdx-guest", gpu=False, tokens=None, more=()
):
    """A node with one local model, and then the models in `more`."""
    files = FILES if server == "vllm" else None
    model = ModelConfig(name, layout.api_url(1), digest(files or "weights"), server)
    config = GatewayConfig(
        version=1,
        listen=layout.LISTEN,
        hardware=_hardware(provider, gpu),
        log=LogConfig("https://log.example", LOG_KEY),
        models=(model, *more),
        tokens=tokens,
    )
    url = "https://models.example/smol" + ("/manifests/135m" if server == "ollama" else "")
    local = layout.LocalServer(SERVER_IMAGE, url, files, verity_root=VERITY_ROOT)
    return generate(GATEWAY_IMAGE, config, [local] * len(layout.local_models(config)))


def awkward_nodes(count, provider="tdx-guest"):
    """Seeded nodes whose names, addresses and files tempt a dumper to quote or fold."""
    chance = random.Random(1)
    names = "no", "on", "null", "true", "1", "1.5", "1e3", "0x1F", "007", "12:30", "a:", "a/b:c"
    ends = "", "'", '"', "{a}", "a:b", "*", "%20&b=[c]", "x" * 40, "y" * 300
    files = "a", "config.json", "my long file name " * 6, 'it\'s #1: "x"', "é😀" * 9, "a\\b "
    for _ in range(count):
        server = chance.choice(["llama.cpp", "vllm"])
        name = chance.choice([*names, "m" * chance.randint(50, 200)])
        listed = sorted({"model.safetensors", *chance.sample(files, 2)})
        listing = "".join(f"{digest(file)}  {file}\n" for file in listed)
        weights = chance.choice(["0" * 64, "1e" + "5" * 62, digest(name)])
        model = ModelConfig(
            name, layout.api_url(1), digest(listing) if server == "vllm" else weights, server
        )
        url = f"https://a.example/{chance.choice(ends)}{chance.choice(ends)}"
        hardware = _hardware(provider, chance.random() < 0.5)
        config = GatewayConfig(1, layout.LISTEN, hardware, LogConfig(url, LOG_KEY), (model,))
        local = layout.LocalServer(
            SERVER_IMAGE, url, listing if server == "vllm" else None, verity_root=weights
        )
        port = chance.choice([22, 443, 65535])
        yield generate(GATEWAY_IMAGE, config, [local], port, chance.randint(1, 8))


def read(compose):
    """As Compose reads it. PyYAML would take `no` for false."""
    return Document(compose, "file").root


def backend_compose(server="llama.cpp", gpu=True):
    """A backend that runs its server as a node does, on weights that its image holds."""
    service = read(node_compose(server=server, gpu=gpu))["services"]["model-1"]
    for key in ("depends_on", "networks", "volumes"):
        del service[key]
    start = service["entrypoint"].index("/bin/sh")
    del service["entrypoint"][start : start + 4]
    return stable_yaml.dump({"services": {"model": service, "idle": idle_service(service)}})


def idle_service(server):
    """The service that a backend keeps attached, shielded as its server is."""
    loader = {name: value for name, value in server["environment"].items() if "NVIDIA" not in name}
    return {
        "image": server["image"],
        "entrypoint": ["/usr/bin/env", "-i", "/bin/sleep", "infinity"],
        "network_mode": "none",
        "healthcheck": {"disable": True},
        "environment": loader | {"NVIDIA_VISIBLE_DEVICES": "void"},
        "env_file": list(server["env_file"]),
    }


def plan_with_backend(compose, *servers, gpu=True):
    backend = Backend(hashlib.sha256(compose).hexdigest(), (tdx_image(),), gpu)
    more = [
        ModelConfig(server, "https://far.example", digest("far"), server, ("tee",), (), backend)
        for server in servers
    ]
    return plan_of(node_compose(more=more), "node.yaml")


def filled(template):
    """A file of compose/node with values for its blanks."""
    row, files = tdx_image(), FILES.splitlines()[0]
    values = {name.upper(): getattr(row, name) for name in row.__struct_fields__} | {
        "TEMPLATE": row.template_name,
        "VERSION": row.artifacts_ver,
        "GATEWAY_IMAGE": GATEWAY_IMAGE,
        "SERVER_IMAGE": SERVER_IMAGE,
        "MODEL": "smol:135m",
        "WEIGHTS_URL": "models.example/smol",
        "TAG": "135m",
        "WEIGHTS_FILES": files,
        "WEIGHTS_SHA256": digest(f"{files}\n"),
        "LOG_URL": "log.example",
        "LOG_KEY": LOG_KEY,
        "BACKEND_HOST": "backend.example:21434",
        "BACKEND_COMPOSE_SHA256": digest("backend"),
        "VERITY_ROOT": VERITY_ROOT,
        "BLANK": "blank",
    }
    return re.sub(r"\b_([A-Z0-9_]+)_\b", lambda m: values[m[1]], template.read_text()).encode()
