"""The `underseal` command. A subcommand imports what only it needs, so `--help` stays quick."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from underseal import AsyncClient, Client
from underseal._cli import display
from underseal._cli.chat import Message, require_text, stream
from underseal._cli.inspect.command import inspect
from underseal._options import Options
from underseal._report import NO_PROTECTION
from underseal_core.errors import ConfigError, Error, TokenError
from underseal_core.protocol.service import Service
from underseal_net.process.command import new_app
from underseal_net.storage.files import load_toml

ServiceFile = Annotated[
    Path, typer.Option("--service", metavar="FILE", help="The publisher's service file.")
]
Hold = Annotated[bool, typer.Option("--hold", help="Have streams held back until they are whole.")]
TrustOperator = Annotated[
    bool, typer.Option("--trust-operator", help="Accept nodes whose operator could read prompts.")
]
TrustPublisher = Annotated[
    bool, typer.Option("--trust-publisher", help="Accept a log with no independent witness.")
]
TrustIssuer = Annotated[
    bool,
    typer.Option("--trust-issuer", help="Keep no wallet: fetch a token just before each prompt."),
]
Witnesses = Annotated[
    list[str] | None,
    typer.Option("--witness", metavar="VKEY", help="A witness that is independent. Repeatable."),
]
AllowSimulated = Annotated[
    bool, typer.Option("--allow-simulated", help="Accept simulated hardware off loopback.")
]
AllowSharedCache = Annotated[
    bool, typer.Option("--allow-shared-cache", help="Accept a prompt cache that users share.")
]

app = new_app("Private inference that this device verifies before a prompt leaves it.")


@app.command()
def chat(
    service: ServiceFile,
    prompt: Annotated[str | None, typer.Argument(help="Default: standard input.")] = None,
    model: Annotated[str | None, typer.Option(help="Default: the first one published.")] = None,
    hold: Hold = False,
    trust_operator: TrustOperator = False,
    trust_publisher: TrustPublisher = False,
    trust_issuer: TrustIssuer = False,
    witness: Witnesses = None,
    allow_simulated: AllowSimulated = False,
    allow_shared_cache: AllowSharedCache = False,
) -> None:
    """Send a sealed prompt and print the answer. With no prompt, hold a conversation."""
    options = _trusting(trust_operator, trust_publisher, witness, allow_simulated)
    options |= Options(hold=hold, allow_shared_cache=allow_shared_cache, trust_issuer=trust_issuer)
    with Client(service, **options) as client:
        if prompt in ("-", None) and sys.stdin is None:
            raise ConfigError("standard input is closed; give the prompt as an argument")
        if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
            prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
        if prompt is not None:
            require_text(prompt)
        model = model or client.get("/v1/models").json()["data"][0]["id"]
        if client.simulated:
            typer.echo(NO_PROTECTION, err=True)
        if prompt is not None:
            _answer(client, model, [{"role": "user", "content": prompt}])
        else:
            _converse(client, model)


@app.command()
def verify(
    service: ServiceFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    trust_operator: TrustOperator = False,
    trust_publisher: TrustPublisher = False,
    witness: Witnesses = None,
    allow_simulated: AllowSimulated = False,
) -> None:
    """Run every check on every node. Exit with 1 if one fails."""
    options = _trusting(trust_operator, trust_publisher, witness, allow_simulated)
    # It sends no prompt, so it fills no wallet.
    with Client(service, **options | {"trust_issuer": True}) as client:
        report = client.report()
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(report), indent=2))
    else:
        display.show(report)
    raise typer.Exit(0 if report.ok else 1)


app.command()(inspect)


@app.command()
def proxy(
    service: ServiceFile,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="A loopback address; port 0 takes a free one.")
    ] = "127.0.0.1:8787",
    hold: Hold = False,
    trust_operator: TrustOperator = False,
    trust_publisher: TrustPublisher = False,
    trust_issuer: TrustIssuer = False,
    witness: Witnesses = None,
    allow_simulated: AllowSimulated = False,
    allow_shared_cache: AllowSharedCache = False,
) -> None:
    """Serve a local endpoint for any OpenAI, Anthropic or Ollama client, with a status page."""
    import asyncio

    from underseal._cli.proxy.run import until_stopped

    options = _trusting(trust_operator, trust_publisher, witness, allow_simulated)
    options |= Options(hold=hold, allow_shared_cache=allow_shared_cache, trust_issuer=trust_issuer)
    client = AsyncClient(service, **options)
    asyncio.run(until_stopped(client, listen))


@app.command()
def tokens(
    service: ServiceFile,
    fill: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, help="Fetch until it holds N tokens, with UNDERSEAL_API_KEY."
        ),
    ] = 0,
    trust_operator: TrustOperator = False,
    trust_publisher: TrustPublisher = False,
    witness: Witnesses = None,
    allow_simulated: AllowSimulated = False,
) -> None:
    """Show the wallet of Privacy Pass tokens, with no network, or fill it ahead of need."""
    from underseal._state.token_source import TokenSource

    source = TokenSource.of(load_toml(service, Service), {})
    if not fill:
        display.show_wallet(source.balance())
        return
    options = _trusting(trust_operator, trust_publisher, witness, allow_simulated)
    # This client gets no wallet, so that it fetches nothing and hides no error by itself.
    with Client(service, **options | {"trust_issuer": True}) as client:
        keys = client.manifest().tokens
    if keys is None:
        raise TokenError("this service's manifest has no token keys")
    try:
        source.fill(keys, fill)
    finally:
        display.show_wallet(source.balance(keys))


def _trusting(operator: bool, publisher: bool, vkeys: list[str] | None, simulated: bool) -> Options:
    return Options(
        trust_operator=operator,
        trust_publisher=publisher,
        witnesses=vkeys or (),
        allow_simulated=simulated,
    )


def _answer(client: Client, model: str, messages: list[Message]) -> str:
    pieces = []
    try:
        for piece in stream(client, model, messages):
            pieces.append(piece)
            print(display.as_text(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        if pieces:
            print()
    return "".join(pieces)


def _converse(client: Client, model: str) -> None:
    typer.echo(f"Talking to {model}. Each turn sends the whole talk so far. Ctrl-D ends.", err=True)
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
