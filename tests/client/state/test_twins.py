import itertools

import pytest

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
