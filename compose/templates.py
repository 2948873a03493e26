"""Writes node/*: what `underseal-publisher compose` gives, with _BLANKS_ for your values."""

from collections.abc import Iterator
from pathlib import Path

from underseal_core.attestation.types import Policy
from underseal_core.node_file.common import layout
from underseal_core.node_file.common.platform import Hosting
from underseal_core.node_file.common.servers import PROFILES
from underseal_core.node_file.platforms import PROVIDERS
from underseal_core.protocol.gateway_config import LogConfig, ModelConfig, TokenConfig
from underseal_core.protocol.manifest import Backend, Server
from underseal_core.workload.secretvm.images import TdxImage
from underseal_publisher.compose.generate import generate, node_config

REGISTERS = "_MRTD_", "_RTMR0_", "_RTMR1_", "_RTMR2_"


def template(
    platform: Hosting,
    server: Server,
    gpu: bool = False,
    tokens: TokenConfig | None = None,
    remote: bool = False,
) -> bytes:
    if remote:
        row = TdxImage("_TEMPLATE_", "prod", "_VERSION_", *REGISTERS, "_ROOTFS_DATA_")
        backend = Backend("_BACKEND_COMPOSE_SHA256_", (row,))
        url, tags, servers = "https://_BACKEND_HOST_", ("tee",), []
        model = ModelConfig("_MODEL_", url, "_WEIGHTS_SHA256_", server, tags, (), backend)
    else:
        files = "_WEIGHTS_FILES_\n" if server == "vllm" else None
        url = "https://_WEIGHTS_URL_" + ("/manifests/_TAG_" if server == "ollama" else "")
        servers = [layout.LocalServer("_SERVER_IMAGE_", url, files, verity_root="_VERITY_ROOT_")]
        model = ModelConfig("_MODEL_", layout.api_url(1), "_WEIGHTS_SHA256_", server)
    log = LogConfig("https://_LOG_URL_", "_LOG_KEY_")
    config = node_config(PROVIDERS[platform], gpu, log, [model], Policy(), tokens)
    return generate("_GATEWAY_IMAGE_", config, servers)


def templates() -> Iterator[tuple[str, bytes]]:
    for platform in PROVIDERS:
        for server in PROFILES:
            yield f"{platform}-{server}", template(platform, server)
    yield "scrt-tdx-vllm-gpu", template("scrt-tdx", "vllm", gpu=True)
    yield "dstack-tdx-vllm-gpu", template("dstack-tdx", "vllm", gpu=True)
    yield "dstack-tdx-llama.cpp-tokens", template("dstack-tdx", "llama.cpp", tokens=TokenConfig())
    sqlite = TokenConfig(layout.SPENT_STORE)
    yield "scrt-tdx-llama.cpp-tokens", template("scrt-tdx", "llama.cpp", tokens=sqlite)
    yield "scrt-tdx-remote", template("scrt-tdx", "vllm", tokens=TokenConfig(), remote=True)


if __name__ == "__main__":
    for name, text in templates():
        suffix = "json" if name.startswith("dstack") else "yaml"
        (Path(__file__).parent / "node" / f"{name}.{suffix}").write_bytes(text)
