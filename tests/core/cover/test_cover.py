import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.covered import Reader
from support.sealing import cuts, drain, every_split, split
from underseal_core import bhttp, cover
from underseal_core.cover import FRAME, SECOND, Mode, Shaper, Unshaper
from underseal_core.errors import FormatError, Refusal, Truncated

SSE = "text/plain"  # Not coded, so these tests choose how much waits.
DONE = b"data: [DONE]\n\n"
HEAD = b"\1\0\6\0\xc8\0\0\0x"

both_modes = pytest.mark.parametrize("mode", Mode)


def shape(mode, sizes, *, status=200, close=Shaper.end):
    """The ticks of an answer that has `sizes[i]` bytes ready for tick i + 1, and closes there."""
    shaper = Shaper(mode)
    ticks = [shaper.tick()]
    shaper.head(status, SSE)
    for index, size in enumerate(sizes):
        if index:
            ticks.append(shaper.tick())
        shaper.data(piece(size))
    close(shaper)
    while not shaper.finished:
        ticks.append(shaper.tick())
    return ticks


def piece(size):
    return random.Random(size).randbytes(size)


def frames(ticks):
    return [len(tick) / FRAME for tick in ticks]


def test_the_request_field():
    for mode in Mode:
        assert cover.requested_mode([("a", "b"), cover.request_field(mode)]) is mode
    assert cover.requested_mode([("accept-encoding", "gzip")]) is None
    for fields in (
        [(cover.CODING, "other")],
        [("underseal-cover-v3", "stream")],
        [cover.request_field(mode) for mode in Mode],
    ):
        with pytest.raises(Refusal):
            cover.requested_mode(fields)


def test_a_client_of_version_1_is_told_to_upgrade():
    with pytest.raises(Refusal, match="upgrade the client"):
        cover.requested_mode([("underseal-cover-v1", "stream")])


def test_the_head_carries_a_wait_and_a_code():
    shaper, reader = Shaper(Mode.STREAM), Reader()
    shaper.head(503, SSE, 30, "model_down")
    reader.feed(shaper.tick())
    assert reader.head == cover.Head(503, SSE, retry_after=30, code="model_down")


sizes = st.lists(
    st.sampled_from([0, 1, 250, 4000, 65535, 65536, 140_000]) | st.integers(70, 135),
    min_size=1,
    max_size=10,
)


@both_modes
@given(sizes, cuts)
def test_round_trip(mode, sizes, offsets):
    ticks = shape(mode, sizes, status=429)
    reader = Reader()
    assert drain(reader, split(b"".join(ticks), offsets)) == b"".join(map(piece, sizes))
    assert reader.head == (429, SSE, None, None)
    assert reader.decoder.head == (200, (("content-encoding", cover.CODING),))


def test_every_split():
    content = drain(bhttp.ResponseDecoder(), shape(Mode.STREAM, [5, 7]))[:400]
    for pieces in every_split(content[60:]):
        assert drain(Unshaper(), pieces) == piece(5) + piece(7)


@given(sizes)
def test_nothing_waits_for_more_than_a_second(sizes):
    shaper, reader = Shaper(Mode.STREAM), Reader()
    shaper.head(200, SSE)
    seen = [0]
    for size in [*sizes, *[0] * (SECOND + 2)]:
        shaper.data(piece(size))
        seen.append(seen[-1] + len(reader.feed(shaper.tick())))
    for tick in range(1, len(sizes) + 1):
        assert seen[tick + SECOND + 1] >= sum(sizes[:tick])


@both_modes
@pytest.mark.parametrize("size", [0, *range(70, 135), 65530, 70_000])
def test_the_closing_event_comes_only_with_the_end(mode, size):
    shaper, reader = Shaper(mode), Reader()
    shaper.head(200, "text/event-stream")
    shaper.data(b"x" * size + DONE)
    shaper.end(len(DONE))
    sent = b"".join(shaper.tick() for _ in iter(lambda: shaper.finished, True))
    outputs = (reader.feed(sent[start : start + 7]) for start in range(0, len(sent), 7))
    assert next(data for data in outputs if data.strip(b"x")).endswith(DONE)
    assert reader.ended


@pytest.mark.parametrize("trailing", [7000, 70_000])
def test_large_closing_events_do_not_mark_the_end(trailing):
    streams = [shape(Mode.STREAM, [20] * length + [trailing]) for length in range(39, 47)]
    [seen] = {tuple(frames(ticks)) for ticks in streams}
    assert seen[:-1] == (1,) * 47


def test_streams_of_one_duration_look_alike():
    rng = random.Random(1)
    streams = [
        shape(Mode.STREAM, [rng.choice([0, 30, 200]) for _ in range(30)] + [0] * n, status=status)
        for n in range(10, 18)
        for status in (200, 500)
    ]
    streams.append(shape(Mode.STREAM, [0] * 41, close=Shaper.abort))
    assert {tuple(frames(ticks)) for ticks in streams} == {(1,) * 48}


def test_an_overflow_is_a_power_of_two_and_then_a_class():
    for size, burst in [(3100, 1), (3300, 32), (4100, 64), (16_000, 128), (17_000, 143)]:
        assert frames(shape(Mode.STREAM, [0, size, 0]))[2] == burst


def test_one_large_event_buys_no_filler():
    counts = frames(shape(Mode.STREAM, [1 << 20] + [20] * 500))
    assert counts[1] <= 1.12 * 8200
    assert set(counts[2:]) == {1}


