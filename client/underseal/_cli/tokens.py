"""`underseal tokens`"""

from contextlib import closing
from typing import Annotated

import typer

from underseal._cli.flags import AllowSimulated, ServiceFile
from underseal_core.errors import TokenError
from underseal_core.protocol.service import Service
from underseal_net.storage.files import load_toml


def tokens(
    service: ServiceFile,
    fill: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, help="Fetch until it holds N tokens, with UNDERSEAL_API_KEY."
        ),
    ] = 0,
    allow_simulated: AllowSimulated = False,
) -> None:
    """Show the wallet of Privacy Pass tokens, or fill it well before they are needed."""
    from underseal import Client
    from underseal._session.session import token_source

    with closing(token_source(load_toml(service, Service), {})) as source:
        with Client(service, allow_simulated=allow_simulated) as client:
            keys = client.manifest().tokens
        if keys is None:
            raise TokenError("this service's manifest has no token keys")
        try:
            if fill:
                source.fill(keys, fill)
        finally:
            typer.echo(f"Tokens in the wallet: {source.count(keys):,}")
