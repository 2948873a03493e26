"""Where the gateway's commands find their configuration."""

import os
from pathlib import Path
from typing import Annotated

import typer

from underseal_core.errors import ConfigError
from underseal_core.protocol.gateway_config import ENV_CONFIG, GatewayConfig
from underseal_core.schema import from_toml
from underseal_net.storage.files import load_toml

ConfigFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help=f"Default: the text of {ENV_CONFIG}.")
]


def load(config: Path | None) -> GatewayConfig:
    if config is not None:
        return load_toml(config, GatewayConfig)
    if text := os.environ.get(ENV_CONFIG):
        return from_toml(os.fsencode(text), GatewayConfig, ENV_CONFIG)
    raise ConfigError(f"give the configuration with --config FILE, or as {ENV_CONFIG}")
