import asyncio
import itertools
import multiprocessing
import shutil
import time
from functools import partial

import httpx
import pytest
from aiohttp import web
from msgspec.structs import replace

from support.publishing import (
    add,
    create,
    grow,
    killed_at,
    remote_witness,
    revoke,
    served,
    size_in_force,
    until,
)
from support.tlog import LOG, WITNESSES, MemoryLog, filler, hosting, release
from underseal_core.attestation.types import Policy, SimulatedRoots, SnpTcb
from underseal_core.errors import ConfigError, StateError
from underseal_core.protocol.gateway_config import LogConfig
from underseal_core.protocol.manifest import Entry, Manifest, Node
from underseal_core.protocol.service import LogTrust
from underseal_core.schema import digest, from_json
from underseal_core.tlog import checkpoint, tiles
from underseal_core.tlog.keys import KeyType, Signer
from underseal_core.verify import log as head
from underseal_core.verify.witnesses import policy_of
from underseal_gateway.evidence.log import Log
from underseal_net import server
from underseal_publisher.log import edits, outside, quorums, recovery
from underseal_publisher.log.publisher import NotWitnessed, Publisher
from underseal_publisher.log.server import running, serving

OTHERS = [(key.verifier.vkey, "https://witness.test") for key in WITNESSES.values()]
FOREIGN = MemoryLog(filler(9)).note().encode()  # The same origin, under another key.


@pytest.fixture
def publisher(tmp_path):
    return create(tmp_path / "publisher")


@pytest.fixture(scope="module")
def almost_full(tmp_path_factory):
    publisher = create(tmp_path_factory.mktemp("publisher"))
    grow(publisher, range(2, 256))
    # Copying these for every test would take most of its time.
    for path in publisher.log_directory.glob("tile/*/000.p/*"):
        if path.name != "255":
            path.unlink()
    return publisher


def public_files(publisher):
    folder = publisher.log_directory
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def entries_of(publisher):
    """Checks the public files of a log of one bundle against the served checkpoint."""
    _, size, root = checkpoint.parse(served(publisher))
    files = public_files(publisher)
    log = MemoryLog(tiles.entries(files[tiles.last_bundle(size).path]))
    assert (log.size, log.root) == (size, root)
    assert log.tiles.items() <= files.items()
    return [from_json(entry, Entry, "entry") for entry in log.entries]


def names(manifest):
    return [one.name for one in manifest.releases]


def edit_service(publisher, old, new):
    text = publisher.service_path.read_text()
    assert old in text
    publisher.service_path.write_text(text.replace(old, new))


async def test_a_lone_operator_needs_only_create_and_running(publisher):
    async with running(publisher, "127.0.0.1:0") as listener:
        log = Log(LogConfig(listener.url, publisher.vkey))
        for change, listed in ((add, ["one"]), (revoke, [])):
            await asyncio.to_thread(change, publisher, "one")
            await log.refresh()
            verified = head.verify(log.evidence, publisher.service().log, int(time.time()))
            assert names(verified.manifest) == listed
            assert "not independent" in verified.summary


def test_the_service_file_says_what_was_asked(tmp_path):
    options = {
        "hardware": Policy(("UpToDate", "OutOfDate"), {"Genoa": SnpTcb(1, 2, 3, 4)}),
        "simulated": SimulatedRoots(b"intel", "a" * 64, b"nvidia"),
        "issuer": "https://issuer.test",
        "min_nodes": 2,
    }
    node = Node("b", "1" * 32)
    publisher = create(
        tmp_path, origin='a"\\é', nodes=["a", node], built_in=3, max_age=9, **options
    )
    service = publisher.service()
    assert {name: getattr(service, name) for name in options} == options
    assert (service.nodes, service.log.max_age) == (("a", "b"), 9)
    assert publisher.manifest().nodes == (node,)
    assert list(policy_of(service.log).witnesses) == list(service.log.own_witnesses)
    assert [group.threshold for group in policy_of(service.log).groups.values()] == [2]


