"""Writes a node's compose file."""

from collections.abc import Sequence
from typing import Any

import msgspec
import tomli_w

from underseal_core.gateway_config import GatewayConfig
from underseal_publisher.compose import document
from underseal_publisher.compose.layout import LocalServer, Plan, layout

_HEADER = """\
# An Underseal node, written by `underseal-publisher compose`.
# SecretVM measures these bytes: deploy the very file that was released.
"""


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
