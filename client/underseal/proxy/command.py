"""`underseal proxy`. What it needs to run is imported only then, so that `--help` stays quick."""

from pathlib import Path
from typing import Annotated

import typer


def proxy(
    service: Annotated[Path, typer.Option(metavar="FILE", help="The publisher's service file.")],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="A loopback address; port 0 takes a free one.")
    ] = "127.0.0.1:8787",
    allow_simulated: Annotated[
        bool, typer.Option("--allow-simulated", help="Accept simulated hardware off loopback.")
    ] = False,
    allow_shared_cache: Annotated[
        bool, typer.Option("--allow-shared-cache", help="Accept a prompt cache that users share.")
    ] = False,
) -> None:
    """Serve a local endpoint for any OpenAI or Anthropic client, with a status page."""
    import asyncio

    from underseal import AsyncClient
    from underseal.proxy.run import until_stopped

    client = AsyncClient(
        service, allow_simulated=allow_simulated, allow_shared_cache=allow_shared_cache
    )
    asyncio.run(until_stopped(client, listen))