def test_a_floor_can_be_added_as_the_comment_says(publisher):
    with publisher.service_path.open("a") as file:
        file.write("[hardware.snp_floor.Genoa]\nboot_loader=1\ntee=2\nsnp=3\nmicrocode=4\n")
    assert publisher.service().hardware.snp_floor == {"Genoa": SnpTcb(1, 2, 3, 4)}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"origin": "my log"}, "origin"),
        ({"origin": "o" * 256}, "255 bytes"),
        ({"relay": "http://relay.test"}, "https"),
        ({"log_url": "https://log.test\nquorum none"}, "address"),
        ({"nodes": []}, "nodes"),
        ({"nodes": [Node("a", "xyz")]}, "hardware_id"),
        ({"max_age": 0}, "max_age"),
        ({"built_in": 0}, "needs a witness"),
        ({"witnesses": OTHERS, "threshold": 1}, "majority"),
        ({"witnesses": [(OTHERS[0][0], "http://witness.test")]}, "https"),
        ({"witnesses": [(LOG.verifier.vkey, "https://witness.test")]}, "a log's key"),
    ],
)
def test_bad_options_leave_nothing_behind(tmp_path, options, reason):
    with pytest.raises(ConfigError, match=reason):
        create(tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_a_log_is_never_overwritten(publisher):
    publisher.service_path.unlink()
    with pytest.raises(ConfigError, match="exists"):
        create(publisher.directory)
    assert Publisher(publisher.directory).vkey == publisher.vkey


def test_secrets_are_private_and_the_log_is_public(publisher):
    add(publisher, "one")
    secrets = []
    for path in filter(lambda path: path.is_file(), publisher.directory.rglob("*")):
        private = "private" in path.relative_to(publisher.directory).parts
        assert path.stat().st_mode & 0o777 == (0o600 if private else 0o644)
        secrets += [private] * path.read_bytes().count(b"PRIVATE+KEY")
    assert secrets == [True, True]


def test_a_revoked_release_cannot_be_added_again(publisher):
    add(publisher, "one")
    revoke(publisher, "one")
    add(publisher, "two")
    renamed = partial(edits.add_release, replace(release("one"), name="other"))
    with pytest.raises(ConfigError, match="revoked"):
        Publisher(publisher.directory).update(renamed)
    assert list(map(names, entries_of(publisher))) == [[], ["one"], [], ["two"]]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"releases": (release("unseen"),)}, "must be published"),
        ({"releases": (release("a"), replace(release("a"), name="b"))}, "listed twice"),
        ({"nodes": (Node("a", "0" * 32), Node("a", "1" * 32))}, "listed twice"),
        ({"nodes": (Node("a/b", "0" * 32),)}, "malformed"),
        ({"releases": (replace(release("a"), source_commit="0" * 65536),)}, "65,535"),
        ({"nodes": tuple(Node(f"n{n}", "0" * 16) for n in range(10_001))}, "take 10,000 nodes"),
        ({"nodes": (Node("a", "0" * 16, ("m" * 200,) * 21_000),)}, "4,194,304 bytes"),
    ],
)
def test_a_bad_manifest_changes_nothing(publisher, fields, reason):
    before = public_files(publisher)
    with pytest.raises(ConfigError, match=reason):
        publisher.update(partial(replace, **fields), [b"a"])
    assert (public_files(publisher), publisher.manifest()) == (before, Manifest(2))


def test_a_repeated_change_appends_once(publisher):
    assert add(publisher, "one") == add(publisher, "one")
    assert size_in_force(publisher) == 2


def test_the_service_file_must_be_this_logs(publisher):
    edit_service(publisher, publisher.vkey, LOG.verifier.vkey)
    with pytest.raises(ConfigError, match="does not name this log's key"):
        add(publisher, "one")
    assert publisher.manifest() == Manifest(2)


@pytest.mark.parametrize("path", ["tile/0/000.p/2", "tile/entries/000.p/2"])
def test_nothing_is_signed_on_top_of_a_damaged_file(publisher, path):
    add(publisher, "one")
    file = publisher.log_directory / path
    file.write_bytes(bytes(a ^ (n == 40) for n, a in enumerate(file.read_bytes())))
    with pytest.raises(StateError, match="damaged"):
        add(publisher, "two")
    assert names(publisher.manifest()) == ["one"]


@pytest.mark.parametrize("damaged", ["", "text\n\n— key AAAAAAA=\n"])
def test_a_damaged_checkpoint_is_written_again(publisher, damaged):
    (publisher.log_directory / "checkpoint").write_bytes(damaged.encode())
    publisher.cosign()
    assert size_in_force(publisher) == 1


def test_a_state_from_an_old_backup_does_not_fork_the_log(publisher):
    state = publisher.directory / "private/log.state"
    backup = state.read_bytes()
    add(publisher, "one")
    state.write_bytes(backup)
    with pytest.raises(StateError, match="older"):
        add(publisher, "two")


