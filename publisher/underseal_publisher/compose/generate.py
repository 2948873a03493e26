"""Writes a node's compose file."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import tomli_w

from underseal_core.attestation.types import Policy
from underseal_core.gateway_config import (
    GatewayConfig,
    HardwareConfig,
    LogConfig,
    ModelConfig,
    TokenConfig,
)
from underseal_publisher.compose import document
from underseal_publisher.compose.layout import LISTEN, LocalServer, Plan, layout

Provider = Literal["tdx-guest", "configfs-tsm", "sev-guest"]
Platform = Literal["scrt-tdx", "gcp-tdx", "sev-snp"]
PROVIDERS: dict[Platform, Provider] = {
    "scrt-tdx": "tdx-guest",
    "gcp-tdx": "configfs-tsm",
    "sev-snp": "sev-guest",
}
ATTEST_URL = "https://172.17.0.1:29343"  # The VM itself, as its containers see it.

_HEADER = """\
# An Underseal node, written by `underseal-publisher compose`.
# SecretVM measures these bytes: deploy the very file that was released.
"""


def node_config(
    provider: Provider,
    gpu: bool,
    log: LogConfig,
    models: Sequence[ModelConfig],
    policy: Policy,
    tokens: TokenConfig | None = None,
) -> GatewayConfig:
    # On TDX the attest server also tells the dstack app id, which SEV-SNP does not measure.
    attest_url = ATTEST_URL if gpu or provider != "sev-guest" else None
    hardware = HardwareConfig(provider, attest_url, gpu)
    return GatewayConfig(1, LISTEN, hardware, log, tuple(models), policy, tokens)


def generate(
    gateway_image: str, config: GatewayConfig, servers: Sequence[LocalServer], port: int = 443
) -> bytes:
    text = tomli_w.dumps(_without_none(msgspec.to_builtins(config)))
    plan = Plan(gateway_image, config, text, tuple(servers), port)
    return (_HEADER + document.dump(layout(plan))).encode()


def _without_none(value: Any) -> Any:
    """TOML has no null."""
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_without_none(item) for item in value]
    return value
