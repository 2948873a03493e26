"""A relay that controls all other traffic tries to learn what became of one user's request."""

import math
import random

import pytest

from underseal_gateway.monitoring import noise

TRIALS = 2000


def odds(happens, extra):
    source = random.Random(1)
    return sum(happens(extra, source) for _ in range(TRIALS)) / TRIALS


def count_moves(own_requests):
    return lambda extra, source: noise.Count(source).show(own_requests + extra) > 0


def count_moves_in_time(extra, source):
    count = noise.Count(source)
    return any(count.show(noise.STEP - 20 + extra) for _ in range(10))


def count_passes_the_relays_own(extra, source):
    return noise.Count(source).show(1000 + extra) > 1000


def level_rises(extra, source):
    return noise.level(noise.LEVEL_STEP - 1 + extra, source) > 0


@pytest.mark.parametrize(
    "happens",
    [count_moves(noise.STEP - 1), count_moves_in_time, count_passes_the_relays_own, level_rises],
)
def test_one_request_hardly_changes_the_odds(happens):
    """Without noise, each of these would be certain with the request and impossible without."""
    without, with_it = odds(happens, 0), odds(happens, 1)
    assert 0.2 < without < 0.8
    assert 1 < with_it / without < math.exp(3 / 8)


def test_a_quiet_node_shows_nothing_for_a_day():
    count = noise.Count(random.Random(1))
    assert {count.show(minute // 100) for minute in range(1440)} == {0}


def test_a_busy_nodes_count_never_falls_and_stays_near_the_truth():
    count = noise.Count(random.Random(1))
    shown = [count.show(50 * minute) for minute in range(1440)]
    assert shown == sorted(shown)
    assert shown[-1] == pytest.approx(50 * 1440, rel=0.02)
