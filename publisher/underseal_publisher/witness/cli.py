"""`underseal-publisher witness`."""

from pathlib import Path
from typing import Annotated

import typer

from underseal_core.tlog.keys import KeyType
from underseal_net.process.command import new_app
from underseal_publisher.cli.console import HERE, Listen, MetricsListen, say, serve_until_stopped
from underseal_publisher.witness.server import witnessing
from underseal_publisher.witness.witness import Witness

app = new_app("Witness other people's logs, by C2SP tlog-witness.")

Folder = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The witness's folder.")]


@app.command()
def init(
    name: Annotated[str, typer.Argument(help="Such as example.org/witness.")],
    directory: Folder = HERE,
    ed25519: Annotated[
        bool, typer.Option("--ed25519", help="In place of ML-DSA-44, for logs that need it.")
    ] = False,
) -> None:
    """Make the witness's key, and print its public half."""
    kind = KeyType.ED25519_COSIGNATURE if ed25519 else KeyType.MLDSA44_COSIGNATURE
    say(Witness.create(directory, name, kind).key.vkey)


@app.command()
def key(directory: Folder = HERE) -> None:
    """Print the witness's public key."""
    say(Witness(directory).key.vkey)


@app.command()
def add_log(
    vkey: Annotated[str, typer.Argument(help="The log's public key.")],
    directory: Folder = HERE,
    origin: Annotated[str | None, typer.Option(help="If it is not the key's name.")] = None,
) -> None:
    """Follow a log. A running witness needs no restart."""
    Witness(directory).add_log(vkey.strip(), origin)


@app.command()
def serve(
    directory: Folder = HERE,
    listen: Listen = "127.0.0.1:8091",
    metrics_listen: MetricsListen = None,
) -> None:
    """Cosign the logs' checkpoints, and show them to monitors."""
    serve_until_stopped("the witness", witnessing(Witness(directory), listen, metrics_listen))
