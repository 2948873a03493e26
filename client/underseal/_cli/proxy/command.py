"""`underseal proxy`. What it needs to run is imported only then, so that `--help` stays quick."""

from typing import Annotated

import typer

from underseal._cli.flags import AllowSharedCache, AllowSimulated, Hold, ServiceFile


def proxy(
    service: ServiceFile,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="A loopback address; port 0 takes a free one.")
    ] = "127.0.0.1:8787",
    hold: Hold = False,
    allow_simulated: AllowSimulated = False,
    allow_shared_cache: AllowSharedCache = False,
) -> None:
    """Serve a local endpoint for any OpenAI, Anthropic or Ollama client, with a status page."""
    import asyncio

    from underseal import AsyncClient
    from underseal._cli.proxy.run import until_stopped

    client = AsyncClient(
        service, hold=hold, allow_simulated=allow_simulated, allow_shared_cache=allow_shared_cache
    )
    asyncio.run(until_stopped(client, listen))
