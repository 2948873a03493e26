import asyncio
import errno
import json
import os
import shutil
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from support.compose import (
    COMMIT,
    LOG_KEY,
    REGISTRY,
    backend_compose,
    filled,
    node_compose,
    tdx_image,
)
from support.data import ROOT
from support.tlog import (
    LOG,
    NOW,
    ORIGIN,
    TRUST,
    WITNESSES,
    MemoryLog,
    encoded,
    entry,
    filler,
    hosting,
)
from underseal_core.errors import ConfigError, NetworkError, StateError, VerificationError
from underseal_core.node_file.common import layout
from underseal_core.node_file.release import release_of
from underseal_core.protocol.gateway_config import ModelConfig, TokenConfig
from underseal_core.protocol.manifest import Backend, Entry, Manifest, Node
from underseal_core.protocol.token_keys import MIN_LIFETIME, TokenKey, TokenKeys
from underseal_core.release_log import describe
from underseal_core.schema import digest, from_json, to_json
from underseal_core.tlog import note
from underseal_core.tlog.keys import KeyType, Signer
from underseal_net.monitor.monitor import Monitor
from underseal_net.monitor.reading import EntryReader

BACKEND = backend_compose("vllm")
REMOTE = ModelConfig(
    "far",
    "https://far.test",
    "0" * 64,
    "vllm",
    ("tee",),
    (),
    Backend(digest(BACKEND), REGISTRY[:1]),
)
FOREIGN = node_compose(more=[REMOTE])
COMPOSE = FOREIGN.replace(LOG_KEY.encode(), LOG.verifier.vkey.encode())
UNSAFE = COMPOSE + b"include: [more.yaml]\n"
LOOSE_BACKEND = b"services: {model: {image: vllm}}"
LOOSE = COMPOSE.replace(digest(BACKEND).encode(), digest(LOOSE_BACKEND).encode())
COMPOSES = {
    f"compose/{digest(text)}": text
    for text in (COMPOSE, FOREIGN, UNSAFE, BACKEND, LOOSE, LOOSE_BACKEND)
}
RELEASE = release_of(COMPOSE, "compose", REGISTRY, name="v1", source_commit=COMMIT, expires=NOW)
LOOSE_RELEASE = release_of(LOOSE, "compose", REGISTRY, name="v1", source_commit=COMMIT, expires=NOW)
VIEW = f"a/{digest(ORIGIN.encode())}/checkpoint"
DAY, WEEK = 86400, MIN_LIFETIME


def manifest(*releases, **fields):
    return encoded(Manifest(2, releases, **fields))


def with_key(spki):
    return manifest(tokens=TokenKeys(b"challenge", (TokenKey(spki, NOW),)))


def rotations(*times):
    """An entry with no token key, and then one for each key that is in force from these times."""
    keys = [TokenKey(b"key %d" % serial, time, serial) for serial, time in enumerate(times)]
    live = (tuple(keys[: n + 1][::-1][:2]) for n in range(len(keys)))
    return [manifest(), *(manifest(tokens=TokenKeys(b"challenge", pair)) for pair in live)]


@pytest.fixture
async def world(tmp_path):
    """One server plays the log, and witness `a` under /a."""

    async def check(entries, files=(), since=0, now=NOW, cosigned=None, max_age=TRUST.max_age):
        log = MemoryLog(entries)
        checkpoint = log.note(dict.fromkeys(WITNESSES, cosigned or now)).encode()
        host.files = log.files() | {"checkpoint": checkpoint} | COMPOSES | dict(files)
        host.asked.clear()
        said.clear()
        policy = TRUST.policy.replace("\nwitness b", f" {host.url}/a\nwitness b")
        trust = replace(TRUST, policy=policy, max_age=max_age)
        monitor = Monitor(trust, host.url, REGISTRY, tmp_path / "monitor", said.append, since)
        await monitor.check(lambda: now)

    said = []
    async with hosting({}) as host:
        yield SimpleNamespace(check=check, said=said, asked=host.asked, state=tmp_path / "monitor")