@pytest.mark.parametrize("offline_appends", [0, 1, 2])
async def test_an_old_backup_is_refused_by_what_the_logs_address_shows(tmp_path, offline_appends):
    async with hosting({}) as host:
        publisher = await asyncio.to_thread(create, tmp_path / "log", log_url=host.url)
        backup = Publisher(shutil.copytree(publisher.directory, tmp_path / "backup")).claim()
        await asyncio.to_thread(add, publisher, "one")
        for number in range(offline_appends):
            await asyncio.to_thread(add, backup, f"offline{number}")
        host.files, before = public_files(publisher), public_files(backup)
        with pytest.raises(StateError, match=rf"(?s){host.url} has shown .* size 2 .*`recover`"):
            await asyncio.to_thread(add, backup, "two")
        assert public_files(backup) == before
        assert "two" not in names(backup.manifest())
        # An address that lags is no reason to refuse.
        for name in ("two", "three"):
            await asyncio.to_thread(add, publisher, name)


async def test_an_old_backup_is_refused_by_what_a_witness_has_seen(tmp_path):
    async with remote_witness(tmp_path, "a.test") as (witness, line):
        publisher = await asyncio.to_thread(create, tmp_path / "log", witnesses=[line])
        witness.add_log(publisher.vkey)
        backup = Publisher(shutil.copytree(publisher.directory, tmp_path / "backup"))
        await asyncio.to_thread(add, publisher, "one")
        with pytest.raises(StateError, match="old backup"):
            await asyncio.to_thread(add, backup, "two")
    assert backup.manifest() == Manifest(2)


@pytest.mark.parametrize("shown", [503, b"<html>", pytest.param(FOREIGN, id="foreign")])
async def test_only_the_logs_own_signature_stops_an_append(tmp_path, shown):
    async with hosting({"checkpoint": shown}) as host:
        publisher = await asyncio.to_thread(create, tmp_path, log_url=host.url)
        await asyncio.to_thread(add, publisher, "one")
    assert (host.asked, size_in_force(publisher)) == (["checkpoint"], 2)


@pytest.mark.parametrize("start", ["publisher", "almost_full"])
def test_a_publisher_killed_at_any_step_loses_nothing_and_never_forks(
    request, tmp_path, monkeypatch, start
):
    monkeypatch.setattr("os.fsync", lambda _: None)
    original = request.getfixturevalue(start)
    earlier = entries_of(original)
    outcomes = []
    for step in itertools.count():
        publisher = Publisher(shutil.copytree(original.directory, tmp_path / f"run{step}")).claim()
        killed = killed_at(step, partial(add, publisher, "one"))
        seen, in_force = public_files(publisher), size_in_force(publisher)
        outcomes.append(names(publisher.manifest()))
        assert outcomes[-1] or in_force == len(earlier)

        # Another entry must not take the place of one that anyone may have seen.
        if outcomes[-1] and len(earlier) == 255:
            publisher.cosign().require()
        else:
            add(publisher, "two")
        entries = entries_of(publisher)
        assert entries[: len(earlier)] == earlier
        assert names(entries[len(earlier)]) == (outcomes[-1] or ["two"])
        assert size_in_force(publisher) == len(entries)
        after = public_files(publisher)
        assert all(after.get(path, data) == data for path, data in seen.items() if "/" in path)
        assert all(f"compose/{each.compose_sha256}" in after for each in entries[-1].releases)
        assert f"roster/{entries[-1].roster}" in after
        if not killed:
            break
    assert outcomes == sorted(outcomes)
    assert outcomes.count([]) >= 4
    assert outcomes.count(["one"]) >= 12


def test_partial_tiles_go_once_the_full_one_is_in_force(almost_full, tmp_path):
    publisher = Publisher(shutil.copytree(almost_full.directory, tmp_path / "copy")).claim()
    grow(publisher, [256, 257])
    assert sorted(path for path in public_files(publisher) if "roster" not in path) == [
        "checkpoint",
        "endorsement",
        "tile/0/000",
        "tile/0/001.p/1",
        "tile/1/000.p/1",
        "tile/entries/000",
        "tile/entries/001.p/1",
    ]


def test_writers_in_several_processes_take_turns(publisher):
    def work(number):
        for name in (f"{number}a", f"{number}b", f"{number}c"):
            add(Publisher(publisher.directory), name)

    workers = [
        multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in range(3)
    ]
    for worker in workers:
        worker.start()
    while any(worker.is_alive() for worker in workers):
        publisher.cosign().require()
        time.sleep(0.02)
    assert [worker.exitcode for worker in workers] == [0] * 3
    assert [len(manifest.releases) for manifest in entries_of(publisher)] == list(range(10))


