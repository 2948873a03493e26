import sys

import pytest

from underseal_core.errors import Refusal
from underseal_core.protocol import challenge
from underseal_gateway.evidence import keys, seen
from underseal_gateway.evidence.keys import Keys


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


def test_a_key_id_tells_no_run_from_another_and_only_two_generations_apart():
    now = [0.0]
    store, ids = Keys(lambda: now[0]), []
    for now[0] in range(0, 6 * 1800, 1800):
        store.age()
        ids.append(sorted(store.live[0].keys))
    assert ids == [[1, 2, 3], [4, 5, 6]] * 3
    store.replace()
    assert sorted(store.by_id) == sorted(Keys().by_id) == [0, 1, 2, 3]


def test_a_flood_neither_forces_a_key_out_nor_makes_it_forget():
    store, flood = Keys(), 110_000
    key = a_key(store)
    store.admit_once(key, b"first")
    (generation,) = store.live
    new = sum(generation.seen.add(number.to_bytes(4)) for number in range(flood))
    store.age()
    assert store.live == [generation]
    with pytest.raises(Refusal, match="already received"):
        store.admit_once(key, b"first")
    assert new >= flood - 1  # Very rarely, one is taken for a copy.
    assert not any(generation.seen.add(number.to_bytes(4)) for number in range(0, flood, 7))
    buckets = generation.seen._buckets
    assert sum(map(len, buckets)) == seen.MARK_SIZE * (new + 1)
    assert sys.getsizeof(buckets) + sum(map(sys.getsizeof, buckets)) < 4 << 20


def test_nobody_can_work_out_the_mark_of_a_request():
    first, second = seen.SeenRequests(), seen.SeenRequests()
    first.add(b"enc")
    second.add(b"enc")
    assert first._buckets != second._buckets


def test_a_key_goes_before_its_memory_of_requests_does(monkeypatch):
    monkeypatch.setattr(keys, "MAX_REMEMBERED", 10)
    store = Keys()
    old = a_key(store)
    for number in range(10):
        store.age()
        assert a_key(store) is old
        store.admit_once(old, bytes([number]))
    with pytest.raises(Refusal, match="already received"):
        store.admit_once(old, b"\0")
    store.age()
    for enc in (b"one more", b"\0"):
        with pytest.raises(Refusal, match="replaced its keys"):
            store.admit_once(old, enc)
    assert old not in store.by_id.values()
    assert [len(generation.seen) for generation in store.live] == [0]
