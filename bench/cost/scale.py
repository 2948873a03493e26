"""A large fleet, a long log and a full wallet, each beside a small one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
from msgspec.structs import replace

import underseal
from cost import model
from cost.commands import UNDERSEAL, command
from cost.load import JSON
from cost.measure import Row, own_cpu, require
from cost.rig import BIN, Rig, service_file
from cost.servers import SMALL
from support.tlog import MemoryLog
from underseal._io.settings import ConnectionSettings
from underseal._state.issuer import Issuer
from underseal._state.token_source import BATCH, MAX_TOKENS, TokenSource
from underseal_core.protocol.manifest import Manifest
from underseal_core.tlog import tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.note import Note
from underseal_net.storage import files
from underseal_publisher.log import service_file as rendering
from underseal_publisher.log.ledger import Tip
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox.processes import Processes


def fleet(rig: Rig) -> Iterator[Row]:
    sizes = rig.scaled(5000), rig.scaled(500)
    costs = []
    for size in sizes:
        with _fleet(rig, size) as path:
            audit = command(UNDERSEAL, "audit", "--service", path)()
            with _new_device(rig), underseal.Client(path) as client:
                ask = partial(_ask, client)
                costs.append((own_cpu(ask), own_cpu(ask, rig.scaled(100)), audit))
    works = "`Client`, its first prompt", "`Client`, a later prompt", "`underseal audit`"
    for work, large, small in zip(works, *costs, strict=True):
        yield Row(f"{work}, {sizes[0]:,} nodes", large, f"{sizes[1]:,} nodes", small, 10)


def log(rig: Rig) -> Iterator[Row]:
    sizes = rig.scaled(100_000), rig.scaled(10_000)
    costs = []
    for size in sizes:
        with rig.new_service() as service, _new_device(rig):
            path, publisher = service_file(service), Publisher(service.plan.path("publisher"))
            verify = command(UNDERSEAL, "verify", "--service", path)
            verify()
            _lengthen(publisher, size)
            publishing = own_cpu(partial(publisher.update, _renewed))
            _restart(service)
            costs.append((publishing, verify(), command(UNDERSEAL, "audit", "--service", path)()))
    works = "publishing an entry", "`underseal verify`, catching up", "`underseal audit`"
    for work, large, small in zip(works, *costs, strict=True):
        yield Row(f"{work}, {sizes[0]:,} entries", large, f"{sizes[1]:,} entries", small, 10)


def wallet(rig: Rig) -> Iterator[Row]:
    sizes = MAX_TOKENS, BATCH
    with rig.new_service(tokens=True) as service:
        keys = Publisher(service.plan.path("publisher")).manifest().tokens
        assert keys is not None
        settings = ConnectionSettings(httpx.create_ssl_context(), None)
        account = Issuer(service.plan.url("issuer"), service.plan.api_key, lambda: settings)
        costs = []
        for size in sizes:
            source = TokenSource(account, rig.folder())
            source.fill(keys, size)
            costs.append(own_cpu(partial(source.take, keys), BATCH // 2))
    yield Row(f"taking one of {sizes[0]:,} tokens", costs[0], f"of {sizes[1]:,}", costs[1], 10)


def _ask(client: underseal.Client) -> None:
    answer = client.post(model.PATH, content=SMALL.body, headers={"content-type": JSON})
    require(answer.status_code == 200, answer.text)


@contextmanager
def _new_device(rig: Rig) -> Iterator[None]:
    before = os.environ["UNDERSEAL_STATE_DIR"]
    os.environ["UNDERSEAL_STATE_DIR"] = str(rig.folder())
    try:
        yield
    finally:
        os.environ["UNDERSEAL_STATE_DIR"] = before


@contextmanager
def _fleet(rig: Rig, size: int) -> Iterator[Path]:
    """Lists three gateways under `size` names. A client verifies each name on its own."""
    with rig.new_service(nodes=3) as service:
        plan, publisher = service.plan, Publisher(service.plan.path("publisher"))
        real = publisher.manifest().nodes
        behind = {f"name-{number}": real[number % 3] for number in range(size)}
        nodes = tuple(replace(node, name=name) for name, node in behind.items())
        publisher.update(lambda manifest: replace(manifest, nodes=nodes))
        _restart(service)
        lines = (f'{name} = "{plan.gateway_url(node.name)}"\n' for name, node in behind.items())
        config, path = rig.folder() / "relay.toml", rig.folder() / "service.toml"

        def relay(listen: str) -> list[str | Path]:
            config.write_text(
                f'version = 1\nlisten = "{listen}"\nrate = 0\n[nodes]\n{"".join(lines)}'
            )
            return [BIN / "underseal-relay", "--config", config]

        edited = replace(publisher.service(), relay=rig.start(relay, "").origin, nodes=("name-0",))
        path.write_bytes(rendering.render(edited))
        yield path


def _restart(service: Processes) -> None:
    """Restarts the gateways, which is the quickest way to have them read the log."""
    for name in service.plan.nodes:
        service.running[name].terminate()
        service.running[name].wait()
    service.start(*service.plan.nodes)


def _renewed(manifest: Manifest) -> Manifest:
    (release,) = manifest.releases
    return replace(manifest, releases=(replace(release, expires=release.expires + 1),))


def _lengthen(publisher: Publisher, size: int) -> None:
    """Writes renewals of the release into the log at once. Appending each would take an hour."""
    public, manifest = publisher.log_directory, publisher.manifest()
    first = (public / tiles.last_bundle(2).path).read_bytes()
    entries = tiles.entries(first)
    while len(entries) < size:
        entries.append((manifest := _renewed(manifest)).encode()[0])
    memory = MemoryLog(entries)
    for name, data in memory.files().items():
        if name != "checkpoint":
            files.write_atomically(public / name, data, 0o644)
    signer = publisher._signer
    unsigned = Note(Checkpoint(signer.verifier.name, size, memory.root).encode(), ())
    signed = unsigned.signed([signer.sign(unsigned)]).encode().decode()
    publisher._ledger._state.write(Tip(1, entries[-1], signed, frozenset()))
