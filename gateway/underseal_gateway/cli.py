"""The `underseal-gateway` command."""

import os

import typer

from underseal_gateway import serve as gateway
from underseal_gateway import settings
from underseal_gateway.commands.doctor import doctor
from underseal_gateway.commands.weights import fetch_weights
from underseal_gateway.evidence.attester import real_platform
from underseal_gateway.node import Node
from underseal_net import server
from underseal_net.process.command import new_app

app = new_app("The attested gateway. It runs inside a confidential machine.", serves=True)
app.command()(doctor)
app.command()(fetch_weights)


@app.callback(invoke_without_command=True)
def serve(
    context: typer.Context,
    config: settings.ConfigFile = None,
) -> None:
    if context.invoked_subcommand:
        return
    loaded = settings.load(config)

    async def main() -> None:
        node = Node(loaded, real_platform(loaded.hardware), os.environ)
        await gateway.serve(node, loaded.listen)

    server.run(main())
