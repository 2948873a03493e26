"""The limits on a JSON request are the same at each size, though they are checked in three ways."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from underseal_core.errors import Refusal
from underseal_core.minimal import json_body
from underseal_core.minimal.json_body import MAX_DEPTH, MAX_DIGITS, MAX_VALUES, SAFE_TO_DECODE


def code(value, padding=0):
    try:
        json_body.read(b'{"text":"%b","value":%b}' % (b"x" * padding, value))
    except Refusal as refusal:
        return refusal.code
    return None


def lists(depth):
    return b"[" * depth + b"]" * depth


def objects(depth):
    return b'{"a":' * depth + b"0" + b"}" * depth


@pytest.mark.parametrize("padding", [0, 50_000, SAFE_TO_DECODE])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        pytest.param(lists(MAX_DEPTH - 1), None, id="deepest lists"),
        pytest.param(objects(MAX_DEPTH - 1), None, id="deepest objects"),
        pytest.param(lists(MAX_DEPTH), "too_deep", id="deeper lists"),
        pytest.param(objects(MAX_DEPTH), "too_deep", id="deeper objects"),
        pytest.param(lists(100_000), "too_deep", id="too deep to decode"),
        pytest.param(b"[" * 100 + b"]", "too_deep", id="too deep, and cut"),
        pytest.param(b"-" + b"1" * MAX_DIGITS, None, id="longest integer"),
        pytest.param(b"1" * (MAX_DIGITS + 1), "too_large", id="longer integer"),
        pytest.param(b"[0." + b"1" * MAX_DIGITS + b"]", "too_large", id="longer fraction"),
        pytest.param(b"1" * 100_000, "too_large", id="too long to decode"),
        pytest.param(b"[0,]", "invalid_json", id="no JSON"),
    ],
)
def test_depth_and_digits(value, expected, padding):
    assert code(value, padding) == expected


@given(st.lists(st.integers(1, MAX_DEPTH + 2), min_size=1, max_size=8))
def test_the_deepest_place_counts_wherever_it_is(depths):
    value, depth = b"", 1
    for wanted in (*depths, 1):
        value += b"[" * (wanted - depth) + b"0" + b"]" * (depth - wanted) + b","
        depth = wanted
    assert (code(value) == "too_deep") == (max(depths) > MAX_DEPTH)


def test_too_many_values_fit_in_a_body_that_is_decoded_first():
    assert code(b"[%b0]" % (b"0," * (MAX_VALUES - 4))) is None
    assert code(b"[%b0]" % (b"0," * MAX_VALUES)) == "too_large"
