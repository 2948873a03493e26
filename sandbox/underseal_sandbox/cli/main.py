"""The `underseal-sandbox` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from underseal_core.errors import ConfigError
from underseal_core.protocol.manifest import Server
from underseal_core.verify.trust import Party
from underseal_net.process.command import new_command
from underseal_sandbox.plan import Fault, SandboxOptions, Workload
from underseal_sandbox.served import served

app = new_command(
    "underseal-sandbox", "A whole Underseal service on this machine, on simulated hardware."
)

Backend = Annotated[
    str | None,
    typer.Option(metavar="URL", help="A model server's origin, without /v1. Default: a stand-in."),
]
Model = Annotated[
    str | None, typer.Option(metavar="M", help="Default: the first that the server lists.")
]
FaultName = Annotated[
    Fault | None,
    typer.Option(metavar="NAME", help=f"Make the service dishonest: {', '.join(Fault)}."),
]
ServerName = Annotated[
    Server | None, typer.Option(help="Default: what --backend says it is, or else llama.cpp.")
]
_NOT_CHOSEN = None, None, "tdx", Workload.SECRETVM, False, False


@app.command()
def demo(
    prompt: Annotated[str, typer.Argument()] = "What is the capital of France?",
    backend: Backend = None,
    model: Model = None,
    server: ServerName = None,
    workload: Annotated[
        list[Workload] | None,
        typer.Option(help="The platform; secretvm by default. Repeat it to compare them."),
    ] = None,
    fault: FaultName = None,
    trust_operator: Annotated[
        bool, typer.Option("--trust-operator", help="Accept that the operator could read prompts.")
    ] = False,
    trust_publisher: Annotated[
        bool,
        typer.Option("--trust-publisher", help="Accept that the publisher could fork its log."),
    ] = False,
    allow_shared_cache: Annotated[
        bool, typer.Option("--allow-shared-cache", help="Accept a prompt cache that users share.")
    ] = False,
) -> None:
    """Send one prompt, and show each check and what each party saw."""
    from underseal._cli.chat import require_text
    from underseal_sandbox.cli.demo import demo

    require_text(prompt)
    if backend and not backend.startswith("http://"):
        raise ConfigError("the demo shows the model's traffic, so --backend must be http://")
    workloads = list(dict.fromkeys(workload or [Workload.SECRETVM]))
    for each in workloads:
        SandboxOptions(workload=each, fault=fault)  # Refuses a fault that it cannot have.
    flags: dict[Party, bool] = {"operator": trust_operator, "publisher": trust_publisher}
    trusted = [party for party, given in flags.items() if given]
    found = served(backend, model, server)
    demo(prompt, backend, found, fault, workloads, trusted, allow_shared_cache)


@app.command()
def up(
    directory: Annotated[Path, typer.Option("--dir", metavar="DIR", help="For state and logs.")],
    backend: Backend = None,
    model: Model = None,
    server: ServerName = None,
    nodes: Annotated[int, typer.Option(metavar="N", help="How many gateways.")] = 1,
    platform: Annotated[Literal["tdx", "snp"], typer.Option(help="What to simulate.")] = "tdx",
    workload: Annotated[Workload, typer.Option(help="The platform.")] = Workload.SECRETVM,
    remote_backend: Annotated[
        bool, typer.Option("--remote-backend", help="Put the model on a SecretVM of its own.")
    ] = False,
    tokens: Annotated[bool, typer.Option("--tokens", help="Ask for Privacy Pass tokens.")] = False,
    relay_rate: Annotated[
        float | None, typer.Option(metavar="N", help="Requests a second; 0 lifts the limit.")
    ] = None,
    fault: FaultName = None,
    node_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Rehearse with a file from `underseal-publisher compose`."
        ),
    ] = None,
) -> None:
    """Keep a service running, each party a process, until SIGTERM or Ctrl-C."""
    from underseal_sandbox.cli.up import up
    from underseal_sandbox.prepare import rehearsing

    found = served(None if node_file else backend, model, server)
    options = SandboxOptions(
        backend,
        found.model,
        nodes,
        platform,
        remote_backend,
        tokens,
        relay_rate,
        fault,
        workload=workload,
        server=found.server,
        context_length=found.context_length,
    )
    if node_file:
        if (model, server, platform, workload, remote_backend, tokens) != _NOT_CHOSEN:
            raise ConfigError(
                "--node-file sets --model, --server, --platform, --workload, --remote-backend "
                "and --tokens"
            )
        options = rehearsing(options, node_file)
    up(directory, options)