def test_a_model_above_its_rate_gets_a_higher_one_and_loses_it_when_it_slows():
    counts = frames(shape(Mode.STREAM, [900] * 300 + [20] * 300))
    assert set(counts[100:300]) == {8}
    assert set(counts[400:]) == {1}


@given(st.lists(st.sampled_from([0, 500, 3300, 7000, 30_000, 220_000]), max_size=30))
def test_filler_above_the_starting_rate_is_in_proportion_to_data(sizes):
    ticks = shape(Mode.STREAM, sizes + [0] * 150)
    assert sum(map(len, ticks)) - FRAME * len(ticks) <= 6 * sum(sizes)


def test_the_rate_does_not_fall_after_the_end():
    early, late = (frames(shape(Mode.STREAM, [900] * length)) for length in (1610, 1720))
    assert early == late


@pytest.mark.parametrize("length", [1, 7, 8, 100, 135, 136, 750, 1000])
def test_ticks_are_rounded_up(length):
    count = len(shape(Mode.STREAM, [20] * length))
    assert count % 8 == 0
    assert length < count <= max(length + 8, length * 1.08)


def test_holding_shows_a_frame_each_second_and_then_a_class():
    rng = random.Random(2)
    seen = set()
    for length in range(104, 110):
        ticks = shape(Mode.HOLD, [rng.randrange(4, 16) for _ in range(length)])
        reader = Reader()
        assert b"".join(map(reader.feed, ticks[:-1])) == b""
        assert reader.head is None
        assert length < len(ticks) <= length * 1.06
        seen.add(tuple(frames(ticks)))
    assert seen == {(*(((1,) + (0,) * (SECOND - 1)) * 5)[:109], 16)}


def test_an_answer_ready_at_the_first_tick_leaves_at_once():
    counts = set()
    for size in [0, 1900, *range(100_000, 200_000, 1000)]:
        shaper = Shaper(Mode.HOLD)
        shaper.head(200, "application/json")
        shaper.data(piece(size))
        shaper.end()
        tick = shaper.tick()
        assert shaper.finished
        assert drain(Reader(), [tick]) == piece(size)
        assert len(tick) <= max(2048, size * 1.12)
        counts.add(len(tick))
    assert min(counts) == 2048
    assert len(counts) <= 9


@both_modes
def test_an_abort_raises_after_the_data_before_it(mode):
    reader = Reader()
    ticks = shape(mode, [5, 7], close=Shaper.abort)
    assert reader.feed(b"".join(ticks)) == piece(5) + piece(7)
    assert reader.ended
    with pytest.raises(Truncated, match="broke off"):
        reader.finish()


@both_modes
def test_an_abort_needs_no_head(mode):
    shaper = Shaper(mode)
    shaper.abort()
    with pytest.raises(Truncated, match="broke off"):
        drain(Reader(), [shaper.tick() for _ in iter(lambda: shaper.finished, True)])


def test_an_abort_has_the_shape_of_an_end_and_hides_its_closing_events_as_well():
    ended = shape(Mode.STREAM, [5, 5000], close=lambda shaper: shaper.end(5000))
    aborted = shape(Mode.STREAM, [5, 5000], close=lambda shaper: shaper.abort(5000))
    assert [*map(len, aborted)] == [*map(len, ended)]
    assert Reader().feed(b"".join(aborted)) == piece(5) + piece(5000)


def test_an_abort_after_the_end_changes_nothing():
    ticks = shape(Mode.STREAM, [5], close=lambda shaper: (shaper.end(), shaper.abort()))
    assert drain(Reader(), ticks) == piece(5)


def test_a_cut_at_any_offset():
    content = HEAD + b"\0\0\2\0\3one\3\0\3end"
    assert drain(Unshaper(), [content]) == b"oneend"
    for size in range(len(content)):
        with pytest.raises(Truncated):
            drain(Unshaper(), [content[:size]])
    with pytest.raises(Truncated):
        drain(Unshaper(), [content + b"\2"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\2\0\1x", "start with its head"),
        (b"\3\0\0", "start with its head"),
        (b"\4\0\1x", "start with its head"),
        (b"\1\0\1\xc8", "no status"),
        (b"\1\0\5\0\x64\0\0\0", "status"),
        (b"\1\0\7\0\xc8\0\0\0\r\n", "value"),
        (b"\1\0\6\0\xc8\0\0\2x", "code is cut"),
        (b"\1\0\6\0\xc8\0\0\1\n", "lower-case word"),
        (b"\1\1\5\0\xc8\0\0\0" + b"x" * 256, "content type"),
        (HEAD + HEAD, "unexpected type"),
        (HEAD + b"\11\0\0", "unexpected type"),
        (HEAD + b"\3\0\0\2\0\1x", "after its last"),
        (HEAD + b"\4\0\1x\3\0\0", "after its last"),
    ],
)
def test_malformed_records(content, cause):
    unshaper = Unshaper()
    with pytest.raises(FormatError, match=cause):
        unshaper.feed(content)
    with pytest.raises(FormatError):
        unshaper.finish()


@pytest.mark.parametrize(
    "calls",
    [
        "data",
        "end",
        "head head",
        "abort head",
        "head end data",
        "head abort end",
        "abort tick tick",
    ],
)
def test_calls_out_of_order(calls):
    shaper = Shaper(Mode.HOLD)
    arguments = {"head": (200, SSE), "data": (b"x",)}
    *valid, invalid = calls.split()
    for name in valid:
        getattr(shaper, name)(*arguments.get(name, ()))
    with pytest.raises(RuntimeError):
        getattr(shaper, invalid)(*arguments.get(invalid, ()))
