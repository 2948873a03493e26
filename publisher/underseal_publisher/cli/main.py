"""`underseal-publisher`."""

import time
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import underseal_publisher.issuer.cli
import underseal_publisher.witness.cli
from underseal_core.attestation.types import Policy
from underseal_core.errors import ConfigError
from underseal_core.node_file.release import release_of
from underseal_core.protocol.manifest import Node
from underseal_core.protocol.service import DEFAULT_MAX_AGE
from underseal_core.release_log import describe
from underseal_net.monitor.registries import read_registries
from underseal_net.process.command import new_app, new_command
from underseal_net.storage import files
from underseal_publisher.cli.changing import Changing, DryRun, Force
from underseal_publisher.cli.console import (
    HERE,
    Folder,
    Listen,
    MetricsListen,
    Registry,
    say,
    serve_until_stopped,
    warn,
    warn_of_expiry,
)
from underseal_publisher.cli.monitor import monitor
from underseal_publisher.cli.recover import recover
from underseal_publisher.compose.cli import check_compose, compose
from underseal_publisher.compose.dstack_cli import dstack_registry
from underseal_publisher.log import admission, edits, fleet_file
from underseal_publisher.log.nodes import MOST_ASKED
from underseal_publisher.log.publisher import Publisher
from underseal_publisher.log.server import running

app = new_command(
    "underseal-publisher",
    "Publish releases in a witnessed transparency log; witness and monitor such logs.",
    completion=True,
)
node_app = new_app("Change the roster of nodes.")
app.add_typer(node_app, name="node")
app.add_typer(underseal_publisher.witness.cli.app, name="witness")
app.add_typer(underseal_publisher.issuer.cli.app, name="issuer")


@app.command()
def init(
    origin: Annotated[str, Option(metavar="NAME", help="The log's name: example.org/log.")],
    relay: Annotated[list[str], Option(metavar="URL", help="A relay for clients. Repeatable.")],
    node: Annotated[
        list[str],
        Option(metavar="NAME[=HARDWARE_ID]", help="A node that clients start from. Repeatable."),
    ],
    directory: Folder = HERE,
    witness: Annotated[
        list[str] | None,
        Option(metavar="'VKEY URL'", help="Someone else's witness. Without any, one is built in."),
    ] = None,
    threshold: Annotated[
        int | None, Option(help="How many witnesses must cosign.  [default: a majority]")
    ] = None,
    log_url: Annotated[
        str | None, Option(metavar="URL", help="Where nodes will read the log.")
    ] = None,
    max_age: Annotated[
        int, Option(metavar="SECONDS", help="The longest delay of a revocation.")
    ] = DEFAULT_MAX_AGE,
    min_nodes: Annotated[
        int | None,
        Option(help="The fewest machines that a client accepts.  [default: 2 from four nodes up]"),
    ] = None,
    hardware: Annotated[
        Path | None, Option(metavar="FILE", help="TOML with tdx_statuses and snp_floor.")
    ] = None,
    issuer: Annotated[str | None, Option(metavar="URL", help="The token issuer.")] = None,
) -> None:
    """Make the keys, the log and the service file."""
    nodes = [_start_node(text) for text in node]
    machines = len({each if isinstance(each, str) else each.hardware_id for each in nodes})
    if min_nodes is None:
        # With only one to spare, clients earn nothing while it fails, and can run out of credit.
        min_nodes = 2 if machines > 3 else 1
    publisher = Publisher.create(
        directory,
        origin=origin,
        relay=relay[0] if len(relay) == 1 else tuple(dict.fromkeys(relay)),
        nodes=nodes,
        witnesses=[_witness(text) for text in witness or ()],
        threshold=threshold,
        log_url=log_url,
        max_age=max_age,
        hardware=files.load_toml(hardware, Policy) if hardware else Policy(),
        issuer=issuer,
        min_nodes=min_nodes,
    )
    say(f"log key: {publisher.vkey}")
    say(f"service file, for app developers: {publisher.service_path}")
    if witness:
        say("Ask each witness's operator to add the log key, then run `cosign`.")
    for line in describe.trust_for(publisher.service()):
        say(line)
    if min_nodes > machines:
        warn(f"clients need {min_nodes} machines (min_nodes), and --node names only {machines}")
    elif min_nodes == 1 and len(node) > 1:
        say(
            "min_nodes is 1, so the relay can choose the node for a new client's first prompts. "
            "Over time it can give one machine at most three times its share."
        )


app.command()(compose)
app.command()(check_compose)
app.command()(dstack_registry)


