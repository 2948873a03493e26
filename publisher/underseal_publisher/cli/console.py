"""What the publisher's commands share."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Annotated

import typer

from underseal_core.protocol.manifest import Manifest
from underseal_core.schema import printable
from underseal_net import server

Folder = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The publisher's folder.")]
Listen = Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to serve plain HTTP.")]
MetricsListen = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where to serve /metrics. Keep it private.")
]
Registry = Annotated[
    list[Path], typer.Option(metavar="FILE", help="Your own registry of OS images. Repeatable.")
]
HERE = Path()


def say(text: str, *, err: bool = False) -> None:
    """Prints one line, escaped: text from a log or a witness must not steer the terminal."""
    typer.echo(printable(text), err=err)


def warn(text: str) -> None:
    say(f"warning: {text}", err=True)


def warn_of_expiry(manifest: Manifest) -> None:
    for warning in manifest.expiry_warnings(int(time.time())):
        warn(warning)


def serve_until_stopped(what: str, serving: AbstractAsyncContextManager[server.Listener]) -> None:
    async def main() -> None:
        stopped = asyncio.create_task(server.terminated())
        await asyncio.sleep(0)  # Whoever reads the line below may send SIGTERM at once.
        async with serving as listener:
            say(f"serving {what} at {listener.url}")
            await stopped

    server.run(main())