async def test_it_tells_what_each_manifest_changed_once(world):
    node = Node("n1", "1" * 32)
    entries = [
        manifest(RELEASE),
        manifest(replace(RELEASE, expires=NOW + 1), nodes=(node,)),
        manifest(nodes=(node,)),
    ]
    await world.check(entries[:2], {VIEW: MemoryLog(entries[:1]).note().encode()})
    assert [line.split(",")[0] for line in world.said] == [
        "entry 0: + release v1",
        "entry 1: ~ release v1",
        f"entry 1: + node n1 on hardware {node.hardware_id}",
        "ok: 2 entries on one history",
    ]
    assert COMMIT in world.said[0]
    await world.check(entries)
    assert [line[:25] for line in world.said] == [
        "warning: the view of witn",
        "entry 2: - release v1, co",
        "ok: 3 entries on one hist",
    ]


async def test_a_log_cannot_keep_a_following_monitor_busy_for_ever(tmp_path, monkeypatch):
    async def endless(*_):
        await asyncio.Event().wait()

    log = MemoryLog([manifest()])
    monkeypatch.setattr("underseal_net.monitor.monitor.LONGEST_CHECK", 0)
    async with hosting(log.files() | {"checkpoint": log.note().encode()}) as host:
        monitor = Monitor(TRUST, host.url, REGISTRY, tmp_path, print)
        await monitor.check(lambda: NOW)
        monkeypatch.setattr(EntryReader, "read", endless)
        with pytest.raises(NetworkError, match="took over 0 seconds"):
            await monitor.check(lambda: NOW)


async def test_nor_its_first_check(world, monkeypatch):
    monkeypatch.setattr(EntryReader, "read", lambda *_: asyncio.Event().wait())
    with pytest.raises(NetworkError, match="took over 1 seconds"):
        await world.check([manifest()], max_age=1)


@pytest.mark.parametrize("later", ["renewed", "the same", "another"])
async def test_after_a_long_read_the_quorum_is_judged_afresh(tmp_path, monkeypatch, later):
    async def slowly(*given):
        now[0] += TRUST.max_age + 1
        if renewed:
            host.files["checkpoint"] = log.note(dict.fromkeys(WITNESSES, now[0])).encode()
        elif later == "another":
            host.files["checkpoint"] = MemoryLog(filler(2)).note({}).encode()
        return await read(*given)

    renewed = later == "renewed"
    log, now, said, read = MemoryLog([manifest()]), [NOW], [], EntryReader.read
    monkeypatch.setattr(EntryReader, "read", slowly)
    async with hosting(log.files()) as host:
        with nullcontext() if renewed else pytest.raises(VerificationError, match="went stale"):
            await Monitor(TRUST, host.url, REGISTRY, tmp_path, said.append).check(lambda: now[0])
    assert [line[:3] for line in said] == ["ok:"] * renewed


async def test_it_warns_of_a_spent_store_on_each_of_several_nodes(world):
    text = node_compose(tokens=TokenConfig(layout.SPENT_STORE))
    text = text.replace(LOG_KEY.encode(), LOG.verifier.vkey.encode())
    paid = release_of(text, "compose", REGISTRY, name="paid", source_commit=COMMIT, expires=NOW)
    nodes = Node("n1", "1" * 32), Node("n2", "2" * 32)
    entries = [manifest(RELEASE, paid, nodes=nodes[:count]) for count in (1, 2)]
    await world.check(entries, {f"compose/{digest(text)}": text})
    [warning] = (line for line in world.said if "SQLite" in line)
    assert warning.startswith("entry 1: warning: release paid ")


async def test_it_tells_when_a_node_gets_a_backend(world):
    nodes = Node("n1", "1" * 32), Node("n1", "1" * 32, backends=("2" * 32,))
    await world.check([manifest(nodes=(node,)) for node in nodes])
    assert f"entry 1: ~ node n1 on hardware {'1' * 32}, with backends on {'2' * 32}" in world.said


async def test_only_a_log_that_is_still_of_version_1_may_add_the_first_layout(world):
    old = filled(ROOT / "tests/publisher/compose/first_layout/gcp-tdx-llama.cpp.yaml")
    old = old.replace(LOG_KEY.encode(), LOG.verifier.vkey.encode())
    new = filled(ROOT / "compose/node/gcp-tdx-llama.cpp.yaml")
    same = release_of(new, "compose", REGISTRY, name="v1", source_commit=COMMIT, expires=NOW)
    release, files = replace(same, compose_sha256=digest(old)), {f"compose/{digest(old)}": old}
    first = to_json(Manifest(1, (release,))).replace(b',"workload":"secretvm"', b"")
    await world.check([first], files)
    await world.check([first, manifest(release)], files)
    for added, finding in ((manifest(release), "has the first layout"), (first, "follows one of")):
        shutil.rmtree(world.state)
        with pytest.raises(VerificationError, match="findings: 1, the first in entry 1"):
            await world.check([manifest(), added], files)
        assert finding in world.said[-1]


