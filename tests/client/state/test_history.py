import json
import multiprocessing
import os
import random
from base64 import b64decode
from dataclasses import replace

import msgspec
import pytest

from support.tlog import LOG, NOW, ORIGIN, TRUST, WITNESSES, MemoryLog, entry, filler
from underseal._state import directory
from underseal._state.history import History, MissingTiles
from underseal_core.errors import StateError, VerificationError
from underseal_core.schema import to_json
from underseal_core.tlog import note
from underseal_core.tlog.keys import KeyType, Signer
from underseal_core.tlog.tree import Tree
from underseal_core.verify.log import verify
from underseal_net.storage.record_file import Stored


def log_of(size):
    return MemoryLog(filler(size))


def observe(log, tiles=None):
    """As a new process would: returns the deciding head, and the tiles that it had to ask for."""
    history, head = History(TRUST), log.head()
    try:
        return history.observe(head, {}), ()
    except MissingTiles as missing:
        fetched = {path: (tiles or log.tiles)[path] for path in missing.paths}
        return history.observe(head, fetched), missing.paths


def names(head):
    return [release.name for release in head.manifest.releases]


def proofs():
    return list(directory.state_directory().glob("logs/*.json"))


def state_file():
    (path,) = directory.state_directory().glob("logs/*.state")
    return path


def test_the_newest_head_is_kept_and_seen_by_others():
    watcher = History(TRUST)
    assert watcher.newest() is None
    for size in (1, 2, 200):
        head, asked = observe(log_of(size))
        assert (head.size, asked) == (size, ())
        assert (watcher.newest().size, watcher.newest().root) == (size, log_of(size).root)
    assert watcher.newest() is watcher.newest()
    assert state_file().stat().st_mode & 0o077 == state_file().parent.stat().st_mode & 0o077 == 0


def test_new_cosignatures_extend_a_head_without_a_write():
    history, head = History(TRUST), log_of(3).head()
    history.observe(head, {})
    before = state_file().stat().st_ino
    assert history.observe(replace(head, expires=head.expires + 9), {}).expires == head.expires + 9
    assert state_file().stat().st_ino == before


def test_catching_up_on_ten_thousand_manifests():
    observe(log_of(1))
    log = log_of(10_000)
    head, asked = observe(log)
    assert (head.size, asked) == (10_000, ("tile/0/000",))
    # Near that size, this one has the widest tiles.
    for stapled in (log.stapled(), log_of(10_239).stapled()):
        assert len(to_json(msgspec.structs.replace(stapled, manifest=b""))) < 32 << 10


def test_a_rollback_does_not_bring_a_revoked_release_back():
    entries = [entry("bad", "good"), entry("good")]
    observe(MemoryLog(entries))
    head, _ = observe(MemoryLog(entries[:1]))
    assert (head.size, names(head), head.expires) == (2, ["good"], NOW + TRUST.max_age)
    assert History(TRUST).newest().size == 2


def test_a_revoked_release_stays_revoked_when_the_log_lists_it_again():
    entries = [entry("bad"), entry(), entry("bad", "good"), entry("good", "bad", "new")]
    seen = [names(observe(MemoryLog(entries[:size]))[0]) for size in (1, 2, 3, 3, 4, 1)]
    assert seen == [["bad"], [], ["good"], ["good"], ["good", "new"], ["good", "new"]]
    assert names(History(TRUST).newest()) == ["good", "new"]


def test_a_node_that_lags_across_a_tile_is_not_asked_for_it():
    observe(log_of(255))
    assert observe(log_of(257))[1] == ("tile/0/000",)
    observe(log_of(258))
    head, asked = observe(log_of(255))
    assert (head.size, asked) == (258, ())