@app.command()
def release(
    file: Annotated[Path, Argument(help="The node's compose file or app-compose.json.")],
    name: Annotated[str, Option(help="What reports and `revoke` call the release.")],
    commit: Annotated[str, Option(help="The full Git id of the gateway image's source.")],
    registry: Registry,
    directory: Folder = HERE,
    days: Annotated[int, Option(min=1, max=3650, help="How long until it expires.")] = 90,
    image_version: Annotated[
        list[str] | None,
        Option(metavar="VERSION", help="Of the OS image. Repeatable.  [default: the newest]"),
    ] = None,
    template: Annotated[
        list[str] | None,
        Option(metavar="SIZE", help="The VM's size or shape. Repeatable.  [default: any]"),
    ] = None,
    backend_compose: Annotated[
        list[Path] | None, Option(metavar="FILE", help="The compose file of each remote backend.")
    ] = None,
    dry_run: DryRun = False,
    force: Force = False,
) -> None:
    """Check a compose file and publish it, or renew its release."""
    publisher = Publisher(directory)
    text = files.read(file)
    new = release_of(
        text,
        str(file),
        read_registries(*registry),
        name=name,
        source_commit=commit,
        expires=int(time.time()) + days * 86400,
        versions=image_version or (),
        templates=template or (),
    )
    backends = [(str(path), files.read(path)) for path in backend_compose or ()]
    for warning in admission.admit(publisher, new, text, str(file), backends):
        warn(warning)
    composes = [text, *(data for _, data in backends)]
    Changing(publisher, dry_run, force).publish(partial(edits.add_release, new), composes)
    for line in describe.trust_needed(new):
        say(line)


@app.command()
def revoke(
    name: Annotated[str, Argument(help="The release's name or compose digest.")],
    directory: Folder = HERE,
    dry_run: DryRun = False,
    force: Force = False,
) -> None:
    """Withdraw a release for good."""
    publisher = Publisher(directory)
    Changing(publisher, dry_run, force).publish(partial(edits.revoke, name))
    deadline = _deadline(publisher)
    say("Gateways that run it stop serving within 30 seconds, if they can read the log.")
    say(f"A client refuses it once it sees this entry, and every client does after {deadline}.")


@node_app.command("add")
def add_node(
    name: Annotated[str | None, Argument(help="The node's name at the relay.")] = None,
    hardware_id: Annotated[str | None, Argument(help="Its PPID or chip id, in hex.")] = None,
    directory: Folder = HERE,
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A model that it serves. Repeatable.  [default: all]"),
    ] = None,
    backend: Annotated[
        list[str] | None,
        Option(metavar="HARDWARE_ID", help="A remote backend's machine. Repeatable; give all."),
    ] = None,
    file: Annotated[
        Path | None,
        Option(metavar="CSV", help="Many nodes, under name, hardware_id, models and backends."),
    ] = None,
    dry_run: DryRun = False,
    force: Force = False,
) -> None:
    """Put nodes on the roster, or set the models and backends of listed ones."""
    if file and not (name or model or backend):
        nodes = fleet_file.nodes_in(files.read(file), str(file))
    elif name and hardware_id and not file:
        nodes = [edits.node(name, hardware_id, model or (), backend or ())]
    else:
        raise ConfigError("give a node's NAME and HARDWARE_ID, or --file and nothing else")
    Changing(Publisher(directory), dry_run, force).publish(partial(edits.add_nodes, nodes))


@node_app.command("remove")
def remove_node(
    name: Annotated[str, Argument(help="The node's name on the roster.")],
    directory: Folder = HERE,
    dry_run: DryRun = False,
    force: Force = False,
) -> None:
    """Take a node off the roster."""
    publisher = Publisher(directory)
    Changing(publisher, dry_run, force).publish(partial(edits.remove_node, name))
    say("Its gateway stops serving within 30 seconds, unless its machine has another name.")
    say(f"If its operator keeps it from reading the log, that lasts until {_deadline(publisher)}.")
    service, roster = publisher.service(), publisher.manifest().nodes
    if not any(node.name in service.nodes for node in roster):
        warn(f"no node that {publisher.service_path} names is left for new clients to start from")
    if len({node.hardware_id for node in roster}) < service.min_nodes:
        warn(f"clients need {service.min_nodes} machines (min_nodes), and the roster has fewer")


@app.command()
def show(directory: Folder = HERE) -> None:
    """Print the log's key and the newest manifest."""
    publisher = Publisher(directory)
    say(f"log key: {publisher.vkey}")
    for line in describe.contents(publisher.manifest()):
        say(line)
    warn_of_expiry(publisher.manifest())


@app.command()
def cosign(directory: Folder = HERE, dry_run: DryRun = False, force: Force = False) -> None:
    """Renew the cosignatures once, and say which witnesses fail."""
    Changing(Publisher(directory), dry_run, force).cosign()


@app.command()
def serve(
    directory: Folder = HERE,
    listen: Listen = "127.0.0.1:8090",
    metrics_listen: MetricsListen = None,
    standby: Annotated[
        bool, Option("--standby", help="In a copy of the folder: mirror the log until `recover`.")
    ] = False,
) -> None:
    """Serve the log, and keep its cosignatures fresh."""
    publisher = Publisher(directory)
    warn_of_expiry(publisher.manifest())
    serve_until_stopped(
        "the log",
        running(publisher, listen, metrics_listen, standby=standby, most_nodes=MOST_ASKED),
    )


app.command()(recover)
app.command()(monitor)


def _deadline(publisher: Publisher) -> str:
    """When the cosignatures of every earlier checkpoint have gone stale."""
    return describe.when(int(time.time()) + publisher.service().log.max_age)


def _start_node(text: str) -> str | Node:
    name, given, hardware_id = text.partition("=")
    return edits.node(name, hardware_id) if given else edits.node_name(name)


def _witness(text: str) -> tuple[str, str]:
    match text.split():
        case [vkey, url]:
            return vkey, url
    raise ConfigError("--witness takes a key and an address in one argument: 'VKEY URL'")
