"""The `underseal-relay` command."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from underseal_core.errors import ConfigError
from underseal_net import server
from underseal_net.process import command
from underseal_relay import relay
from underseal_relay.config import RelayConfig, Settings, load, resolve
from underseal_relay.workers import Supervisor

app = command.new_app("An Oblivious HTTP relay.", serves=True)


@app.command()
def main(
    node: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=URL", help="Relay /NAME to the gateway at URL. Repeatable."),
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The default is 127.0.0.1:8080.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Processes on that port. The default is 1.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file, instead of the options above.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Check the configuration, list the nodes and exit.")
    ] = False,
) -> None:
    """Relays Oblivious HTTP to a fixed set of gateways. It learns who asks, never what."""
    options = {"listen": listen, "workers": workers}
    given = {key: value for key, value in options.items() if value is not None}
    if config is not None and (node or given):
        raise ConfigError("--config replaces --node, --listen and --workers; put them in the file")
    read = partial(load, config) if config else partial(_from_options, node or [], given)
    settings = read()
    if check:
        for name, url in settings.config.nodes.items():
            print(f"/{name} -> {url}")
    elif settings.config.workers == 1:
        server.run(relay.main(settings, read))
    else:
        Supervisor(settings, read).run()


def _from_options(pairs: list[str], options: dict[str, Any]) -> Settings:
    if not pairs:
        raise ConfigError("give at least one --node NAME=URL, or --config FILE")
    nodes = {}
    for pair in pairs:
        name, equals, url = pair.partition("=")
        if not equals:
            raise ConfigError(
                "--node must be NAME=URL, like a=https://a.example/.well-known/ohttp-gateway"
            )
        if name in nodes:
            raise ConfigError(f"--node names {name!a} twice")
        nodes[name] = url
    try:
        return resolve(RelayConfig(version=1, nodes=nodes, **options))
    except ValueError as error:
        raise ConfigError(str(error)) from None
