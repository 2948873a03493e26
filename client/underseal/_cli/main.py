"""The `underseal` command. A subcommand imports what only it needs, so `--help` stays quick."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from underseal import AsyncClient, Client
from underseal._cli import display, flags
from underseal._cli.audit.command import audit
from underseal._cli.chat import Message, choose_model, require_text, stream
from underseal._cli.flags import ServiceFile
from underseal._cli.inspect.command import inspect
from underseal._options import Options
from underseal._report import NO_PROTECTION
from underseal_core.errors import ConfigError, Error, TokenError
from underseal_core.protocol.service import Service
from underseal_net.process.command import new_command
from underseal_net.storage.files import load_toml

Model = Annotated[str | None, typer.Option(metavar="NAME", help="Default: the first one listed.")]

app = new_command(
    "underseal",
    "Private inference that this device verifies before a prompt leaves it.",
    completion=True,
)


@app.command()
@flags.taking(*flags.PROMPTS, *flags.TRUST)
def chat(
    service: ServiceFile,
    options: Options,
    prompt: Annotated[str | None, typer.Argument(help="Default: standard input.")] = None,
    model: Model = None,
) -> None:
    """Send a sealed prompt and print the answer. With no prompt, hold a conversation."""
    options["on_wait"] = lambda why: typer.echo(f"Waiting: {why}.", err=True)
    with Client(service, **options) as client:
        if prompt in ("-", None) and sys.stdin is None:
            raise ConfigError("standard input is closed; give the prompt as an argument")
        if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
            prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
        if prompt is not None:
            require_text(prompt)
        model = model or choose_model(client.get("/v1/models"))
        if client.simulated:
            typer.echo(NO_PROTECTION, err=True)
        if prompt is not None:
            _answer(client, model, [{"role": "user", "content": prompt}])
        else:
            _converse(client, model)


@app.command()
@flags.taking(*flags.TRUST)
def verify(
    service: ServiceFile,
    options: Options,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Run every check on every node. Exit with 1 if one fails."""
    # It sends no prompt, so it fills no wallet.
    with Client(service, **options | {"trust_issuer": True}) as client:
        report = client.report()
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(report), indent=2))
    else:
        display.show(report)
    raise typer.Exit(0 if report.ok else 1)


app.command()(audit)
app.command()(inspect)


@app.command()
@flags.taking(flags.ALIASES, *flags.PROMPTS, *flags.TRUST)
def proxy(
    service: ServiceFile,
    options: Options,
    listen: Annotated[
        str,
        typer.Option(metavar="HOST:PORT", help="Beyond loopback it needs a key. Port 0: any free."),
    ] = "127.0.0.1:8787",
    key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds the API key that callers must give.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="A web page that may call the proxy. Repeatable."),
    ] = None,
) -> None:
    """Serve a local endpoint for any OpenAI, Anthropic or Ollama client, with a status page."""
    import asyncio

    from underseal._cli.proxy.access import Access, read_key
    from underseal._cli.proxy.listen import until_stopped

    access = Access(read_key(key_file) if key_file else None, allow_origin or ())
    asyncio.run(until_stopped(AsyncClient(service, **options), listen, access))


@app.command(context_settings={"allow_interspersed_args": False})
@flags.taking(flags.ALIASES, *flags.PROMPTS, *flags.TRUST)
def run(
    service: ServiceFile,
    options: Options,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    model: Model = None,
) -> None:
    """Run an app with a proxy of its own, and the variables that point it there."""
    import asyncio

    from underseal._cli.proxy.launch import with_proxy

    raise typer.Exit(asyncio.run(with_proxy(AsyncClient(service, **options), command, model)))


@app.command()
@flags.taking(*flags.TRUST)
def tokens(
    service: ServiceFile,
    options: Options,
    fill: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, help="Fetch until it holds N tokens, with UNDERSEAL_API_KEY."
        ),
    ] = 0,
) -> None:
    """Show the wallet of Privacy Pass tokens, with no network, or fill it ahead of need."""
    from underseal._state.token_source import TokenSource

    source = TokenSource.of(load_toml(service, Service), {})
    if not fill:
        display.show_wallet(source.balance())
        return
    # This client gets no wallet, so that it fetches nothing and hides no error by itself.
    with Client(service, **options | {"trust_issuer": True}) as client:
        keys = client.manifest().tokens
    if keys is None:
        raise TokenError("this service's manifest has no token keys")
    try:
        source.fill(keys, fill)
    finally:
        display.show_wallet(source.balance(keys))


def _answer(client: Client, model: str, messages: list[Message]) -> str:
    pieces: list[str] = []
    endings: list[str] = []
    try:
        for piece in stream(client, model, messages, endings.append):
            pieces.append(piece)
            print(display.as_text(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        if pieces:
            print()
    if "length" in endings:
        typer.echo("Cut short: the model reached its length limit.", err=True)
    return "".join(pieces)


def _converse(client: Client, model: str) -> None:
    end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
    typer.echo(f"Talking to {model}. Each turn sends the whole talk so far. {end} ends.", err=True)
    messages: list[Message] = []
    while True:
        typer.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            typer.echo(err=True)
            return
        try:
            require_text(line)
            asked = [*messages, {"role": "user", "content": line.rstrip("\n")}]
            messages = [*asked, {"role": "assistant", "content": _answer(client, model, asked)}]
        except Error as error:  # The conversation so far is worth keeping.
            typer.echo(f"error: {error}", err=True)
