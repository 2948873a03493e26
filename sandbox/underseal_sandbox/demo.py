"""`underseal-sandbox demo`: one prompt through a whole service, and what each party saw of it."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import h11
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import underseal
from underseal import chat, display
from underseal_core import varint
from underseal_sandbox.sandbox import Sandbox
from underseal_sandbox.tap import Conversation, Tap

# What an ordinary app gives away with each request.
_APP_HEADERS = {"authorization": "Bearer sk-my-account", "user-agent": "my-app/1.0"}
_RESPONSE_NONCE = 16  # Bytes, with AES-128-GCM.
_SHOWN = 400


class Seen(NamedTuple):
    peer: str
    head: h11.Request
    body: bytes
    answer: bytes


def demo(prompt: str, backend: str | None, model: str, fault: str | None) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["UNDERSEAL_STATE_DIR"] = str(folder)
        at_model, at_relay = stack.enter_context(Tap(backend)), stack.enter_context(Tap())
        sandbox = stack.enter_context(
            Sandbox(backend=at_model.url, model=model, fault=fault, delay=0.02)
        )
        if backend is None:
            sandbox.start("model")
            at_model.target = sandbox.plan.url("model")
        at_relay.target = sandbox.plan.url("relay")
        service = folder / "service.toml"
        service.write_text(sandbox.service.read_text().replace(at_relay.target, at_relay.url))

        with underseal.Client(service) as client:
            _heading("1. This device checks the node before it sends anything")
            display.show(client.report())
            client.headers.update(_APP_HEADERS)
            _heading("2. It seals the prompt and sends it through the relay")
            typer.echo(f"Prompt: {display.as_text(prompt)}")
            for number, piece in enumerate(
                chat.stream(client, model, [{"role": "user", "content": prompt}])
            ):
                typer.echo(("" if number else "Answer: ") + display.as_text(piece), nl=False)
            typer.echo()

        _heading("3. What each party saw, recorded on the wire")
        _compare(_last_post(at_relay), _last_post(at_model))
        typer.echo("The app had also set: " + ", ".join(map(": ".join, _APP_HEADERS.items())))


def _heading(text: str) -> None:
    typer.secho(f"\n{text}\n", bold=True)


def _compare(relay: Seen, model: Seen) -> None:
    frames = _chunk_sizes(relay.answer)
    sizes = " or ".join(f"{size:,}" for size in sorted(set(frames)))
    table = Table("", "The relay: who, not what", "The model: what, not who", show_lines=True)
    for column in table.columns:
        column.overflow = "fold"
    rows = [
        ("From", f"{relay.peer}, this device", f"{model.peer}, the gateway"),
        ("Request", _head(relay.head), _head(model.head)),
        (
            "Body",
            f"{len(relay.body):,} sealed bytes: {relay.body[:40].hex()}…",
            _shorten(model.body.decode()),
        ),
        (
            "Answer",
            f"{len(frames)} sealed frames of {sizes} bytes",
            f"{model.answer.count(b'data:')} events, in the clear",
        ),
    ]
    for row in rows:
        table.add_row(*(Text(display.as_text(cell)) for cell in row))
    Console().print(table)


def _head(request: h11.Request) -> str:
    lines = [b"%b %b" % (request.method, request.target)]
    return b"\n".join(lines + [b"%b: %b" % field for field in request.headers]).decode()


def _shorten(text: str) -> str:
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}…"


def _chunk_sizes(answer: bytes) -> list[int]:
    """The lengths of chunked OHTTP are in the clear."""
    sizes = []
    size, offset = varint.decode(answer, _RESPONSE_NONCE)
    while size:
        sizes.append(size)
        size, offset = varint.decode(answer, offset + size)
    return sizes


def _last_post(tap: Tap) -> Seen:
    exchanges = [seen for conversation in tap.conversations for seen in _parse(conversation)]
    return [seen for seen in exchanges if seen.head.method == b"POST"][-1]


def _parse(conversation: Conversation) -> list[Seen]:
    """Replays a recorded connection through h11, once as each side."""
    server, client = h11.Connection(h11.SERVER), h11.Connection(h11.CLIENT)
    server.receive_data(bytes(conversation.sent))
    client.receive_data(bytes(conversation.answered))
    exchanges = []
    while isinstance(head := server.next_event(), h11.Request):
        body = _relay_message(server, client, head)
        exchanges.append(Seen(conversation.peer, head, body, _relay_message(client, server, None)))
        if server.our_state is not h11.DONE:
            break
        server.start_next_cycle()
        client.start_next_cycle()
    return exchanges


def _relay_message(reader: h11.Connection, writer: h11.Connection, event: object) -> bytes:
    body = bytearray()
    while isinstance(event := event or reader.next_event(), h11.Event):
        writer.send(event)
        if isinstance(event, h11.EndOfMessage):
            break
        if isinstance(event, h11.Data):
            body += event.data
        event = None
    return bytes(body)
