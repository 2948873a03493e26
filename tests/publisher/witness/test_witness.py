import asyncio
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.data import data_json
from support.publishing import create, fetched, killed_at, metrics, remote_witness
from support.tlog import LOG, NOW, ORIGIN, MemoryLog, entry, filler
from support.wire import until
from underseal_core.errors import ConfigError, StateError
from underseal_core.schema import digest
from underseal_core.tlog import checkpoint, merkle, note, text
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.keys import KeyType, Signer
from underseal_core.tlog.note import Note
from underseal_core.tlog.tree import Tree
from underseal_publisher.witness import server
from underseal_publisher.witness.witness import MAX_REQUEST, Witness

THREE, FIVE = MemoryLog(filler(3)), MemoryLog(filler(5))


def request(old, log):
    path = Tree.of(log.size, log.root, log.tiles).consistency_proof(min(old, log.size))
    return text.encode_numbered_path("old", old, path, log.note({}).encode())


def last_seen(witness):
    return checkpoint.parse(note.parse(witness.last_checkpoint(digest(ORIGIN.encode()))))


@pytest.fixture
def witness(tmp_path):
    witness = Witness.create(tmp_path / "witness", "witness.test")
    witness.add_log(LOG.verifier.vkey)
    assert witness.add_checkpoint(request(0, THREE), NOW)[0] == 200
    return witness


@pytest.mark.parametrize("kind", [KeyType.ED25519_COSIGNATURE, KeyType.MLDSA44_COSIGNATURE])
async def test_the_published_requests(tmp_path, kind):
    vectors = data_json("tlog/witness-requests.json")
    view = f"/{digest(vectors['origin'].encode())}/checkpoint"
    async with (
        remote_witness(tmp_path, "witness.test", kind) as (witness, (_, url)),
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
    ):
        witness.add_log(vectors["log_vkey"])
        assert (await http.get(view)).status_code == 404
        for step in vectors["steps"]:
            answer = await http.post("/add-checkpoint", content=step["body"])
            assert answer.status_code in (step["status"], step.get("also_acceptable"))
            if answer.status_code == 200:
                signed = note.parse(step["body"].encode().partition(b"\n\n")[2])
                cosigned = signed.signed(note.parse_signatures(answer.content))
                assert witness.key.verify(cosigned) > 0
                assert (await http.get(view)).content == cosigned.encode()
            if answer.status_code == 409:
                assert answer.headers["content-type"] == "text/x.tlog.size"
                assert answer.text == f"{checkpoint.parse(cosigned).size}\n"
        too_large = await http.post("/add-checkpoint", content=bytes(MAX_REQUEST + 1))
        assert too_large.status_code == 413


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (request(3, MemoryLog([entry("fork"), *filler(2)])), 422),
        (request(3, MemoryLog([entry("fork"), *filler(4)])), 422),
        (request(3, MemoryLog(filler(2))), 400),
        (request(2, MemoryLog(filler(2))), 409),
        (request(0, FIVE), 409),
        (request(3, MemoryLog(filler(5), Signer.generate(ORIGIN, KeyType.ED25519))), 403),
        (request(3, FIVE).replace(b"\n5\n", b"\n6\n"), 403),
        (request(3, FIVE).replace(b"releases\n", b"other\n"), 404),
        (b"old 3\n" + b"A" * 43 + b"=\n\n" + THREE.note({}).encode(), 422),
        (b"old 3\n" + (b"A" * 43 + b"=\n") * 64 + b"\n" + FIVE.note({}).encode(), 400),
        (b"", 400),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_a_split_view_a_rollback_or_a_forgery_is_not_cosigned(witness, body, status):
    assert witness.add_checkpoint(body, NOW)[0] == status
    assert last_seen(witness) == (ORIGIN, 3, THREE.root)


def test_a_first_checkpoint(tmp_path):
    def status(root, path=()):
        unsigned = Note(Checkpoint(ORIGIN, 0, root).encode(), ())
        signed = unsigned.signed([LOG.sign(unsigned)]).encode()
        return witness.add_checkpoint(text.encode_numbered_path("old", 0, path, signed), NOW)[0]

    witness = Witness.create(tmp_path, "witness.test")
    witness.add_log(LOG.verifier.vkey)
    assert status(bytes(32)) == status(merkle.EMPTY_ROOT, [bytes(32)]) == 422
    assert status(merkle.EMPTY_ROOT) == 200


def test_the_same_checkpoint_gets_a_new_time(witness):
    _, line = witness.add_checkpoint(request(3, THREE), NOW + 60)
    assert witness.key.verify(THREE.note({}).signed(note.parse_signatures(line))) == NOW + 60