async def test_a_revocation_waits_for_its_quorum_and_says_so(tmp_path):
    async with (
        remote_witness(tmp_path, "a.test") as (a, first),
        remote_witness(tmp_path, "b.test", KeyType.ED25519_COSIGNATURE) as (b, second),
    ):
        publisher = await asyncio.to_thread(create, tmp_path / "log", witnesses=[first, second])
        assert publisher.service().log.own_witnesses == ()
        with pytest.raises(NotWitnessed, match=r"(?s)a\.test: it answered 404.*accept no"):
            await asyncio.to_thread(add, publisher, "one")
        a.add_log(publisher.vkey)
        b.add_log(publisher.vkey)
        assert (await asyncio.to_thread(publisher.cosign)).in_force

        edit_service(publisher, second[1], second[1] + "/gone")
        before = served(publisher)
        with pytest.raises(NotWitnessed, match=r"(?s)NOT IN FORCE.*b\.test.*still accept.*UTC"):
            await asyncio.to_thread(revoke, publisher, "one")
        # It is neither replaced by one that clients refuse, nor kept fresh.
        assert not (await asyncio.to_thread(publisher.cosign, int(time.time()) + 9)).in_force
        assert served(publisher) == before

        edit_service(publisher, "/gone", "")
        result = await asyncio.to_thread(publisher.cosign)
        assert (result.in_force, result.failures, size_in_force(publisher)) == (True, {}, 3)


def test_a_witness_that_is_down_keeps_its_vote_until_it_is_stale(tmp_path):
    publisher = create(tmp_path, built_in=2)
    expires = publisher.cosign().expires
    shutil.rmtree(tmp_path / "private/witness-2")
    result = publisher.cosign(expires)
    assert (result.in_force, result.expires, len(result.failures)) == (True, expires, 1)
    assert not publisher.cosign(expires + 1).in_force