@pytest.mark.parametrize(
    ("seen", "shown"), [(5, 5), (5, 9), (9, 5), (5, 600), (600, 5), (256, 512), (512, 512)]
)
def test_a_split_view_is_refused_and_the_proof_is_kept(seen, shown):
    honest, forked = log_of(seen), MemoryLog([entry("special"), *filler(shown)[1:]])
    observe(honest)
    with pytest.raises(VerificationError, match="forked") as caught:
        observe(forked, forked.tiles | honest.tiles)
    assert caught.value.check == "consistency"
    assert History(TRUST).newest().root == honest.root

    (path,) = proofs()
    assert str(path) in caught.value.detail
    proof = json.loads(path.read_bytes())
    old, new = (LOG.verifier.open_checkpoint(note.parse(c.encode())) for c in proof["checkpoints"])
    assert {old.root, new.root} == {honest.root, forked.root}
    tree = Tree.of(new.size, new.root, {p: b64decode(tile) for p, tile in proof["tiles"].items()})
    assert tree.root_at(old.size) != old.root


@pytest.mark.parametrize("tile", [bytes(8192), b"", b"<html>"], ids=len)
def test_a_bad_tile_is_the_nodes_failure_and_no_fork(tile):
    observe(log_of(5))
    with pytest.raises(VerificationError, match="the node sent a bad tile"):
        observe(log_of(300), {"tile/0/000": tile})
    assert (History(TRUST).newest().size, proofs()) == (5, [])
    assert observe(log_of(300))[0].size == 300


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-10],
        lambda data: data.replace(b'"size":3', b'"size":2'),
        lambda data: bytes(len(data)),
    ],
)
def test_a_damaged_file_is_an_error_and_stays(damage):
    observe(log_of(3))
    damaged = damage(state_file().read_bytes())
    state_file().write_bytes(damaged)
    for use in (History(TRUST).newest, lambda: observe(log_of(4))):
        with pytest.raises(StateError, match=r"is damaged.*delete it"):
            use()
    assert state_file().read_bytes() == damaged


def test_a_folder_that_cannot_be_used_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StateError, match="Not a directory"):
        History(TRUST, tmp_path / "file").observe(log_of(1).head(), {})


def test_state_follows_the_logs_key_and_not_its_witnesses():
    def newest(old, new):
        return History(
            msgspec.structs.replace(TRUST, policy=TRUST.policy.replace(old, new))
        ).newest()

    observe(log_of(3))
    assert newest("most 2", "most 3").size == 3
    assert newest(LOG.verifier.vkey, Signer.generate(ORIGIN, KeyType.ED25519).verifier.vkey) is None


def test_processes_never_move_each_other_backwards():
    heads = [log_of(size).head() for size in range(1, 41)]
    context = multiprocessing.get_context("fork")
    start = context.Barrier(4)

    def work(number):
        os.fsync = lambda _: os.sched_yield()
        history, pick = History(TRUST), random.Random(number)
        start.wait()
        for head in heads[number::4]:
            history.observe(head, {})
            assert history.observe(pick.choice(heads[: head.size]), {}).size >= head.size

    workers = [context.Process(target=work, args=(number,)) for number in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert History(TRUST).newest().size == 40


def test_a_head_that_another_process_wrote_meanwhile_is_not_overwritten(monkeypatch):
    locked = Stored.locked

    def overtaken(self):
        monkeypatch.setattr(Stored, "locked", locked)
        observe(log_of(9))
        return locked(self)

    monkeypatch.setattr(Stored, "locked", overtaken)
    assert observe(log_of(4))[0].size == History(TRUST).newest().size == 9


def test_a_head_that_was_stored_under_a_weaker_policy_admits_nothing():
    policy = f"log {LOG.verifier.vkey}\nwitness a {WITNESSES['a'].verifier.vkey}\nquorum a\n"
    weak = msgspec.structs.replace(TRUST, policy=policy)
    public = MemoryLog([entry("good")])
    hidden = MemoryLog([*public.entries, entry("good", "secret")])
    History(weak).observe(verify(hidden.stapled({"a": NOW}), weak, NOW), {})
    assert names(History(weak).observe(public.head(), {})) == ["good", "secret"]
    with pytest.raises(VerificationError, match="witnesses have not cosigned"):
        observe(public)
    assert names(observe(hidden)[0]) == ["good", "secret"]
