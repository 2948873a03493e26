import itertools
import time
from contextlib import nullcontext

import pytest

import underseal
from support.service import CHAT, chat
from support.tlog import TRUST
from underseal._state import directory
from underseal._state.twins import TwinWatch
from underseal_core.errors import StateError, VerificationError
from underseal_core.verify.twins import Attested, Moment, Sighting
from underseal_net.storage import files

TICKS = itertools.count()


def see(watch, runs, names=1, machine="a"):
    for run in runs:
        sent, received = (Moment(tick, tick) for tick in (next(TICKS), next(TICKS)))
        watch.observe(machine, Sighting(run.encode(), 0, sent, received, names, Attested(b"", b"")))


def convict(watch):
    with pytest.raises(VerificationError, match="2 gateways at once") as caught:
        see(watch, "xyx")
    return caught.value.detail


def test_a_refusal_outlasts_the_process_and_spares_other_machines():
    convict(TwinWatch(TRUST))
    with pytest.raises(VerificationError, match="kept as proof"):
        see(TwinWatch(TRUST), "z")
    see(TwinWatch(TRUST), "x", machine="b")


def test_a_machine_is_cleared_by_a_roster_that_gives_it_the_names():
    watch = TwinWatch(TRUST)
    convict(watch)
    see(watch, "yxy", names=2)
    with pytest.raises(VerificationError, match="3 gateways at once"):
        see(watch, "zxy", names=2)


def test_restarts_take_no_more_memory():
    watch = TwinWatch(TRUST)
    see(watch, [f"run {number // 3}" for number in range(300)])
    assert sum(map(len, watch._seen["a"].values())) == 10


def test_proof_that_cannot_be_saved_still_counts_and_is_saved_later(monkeypatch):
    def full(*_):
        raise StateError("the disk is full")

    watch = TwinWatch(TRUST)
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_atomically", full)
        assert "the disk is full" in convict(watch)
    for each in (watch, TwinWatch(TRUST)):
        with pytest.raises(VerificationError, match="kept as proof"):
            see(each, "z")


def test_damaged_proof_is_an_error():
    convict(TwinWatch(TRUST))
    (path,) = directory.state_directory().glob("logs/*.twins-*.json")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(StateError, match="is damaged"):
        see(TwinWatch(TRUST), "z")


@pytest.mark.parametrize(("age", "twins"), [(60, True), (30, False)])
def test_a_run_that_still_answers_prompts_after_the_next_began_is_a_twin(age, twins):
    def at(seconds):
        return Moment(seconds, seconds), Moment(seconds + 1, seconds + 1)

    watch, attested = TwinWatch(TRUST), Attested(b"", b"")
    watch.observe("a", Sighting(b"old", 5, *at(0), 1, attested))
    watch.served("a", b"old", *at(60))
    watch.served("a", b"old", *at(10))  # A slow answer to an earlier prompt.
    with pytest.raises(VerificationError) if twins else nullcontext():
        watch.observe("a", Sighting(b"new", age, *at(100), 1, attested))


def test_the_client_notes_each_answered_prompt(shared):
    with underseal.Client(shared.service) as client:
        client.post(CHAT, json=chat())
        before = time.monotonic()
        client.post(CHAT, json=chat())
        watch = client._sessions.current()._verifier.cache.challenger.twins
        ((*_, last),) = (run for runs in watch._seen.values() for run in runs.values())
    assert last.sent.monotonic >= before