def test_a_new_witness_joins_by_the_service_file(publisher, tmp_path):
    async def replace_witness():
        async with remote_witness(tmp_path, "new.test") as (witness, (vkey, url)):
            witness.add_log(publisher.vkey)
            edit_service(publisher, "quorum witnesses", f"witness new {vkey} {url}\nquorum new")
            await asyncio.to_thread(add, publisher, "two")

    old = policy_of(publisher.service().log)
    add(publisher, "one")
    asyncio.run(replace_witness())
    assert size_in_force(publisher) == 3
    assert old.quorum_time(old.cosignatures(served(publisher)))


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [
        (200, b"", "signature lines"),
        (200, LOG.sign(MemoryLog([]).note()).encode(), "no signature by"),
        (200, WITNESSES["a"].sign(MemoryLog([]).note(), 1).encode(), "not valid"),
        (200, bytes(1 << 20), "larger than"),
        (409, b"0\n", "keeps answering 409"),
        (409, b"7\n", "backup"),
        (409, b"soon", "decimal"),
        (500, b"\x1b[2J", r"500: '\x1b[2J'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_witness_that_misbehaves_does_not_spoil_the_checkpoint(
    tmp_path, status, body, reason
):
    async def answer(request):
        return web.Response(status=status, body=body)

    async with server.serve(answer, "127.0.0.1:0") as listener:
        witnesses = [(OTHERS[0][0], listener.url)]
        publisher = await asyncio.to_thread(create, tmp_path, witnesses=witnesses, built_in=2)
        result = await asyncio.to_thread(publisher.cosign)
    assert reason in result.failures["a.test"]
    assert size_in_force(publisher) == 1


async def test_running_renews_and_outlasts_an_error(tmp_path, capsys):
    publisher = create(tmp_path, max_age=1)
    policy = policy_of(publisher.service().log)
    publisher.cosign(1000)
    async with running(publisher, "127.0.0.1:0"):
        first = policy.quorum_time(policy.cosignatures(served(publisher)))
        assert first > 1000
        edit_service(publisher, "version = 1", "version = ?")
        await until(lambda: "cannot_cosign" in capsys.readouterr().err)
        edit_service(publisher, "version = ?", "version = 1")
        await until(lambda: policy.quorum_time(policy.cosignatures(served(publisher))) > first)


async def test_only_the_logs_files_are_served(publisher):
    add(publisher, "one")
    (publisher.log_directory / "notes.txt").write_text("not part of the log")
    async with (
        serving(publisher.log_directory, "127.0.0.1:0") as listener,
        httpx.AsyncClient(base_url=listener.url, trust_env=False) as http,
    ):
        for path, data in public_files(publisher).items():
            answer = await http.get(path)
            if path != "notes.txt":
                assert answer.content == data
                assert ("immutable" in answer.headers["cache-control"]) == ("/" in path)
        for path in (
            "/",
            "/notes.txt",
            "/tile/0/000.p",
            "/tile/0/000.p/3",
            f"/compose/{digest(b'two')}",
            "/%2e%2e/private/log.key",
            "/compose/..%2f..%2fprivate%2flog.key",
        ):
            answer = await http.get(path)
            assert (answer.status_code, answer.headers["cache-control"]) == (404, "no-store")
        assert (await http.put("/checkpoint")).status_code == 405


def test_a_damaged_built_in_witness_costs_one_vote(tmp_path):
    publisher = create(tmp_path, built_in=3)
    (tmp_path / "private/witness-1/witness.state").write_bytes(b"")
    add(publisher, "v1")
    assert size_in_force(publisher) == 2
    (tmp_path / "private/witness-2/witness.state").unlink()
    with pytest.raises(NotWitnessed, match=r"witness\.state is damaged"):
        revoke(publisher, "v1")


async def test_the_log_waits_for_no_body(publisher):
    async with serving(publisher.log_directory, "127.0.0.1:0") as listener:
        reader, writer = await asyncio.open_connection("127.0.0.1", listener.port)
        writer.write(b"GET /checkpoint HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nx")
        assert b" 200 " in await reader.readline()
        assert not listener.active
        writer.close()


def test_a_lost_compose_file_holds_up_no_withdrawal(tmp_path):
    publisher = create(tmp_path, nodes=[Node("n", "0" * 32)])
    add(publisher, "one")
    add(publisher, "two")
    (publisher.log_directory / "compose" / digest(b"two")).unlink()
    revoke(publisher, "one")
    publisher.update(partial(edits.remove_node, "n"))
    assert publisher.manifest() == Manifest(2, (release("two"),))
    with pytest.raises(ConfigError, match="must be published with it"):
        publisher.update(partial(edits.add_release, release("three")))


def test_a_lost_roster_is_named_and_nothing_is_signed(tmp_path):
    publisher = create(tmp_path, nodes=[Node("n", "0" * 32)])
    (path,) = (publisher.log_directory / "roster").iterdir()
    path.write_bytes(path.read_bytes().replace(b'"n"', b'"m"'))
    with pytest.raises(StateError, match=f"{path.name} is missing or damaged"):
        add(publisher, "one")
    assert size_in_force(publisher) == 1


def test_a_backup_catches_up_across_a_full_bundle(almost_full, tmp_path):
    backup, ahead = (Publisher(shutil.copytree(almost_full.directory, tmp_path / n)) for n in "ab")
    grow(ahead.claim(), range(256, 259))
    seen = outside.look(backup, 0, [str(ahead.directory)])
    assert recovery.catch_up(backup, seen) == []
    backup.claim().cosign().require()
    assert (served(backup).text, backup.manifest()) == (served(ahead).text, ahead.manifest())


@pytest.mark.parametrize(("built_in", "enough"), [(1, True), (2, False)])
async def test_outside_witnesses_confirm_a_backup_if_every_quorum_has_one(
    tmp_path, built_in, enough
):
    async with remote_witness(tmp_path, "a.test") as (witness, line):
        options = {"witnesses": [line], "built_in": built_in}
        publisher = await asyncio.to_thread(create, tmp_path / "log", **options)
        witness.add_log(publisher.vkey)
        await asyncio.to_thread(publisher.cosign)
        seen = await asyncio.to_thread(outside.look, publisher, 0)
    assert (list(seen.witnessed), recovery.confirmed(publisher, seen)) == (["a.test"], enough)


@pytest.mark.parametrize(
    ("groups", "splits"),
    [
        ("group all 2 a b c", False),
        ("group all 1 a b", True),
        ("group ab 1 a b\ngroup all 2 ab c", False),
        ("group ab 2 a b\ngroup all 1 ab c", True),
        ("group ab 1 a b\ngroup all 1 ab", True),
        ("group all 1 a again", False),
    ],
)
def test_a_quorum_must_not_split_in_two(groups, splits):
    again = Signer.generate(WITNESSES["a"].verifier.name, KeyType.MLDSA44_COSIGNATURE)
    lines = [
        f"witness {n} {key.verifier.vkey}" for n, key in (WITNESSES | {"again": again}).items()
    ]
    trust = LogTrust("\n".join([f"log {LOG.verifier.vkey}", *lines, groups, "quorum all"]))
    assert any(quorums.harms(None, trust)) == splits
