import pytest

from underseal_core import challenge
from underseal_core.errors import Refusal
from underseal_gateway import keys
from underseal_gateway.keys import Keys


def a_key(store):
    return next(iter(store.live[0].keys.values()))


def test_keys_rotate_and_go_within_the_hour():
    now = [0.0]
    store = Keys(lambda: now[0])
    first = store.live[0]
    for now[0], live in ((1799, 1), (1800, 2), (2699, 2), (2700, 1)):
        store.age()
        assert len(store.live) == live
    assert first not in store.live
    assert not first.keys.keys() & store.by_id.keys()


def test_no_key_ever_takes_the_id_of_the_challenge_key():
    store = Keys()
    for _ in range(100):
        store.replace()
        assert store.by_id[0] is challenge.KEY
        assert len(store.by_id) == 4


def test_a_key_goes_before_its_memory_of_requests_does(monkeypatch):
    monkeypatch.setattr(keys, "MAX_REMEMBERED", 10)
    store = Keys()
    old = a_key(store)
    for number in range(10):
        store.admit_once(old, bytes([number]))
        assert (a_key(store) is old) == (number < 4)
        with pytest.raises(Refusal, match="already received"):
            store.admit_once(old, b"\0")
    for enc in (b"one more", b"\0"):
        with pytest.raises(Refusal, match="replaced its keys"):
            store.admit_once(old, enc)
    assert old not in store.by_id.values()


def test_memory_stays_bounded_under_any_number_of_requests(monkeypatch):
    monkeypatch.setattr(keys, "MAX_REMEMBERED", 10)
    store = Keys()
    for number in range(200):
        store.admit_once(a_key(store), bytes([number]))
        assert sum(len(generation.seen) for generation in store.live) <= 15