def test_of_racing_branches_just_one_is_cosigned(witness):
    branches = [MemoryLog([*filler(3), entry(f"branch{n}")]) for n in range(6)]
    bodies = [request(3, log) for log in branches]
    with ThreadPoolExecutor(6) as pool:
        statuses = list(pool.map(lambda body: witness.add_checkpoint(body, NOW)[0], bodies))
    assert sorted(statuses) == [200, *[409] * 5]
    assert last_seen(witness).root == branches[statuses.index(200)].root


def test_a_witness_killed_at_any_step_has_the_old_state_or_the_new(witness, tmp_path):
    sizes = []
    for step in itertools.count():
        folder = shutil.copytree(tmp_path / "witness", tmp_path / f"run{step}")
        killed = killed_at(step, lambda f=folder: Witness(f).add_checkpoint(request(3, FIVE), NOW))
        again = Witness(folder)
        sizes.append(size := last_seen(again).size)
        assert again.key == witness.key
        fork = MemoryLog([*filler(size - 1), entry("fork"), entry()])
        assert again.add_checkpoint(request(size, fork), NOW)[0] == 422
        assert again.add_checkpoint(request(size, FIVE), NOW)[0] == 200
        if not killed:
            break
    assert sizes == [3, 3, 5, 5]


def test_nothing_is_cosigned_that_could_not_be_stored(witness, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(StateError, match="No space"):
        witness.add_checkpoint(request(3, FIVE), NOW)


def test_its_memory_cannot_be_reset_under_the_same_key(witness, tmp_path):
    witness.add_log(LOG.verifier.vkey)
    assert last_seen(witness).size == 3
    with pytest.raises(ConfigError, match="another key"):
        witness.add_log(Signer.generate(ORIGIN, KeyType.ED25519).verifier.vkey)
    with pytest.raises(ConfigError, match="already holds"):
        Witness.create(tmp_path / "witness", "witness.test")
    (tmp_path / "witness/witness.state").write_bytes(b"")
    with pytest.raises(StateError, match="new key"):
        witness.add_checkpoint(request(0, FIVE), NOW)
    (tmp_path / "witness/witness.state").unlink()
    with pytest.raises(ConfigError, match="holds no witness"):
        witness.add_checkpoint(request(0, FIVE), NOW)


async def slow_upload(listener, sent):
    reader, writer = await asyncio.open_connection("127.0.0.1", listener.port)
    head = b"POST /add-checkpoint HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % MAX_REQUEST
    writer.write(head + bytes(sent))
    return reader, writer


async def test_a_fast_start_buys_a_body_no_more_time(witness, monkeypatch):
    monkeypatch.setattr(server, "WITNESS_BODY_TIME", 0.2, raising=False)
    async with server.witnessing(witness, "127.0.0.1:0") as listener:
        reader, writer = await slow_upload(listener, 200_000)
        answer = asyncio.create_task(reader.readline())
        for _ in range(300):
            writer.write(b"x")
            await asyncio.wait([answer], timeout=0.05)
        writer.close()
        assert b" 408 " in await answer


async def test_a_hundred_slow_bodies_leave_room_for_a_log(witness, monkeypatch):
    monkeypatch.setattr(server, "WITNESS_BODY_TIME", 60, raising=False)
    async with server.witnessing(witness, "127.0.0.1:0") as listener:
        assert listener.limits.requests > 100
        slow = [await slow_upload(listener, 1) for _ in range(100)]
        await until(lambda: len(listener.active) == len(slow))
        async with httpx.AsyncClient(base_url=listener.url, trust_env=False, timeout=60) as http:
            assert (await http.post("/add-checkpoint", content=request(3, FIVE))).status_code == 200
        for _, writer in slow:
            writer.close()


async def test_it_reports_on_itself(tmp_path, port):
    witness = Witness.create(tmp_path / "own", "w.test")
    async with server.witnessing(witness, "127.0.0.1:0", f"127.0.0.1:{port}") as listener:
        line = witness.key.vkey, listener.url
        publisher = await asyncio.to_thread(create, tmp_path / "log", witnesses=[line])
        witness.add_log(publisher.vkey)
        await asyncio.to_thread(publisher.cosign)
        found = await metrics(port)
        assert found.pop("witness_last_cosigned_timestamp_seconds") > 0
        assert {name for name, value in found.items() if value == 1} == {
            "witness_logs",
            *(f"witness_requests_total {n}" for n in ("unknown_log", "wrong_size", "cosigned")),
        }
        assert (await fetched(f"{listener.url}/healthz")).status_code == 200
        (tmp_path / "own/witness.state").write_text("damaged")
        await asyncio.to_thread(publisher.cosign)
        assert (await metrics(port))["witness_requests_total failed"] == 1
        assert (await fetched(f"{listener.url}/healthz")).status_code == 503
