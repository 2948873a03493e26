"""Writes a node's compose file."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import tomli_w

from underseal_core.attestation.types import Policy
from underseal_core.protocol.gateway_config import (
    GatewayConfig,
    HardwareConfig,
    LogConfig,
    ModelConfig,
    TokenConfig,
)
from underseal_publisher.compose import secretvm, secretvm_yaml
from underseal_publisher.compose.layout import LISTEN, LocalServer, NodePlan

Provider = Literal["tdx-guest", "configfs-tsm", "sev-guest"]
Hosting = Literal["scrt-tdx", "gcp-tdx", "sev-snp"]
PROVIDERS: dict[Hosting, Provider] = {
    "scrt-tdx": "tdx-guest",
    "gcp-tdx": "configfs-tsm",
    "sev-snp": "sev-guest",
}


def node_config(
    provider: Provider,
    gpu: bool,
    log: LogConfig,
    models: Sequence[ModelConfig],
    policy: Policy,
    tokens: TokenConfig | None = None,
) -> GatewayConfig:
    # On TDX the attest server also tells the dstack app id, which SEV-SNP does not measure.
    attest_url = secretvm.ATTEST_URL if gpu or provider != "sev-guest" else None
    hardware = HardwareConfig(provider, attest_url, gpu)
    return GatewayConfig(1, LISTEN, hardware, log, tuple(models), policy, tokens)


def generate(
    gateway_image: str,
    config: GatewayConfig,
    servers: Sequence[LocalServer],
    port: int = 443,
    gpu_count: int = 1,
) -> bytes:
    text = secretvm.CONFIG_HEADER + tomli_w.dumps(_without_none(msgspec.to_builtins(config)))
    plan = NodePlan(gateway_image, config, text, tuple(servers), port, gpu_count)
    return secretvm_yaml.dump(secretvm.node(plan))


def _without_none(value: Any) -> Any:
    """Drops each key whose value is None, as TOML has no null."""
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_without_none(item) for item in value]
    return value
