"""`underseal-sandbox demo`: one prompt through a whole service, and what each party saw of it."""

import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import h11
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import underseal
from underseal._cli import chat, display
from underseal_core.verify.trust import Party
from underseal_core.workload import KINDS
from underseal_sandbox.cli.recording import RecordedPost, chunk_sizes, last_post
from underseal_sandbox.cli.tcp_recorder import TcpRecorder
from underseal_sandbox.sandbox import Sandbox
from underseal_sandbox.served import Served

# What an ordinary app gives away with each request.
_APP_HEADERS = {"authorization": "Bearer sk-my-account", "user-agent": "my-app/1.0"}
_SHOWN = 400


def demo(
    prompt: str,
    backend: str | None,
    found: Served,
    fault: str | None,
    workloads: Sequence[str],
    trusted: Collection[Party],
    shared_cache: bool,
) -> None:
    """Shows the first platform in full, and then whom each of them leaves trusted."""
    first, *others = workloads
    messages = [{"role": "user", "content": prompt}]
    model = found.model
    service = partial(_service, backend, found, fault, trusted, shared_cache)
    with service(first) as (client, at_relay, at_model):
        _heading("1. This device checks the node before it sends anything")
        reports = {first: client.report()}
        display.show(reports[first])
        _require(reports[first])
        client.headers.update(_APP_HEADERS)
        _heading("2. It seals the prompt and sends it through the relay")
        typer.echo(f"Prompt: {display.as_text(prompt)}")
        for number, piece in enumerate(chat.stream(client, model, messages)):
            typer.echo(("" if number else "Answer: ") + display.as_text(piece), nl=False)
        typer.echo()

        _heading("3. What each party saw, recorded on the wire")
        _compare(last_post(at_relay), last_post(at_model))
        typer.echo("The app had also set: " + ", ".join(map(": ".join, _APP_HEADERS.items())))

    for workload in others:
        with service(workload) as (client, *_):
            reports[workload] = report = client.report()
            if not report.ok:
                _heading(f"The same service on {KINDS[workload].title}")
                display.show(report)
            _require(report)
            list(chat.stream(client, model, messages))
    if others:
        _heading("4. The same prompt on each platform, and whom it leaves trusted")
        for workload, report in reports.items():
            parties = sorted({f"the {reliance.party}" for reliance in report.trusted})
            whom = " and ".join(parties) + (" alone" if len(parties) == 1 else "")
            typer.echo(f"  {KINDS[workload].title:<10}verified and answered; trusts {whom}")
        typer.echo("With independent witnesses, which a sandbox lacks, the publisher drops out.")


@contextmanager
def _service(
    backend: str | None,
    found: Served,
    fault: str | None,
    trusted: Collection[Party],
    shared_cache: bool,
    workload: str,
) -> Iterator[tuple[underseal.Client, TcpRecorder, TcpRecorder]]:
    """Yields a new service's client, and the recorders before its relay and its model."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["UNDERSEAL_STATE_DIR"] = str(folder)
        at_model, at_relay = (
            stack.enter_context(TcpRecorder(backend)),
            stack.enter_context(TcpRecorder()),
        )
        sandbox = stack.enter_context(
            Sandbox(
                backend=at_model.url,
                fault=fault,
                workload=workload,
                delay=0.02,
                **found._asdict(),
            )
        )
        if backend is None:
            sandbox.start("model")
            at_model.target = sandbox.plan.url("model")
            if sandbox.plan.options.remote:  # The gateway has asked its backend too early.
                sandbox.stop("relay", "node-1")
                sandbox.start("node-1", "relay")
        at_relay.target = sandbox.plan.url("relay")
        service = folder / "service.toml"
        service.write_text(sandbox.service.read_text().replace(at_relay.target, at_relay.url))
        with underseal.Client(
            service,
            trust_operator="operator" in trusted,
            trust_publisher="publisher" in trusted,
            allow_shared_cache=shared_cache,
        ) as client:
            yield client, at_relay, at_model


def _require(report: underseal.Report) -> None:
    if not report.ok:
        failed = report.nodes[0].checks[-1].name
        typer.echo(f"\nRefused: the {failed} check failed, so the prompt was not sent.")
        raise typer.Exit(1)


def _heading(text: str) -> None:
    typer.secho(f"\n{text}\n", bold=True)


def _compare(relay: RecordedPost, model: RecordedPost) -> None:
    frames = chunk_sizes(relay.answer)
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