async def test_a_release_of_an_unknown_kind_is_a_finding(world):
    with pytest.raises(VerificationError, match="findings: 1"):
        await world.check([b'{"version":1,"releases":[{"images":[{}],"workload":"later"}]}'])
    assert "FINDING: the manifest has a release for the platform later" in world.said[-1]


async def test_it_reads_every_bundle_once(world):
    await world.check(filler(200))
    await world.check(filler(600))
    assert sum("+ node" in line for line in world.said) == 400
    bundles = [path.removeprefix("tile/entries/") for path in world.asked if "entries" in path]
    assert bundles == ["000", "001", "002.p/88"]


@pytest.mark.parametrize(
    ("entries", "files", "finding"),
    [
        ([manifest(RELEASE), manifest(), manifest(RELEASE)], {}, "was revoked"),
        ([manifest(replace(RELEASE, compose_sha256=digest(UNSAFE)))], {}, "include"),
        ([manifest(replace(RELEASE, compose_sha256=digest(FOREIGN)))], {}, "not this log's"),
        (
            [manifest(replace(RELEASE, images=(tdx_image(version="v9"),)))],
            {},
            "not in the registry",
        ),
        ([manifest(replace(RELEASE, images=(tdx_image("dev"),)))], {}, "no production image"),
        ([manifest(replace(RELEASE, models=RELEASE.models[:1]))], {}, "models"),
        ([manifest(RELEASE)], {f"compose/{digest(COMPOSE)}": 404}, "answered 404"),
        ([manifest(RELEASE)], {f"compose/{digest(COMPOSE)}": UNSAFE}, "another digest"),
        ([manifest(RELEASE)], {f"compose/{digest(BACKEND)}": 404}, "answered 404"),
        ([manifest(LOOSE_RELEASE)], {}, "needs its digest"),
        ([with_key(b"one"), manifest(), with_key(b"two")], {}, "token key"),
        ([b"not JSON"], {}, "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_finding_fails_every_run_even_once_withdrawn(world, entries, files, finding):
    bad = len(entries) - 1
    for log in (entries, [*entries, manifest()]):
        with pytest.raises(VerificationError, match=f"first in entry {bad}"):
            await world.check(log, files)
        (line,) = [line for line in world.said if "FINDING" in line]
        assert line.startswith(f"entry {bad}: ")
        assert finding in line
    await world.check(log, files, since=bad + 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"roster":', b'"roster":"%b","roster":' % (b"0" * 64)),
        (b'"releases":', b'"rele\\u0061ses":[],"releases":'),
        (b'"serial":', b'"serial":1,"serial":'),
        (b'"a2V5cw=="', b'"a2V5cx=="'),
    ],
)
async def test_an_entry_that_could_be_read_in_two_ways_is_a_finding(world, old, new):
    plain = with_key(b"keys")
    assert from_json(plain.replace(old, new), Entry, "") == from_json(plain, Entry, "")
    with pytest.raises(VerificationError, match="findings: 1, the first in entry 1"):
        await world.check([plain, plain.replace(old, new)])
    assert "canonical JSON" in world.said[-1]


@pytest.mark.parametrize("since", [2, 3])
@pytest.mark.parametrize("witnessed", [2, 4])
async def test_the_entry_in_force_cannot_be_passed_over(world, since, witnessed):
    entries = [manifest(), manifest(replace(RELEASE, gpu=True)), *filler(2)][:witnessed]
    files = MemoryLog(entries[:2]).files() | {VIEW: MemoryLog(entries).note().encode()}
    with pytest.raises(ConfigError, match="entry 1, which is in force"):
        await world.check(entries, files, since=since)
    with pytest.raises(VerificationError, match="first in entry 1"):
        await world.check(entries, files)


@pytest.mark.parametrize("known", [1, 2])
async def test_a_token_key_that_is_dated_back_is_a_finding(world, known):
    entries = rotations(NOW - 20 * WEEK, NOW - 19 * WEEK)
    await world.check(entries[:known])
    with pytest.raises(VerificationError, match=f"first in entry {known}"):
        await world.check(entries[: known + 1], now=NOW + 60)
    assert "dated before it was published" in world.said[-1]


async def test_a_standing_finding_makes_no_honest_key_look_dated_back(world):
    entries = [*rotations(NOW), b"not JSON", rotations(NOW, NOW + WEEK)[-1]]
    await world.check(entries[:2])
    for weeks in (1, 3, 4):
        with pytest.raises(VerificationError, match="findings: 1, the first in entry 2"):
            await world.check(entries, now=NOW + weeks * WEEK)


async def test_keys_that_came_while_it_was_off_are_no_finding(world):
    entries = rotations(*range(NOW, NOW + 4 * WEEK, WEEK))
    await world.check(entries[:2])
    await world.check(entries, now=NOW + 9 * WEEK)


async def test_keys_that_a_lagging_mirror_shows_late_are_no_finding(world):
    entries = rotations(NOW, NOW + WEEK)
    check = partial(world.check, cosigned=NOW + WEEK - 1, max_age=3 * DAY)
    await check(entries[:2], now=NOW + WEEK + 2 * DAY)
    with pytest.raises(VerificationError):
        await check(entries[:2], now=NOW + 3 * WEEK)
    await world.check(entries, now=NOW + 3 * WEEK, max_age=3 * DAY)


async def test_a_revocation_is_remembered_between_runs(world):
    entries = [manifest(RELEASE), manifest(), manifest(RELEASE)]
    await world.check(entries[:2])
    with pytest.raises(VerificationError, match="first in entry 2"):
        await world.check(entries)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("seen_by", ["witness", "monitor"])
async def test_a_fork_is_reported_with_both_checkpoints(world, seen_by, size):
    other = MemoryLog([entry(node="other"), *filler(size)[1:]])
    if seen_by == "monitor":
        await world.check(other.entries)
    with pytest.raises(VerificationError, match=r"forked|hides") as caught:
        await world.check(filler(3), {VIEW: other.note().encode()} if seen_by == "witness" else {})
    assert caught.value.check == "consistency"
    (proof,) = world.state.glob("*.json")
    kept = [note.parse(text.encode()) for text in json.loads(proof.read_bytes())["checkpoints"]]
    roots = {LOG.verifier.open_checkpoint(signed).root for signed in kept}
    assert roots == {other.root, MemoryLog(filler(3)).root}


def fill_disk(monkeypatch, after=0):
    """Lets so many more files be replaced."""
    left = [os.replace] * after

    def replace_unless_full(*paths):
        if not left:
            raise OSError(errno.ENOSPC, "No space left on device")
        left.pop()(*paths)

    monkeypatch.setattr(os, "replace", replace_unless_full)


async def test_a_full_disk_hides_neither_a_fork_nor_its_proof(world, monkeypatch):
    other = MemoryLog([entry(node="other"), *filler(3)[1:]])
    await world.check(other.entries)
    fill_disk(monkeypatch)
    with pytest.raises(VerificationError, match=r"has forked.*No space left") as caught:
        await world.check(filler(3))
    assert caught.value.check == "consistency"
    kept = json.loads(world.said[-1].removeprefix("proof: "))["checkpoints"]
    roots = {LOG.verifier.open_checkpoint(note.parse(text.encode())).root for text in kept}
    assert roots == {other.root, MemoryLog(filler(3)).root}


@pytest.mark.parametrize("after", [0, 1])
async def test_a_full_disk_hides_no_finding_and_fails_a_clean_pass(world, monkeypatch, after):
    fill_disk(monkeypatch, after)
    with pytest.raises(VerificationError, match="first in entry 0"):
        await world.check([b"not JSON"])
    assert any("No space left" in line for line in world.said)
    with pytest.raises(StateError, match="No space left"):
        await world.check([b"not JSON", manifest()], since=1)


async def test_a_slow_clock_is_named(world):
    with pytest.raises(VerificationError, match=r"at 20\S+, and it is 20\S+ by this device's"):
        await world.check(filler(1), now=NOW - 600, cosigned=NOW)


async def test_an_entry_that_only_a_witness_has_seen_is_checked_too(world):
    entries = [*filler(2), manifest(replace(RELEASE, gpu=True))]
    files = {"checkpoint": MemoryLog(filler(2)).note().encode()}
    with pytest.raises(VerificationError, match="first in entry 2"):
        await world.check(entries, files | {VIEW: MemoryLog(entries).note().encode()})


async def test_a_rollback_is_reported(world):
    await world.check(filler(3))
    with pytest.raises(VerificationError, match="rolled back from 3 entries to 2"):
        await world.check(filler(3), MemoryLog(filler(2)).files())


@pytest.mark.parametrize("times", [{}, {"b": NOW}, {"a": NOW - TRUST.max_age - 1}, {"a": NOW}])
async def test_only_a_witnesss_fresh_cosignature_shows_its_view(world, times):
    """The publisher chose the witness's address, and so may answer there itself."""
    await world.check(filler(1), {VIEW: MemoryLog(filler(1)).note(times).encode()})
    assert ("was not compared" in world.said[0]) == (times != {"a": NOW})


@pytest.mark.parametrize(("age", "doubted"), [(600, False), (601, True)])
async def test_a_quorum_of_ten_minutes_ago_may_hide_later_entries(world, age, doubted):
    held_back = MemoryLog(filler(1)).note({"a": NOW - age, "b": NOW - age}).encode()
    await world.check(filler(1), {"checkpoint": held_back, VIEW: held_back})
    assert any("shows later entries only to nodes" in line for line in world.said) == doubted


async def test_a_witness_cannot_frame_the_log(world):
    forged = MemoryLog([entry("forged")], Signer.generate(LOG.verifier.name, KeyType.ED25519))
    await world.check(filler(1), {VIEW: forged.note().encode()})
    assert "was not compared" in world.said[0]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"checkpoint": MemoryLog(filler(2)).note({"a": NOW}).encode()}, "too few witnesses"),
        ({"tile/0/000.p/2": bytes(64)}, "do not give"),
        ({"tile/entries/000.p/2": bytes(4)}, "not the checkpoint's"),
    ],
)
async def test_files_that_clients_would_refuse_are_reported(world, files, reason):
    with pytest.raises(VerificationError, match=reason):
        await world.check(filler(2), files)


