"""The `underseal-gateway` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

from underseal_core.errors import ConfigError
from underseal_core.gateway_config import ENV_CONFIG, GatewayConfig
from underseal_core.schema import from_toml
from underseal_gateway import gateway
from underseal_gateway.attester import real_platform
from underseal_gateway.doctor import doctor
from underseal_gateway.node import Node
from underseal_gateway.weights import fetch_weights
from underseal_net import server
from underseal_net.command import new_app
from underseal_net.files import load_toml

app = new_app("The attested gateway. It runs inside a confidential machine.")
app.command()(doctor)
app.command()(fetch_weights)


@app.callback(invoke_without_command=True)
def serve(
    context: typer.Context,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"Default: the text of {ENV_CONFIG}.")
    ] = None,
) -> None:
    if context.invoked_subcommand:
        return
    if config is not None:
        settings = load_toml(config, GatewayConfig)
    elif text := os.environ.get(ENV_CONFIG):
        settings = from_toml(os.fsencode(text), GatewayConfig, ENV_CONFIG)
    else:
        raise ConfigError(f"give the configuration with --config FILE, or as {ENV_CONFIG}")

    async def main() -> None:
        node = Node(settings, real_platform(settings.hardware), os.environ)
        await gateway.serve(node, settings.listen)

    server.run(main())