async def test_an_outage_skips_no_entry(world):
    with pytest.raises(NetworkError):
        await world.check([manifest(RELEASE)], {f"compose/{digest(COMPOSE)}": 503})
    await world.check([manifest(RELEASE)])
    assert f"compose/{digest(COMPOSE)}" in world.asked


async def test_a_large_change_is_counted_and_a_roster_is_fetched_once(world):
    nodes = tuple(Node(f"n{n}", f"{n:032x}") for n in range(5000))
    await world.check(
        [manifest(nodes=nodes), manifest(RELEASE, nodes=nodes), manifest(RELEASE, nodes=nodes[1:])]
    )
    lines = [line for line in world.said if line.startswith("entry")]
    assert len(lines) == 23
    assert "4,980 added, 0 changed, 0 withdrawn; the log's roster/" in lines[20]
    assert lines[22] == f"entry 2: - node n0 on hardware {'0' * 32}"
    assert sum(path.startswith("roster/") for path in world.asked) == 2


SPY = b'{"name":"spy","hardware_id":"0000000000000000","models":[],"backends":[]}'
EMPTY = b'{"version":1,"nodes":[]}'


@pytest.mark.parametrize(
    ("named", "served", "finding"),
    [
        (EMPTY, 404, "answered 404"),
        (EMPTY, EMPTY + b" ", "not the one that the manifest names"),
        (b'{"version":1,"nodes":[%b],"nodes":[]}' % SPY, None, "roster is not in canonical JSON"),
        (b'{"version":1,"nodes":[%b,%b]}' % (SPY, SPY), None, "listed twice"),
        (b'{"version":2,"nodes":[]}', None, "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_roster_is_a_finding_and_hides_no_release(world, named, served, finding):
    logged = to_json(Entry(2, (RELEASE,), digest(named), None))
    with pytest.raises(VerificationError, match="findings: 1, the first in entry 0"):
        await world.check([logged], {f"roster/{digest(named)}": served or named})
    assert finding in world.said[-1]
    assert any("+ release v1" in line for line in world.said)


@pytest.mark.parametrize(
    "fields",
    [
        {"nodes": [{"name": "n", "hardware_id": "0" * 32, "backends": []}]},
        {"releases": [RELEASE]},
        {"roster": "0" * 64},
    ],
    ids=["backends", "workload", "roster"],
)
async def test_an_entry_of_version_1_has_none_of_the_later_fields(world, fields):
    plain = {"version": 1, "releases": [], "nodes": [], "tokens": None}
    with pytest.raises(VerificationError, match="findings: 1, the first in entry 1"):
        await world.check([to_json(plain), to_json(plain | fields)])
    assert "unknown field" in world.said[-1]


def test_a_releases_own_fields_are_told():
    model = RELEASE.models[0]
    assert "extra fields user_id" in describe._model(replace(model, extra_fields=("user_id",)))
