import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.sealing import cuts, drain, every_split, exchange, split
from underseal_core import bhttp, cover
from underseal_core.cover import FRAME, Mode, Shaper, Unshaper
from underseal_core.errors import FormatError, Refusal, Truncated
from underseal_core.ohttp import hpke
from underseal_core.ohttp.keyconfig import GatewayKey

KEY = GatewayKey.generate(1, hpke.X25519)
SSE = "text/event-stream"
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
    assert all(tick and len(tick) % FRAME == 0 for tick in ticks)
    return [len(tick) // FRAME for tick in ticks]


class Reader(Unshaper):
    """Takes Binary HTTP."""

    def __init__(self):
        super().__init__()
        self.decoder = bhttp.ResponseDecoder()

    def feed(self, data):
        return super().feed(self.decoder.feed(data))

    def finish(self):
        self.decoder.finish()
        super().finish()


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
    st.sampled_from([0, 1, 250, 4000, 65535, 65536, 140_000]) | st.integers(960, 1030),
    min_size=1,
    max_size=10,
)


@both_modes
@given(sizes, cuts)
def test_round_trip(mode, sizes, offsets):
    ticks = shape(mode, sizes, status=429)
    frames(ticks)
    reader = Reader()
    assert drain(reader, split(b"".join(ticks), offsets)) == b"".join(map(piece, sizes))
    assert reader.head == (429, SSE, None, None)
    assert reader.decoder.head == (200, (("content-encoding", cover.CODING),))


def test_every_split():
    content = drain(bhttp.ResponseDecoder(), shape(Mode.STREAM, [5, 7]))[:2200]
    for pieces in every_split(content[900:]):
        assert drain(Unshaper(), pieces) == piece(5) + piece(7)


@given(sizes)
def test_nothing_waits_past_the_next_tick(sizes):
    shaper, reader = Shaper(Mode.STREAM), Reader()
    shaper.head(200, SSE)
    for size in sizes:
        shaper.data(piece(size))
        assert len(shaper._data) == size
        assert reader.feed(shaper.tick()) == piece(size)
        assert len(shaper._data) == 0


@pytest.mark.parametrize("size", [*range(960, 1030), 65530, 70_000])
def test_the_closing_event_comes_only_with_the_end(size):
    shaper, reader = Shaper(Mode.STREAM), Reader()
    shaper.head(200, SSE)
    shaper.data(b"x" * size + DONE)
    shaper.end()
    tick = shaper.tick()
    outputs = (reader.feed(tick[start : start + FRAME]) for start in range(0, len(tick), FRAME))
    assert next(data for data in outputs if data.strip(b"x")).endswith(DONE)
    assert reader.ended


@pytest.mark.parametrize("token", [200, 2000])
@pytest.mark.parametrize("trailing", [5000, 70_000])
def test_large_closing_events_do_not_mark_the_end_or_delay_a_token(token, trailing):
    seen = set()
    for length in range(40, 48):
        sizes = [token] * (length - 1) + [token + trailing]
        ticks = shape(Mode.STREAM, sizes, close=lambda shaper: shaper.end(trailing))
        answer, reader = b"".join(map(piece, sizes)), Reader()
        assert reader.feed(b"".join(ticks[: length + 1])).startswith(answer[:-trailing])
        assert drain(Reader(), ticks) == answer
        seen.add(tuple(frames(ticks)))
    assert len(seen) == 1


def test_closing_events_that_fit_do_not_wait():
    ticks, reader = shape(Mode.STREAM, [200, 700], close=lambda shaper: shaper.end(500)), Reader()
    assert reader.feed(b"".join(ticks[:3])) == piece(200) + piece(700)
    assert reader.ended


def test_sealed_frames_are_equal():
    server, client = exchange(KEY, chunked=True)
    client.feed(server.seal(b"", final=False))
    reader, answer = Reader(), b""
    for tick in shape(Mode.STREAM, [10, 3000, 0, 500]):
        sealed = server.seal_frames(tick, FRAME)
        for start in range(0, len(sealed), FRAME + 18):
            frame = client.feed(sealed[start : start + FRAME + 18])
            assert len(frame) == FRAME
            answer += reader.feed(frame)
    assert drain(client, [server.seal(b"", final=True)]) == b""
    reader.finish()
    assert len(answer) == 3510


def test_streams_of_one_duration_look_alike():
    rng = random.Random(1)
    streams = [
        shape(Mode.STREAM, [rng.choice([0, 180, 195, 700]) for _ in range(length)], status=status)
        for length in range(40, 48)
        for status in (200, 500)
    ]
    streams.append(shape(Mode.STREAM, [0] * 41, close=Shaper.abort))
    assert {tuple(frames(ticks)) for ticks in streams} == {(1,) * 48}


def test_fast_streams_look_alike_even_on_the_edge_of_two_rates():
    def stream(seed):
        rng = random.Random(seed)
        return [1500] + [rng.choice([0, 800, 1100, 3000]) for _ in range(200)]

    seen = {tuple(frames(shape(Mode.STREAM, stream(seed)))) for seed in range(10)}
    assert len(seen) == 1


def test_rates_are_powers_of_four():
    for size, rate in [(1000, 1), (1100, 4), (4000, 4), (4100, 16), (17_000, 64), (65_000, 64)]:
        assert frames(shape(Mode.STREAM, [0, size, 0]))[2] == rate


@pytest.mark.parametrize(("burst", "filler"), [([1 << 20], 200), ([1 << 20] * 5, 1000)])
def test_a_burst_costs_little_filler(burst, filler):
    counts = frames(shape(Mode.STREAM, burst + [100] * 500))[1:-1]
    assert max(counts) <= 1.12 * 1025
    assert sum(count - 1 for count in counts[len(burst) :]) <= filler
    assert set(counts[64:]) == {1}


def test_the_rate_does_not_fall_after_the_end():
    early, late = (frames(shape(Mode.STREAM, [2000] * length)) for length in (784, 871))
    assert early == late


@pytest.mark.parametrize("length", [1, 7, 8, 100, 135, 136, 1000])
def test_ticks_and_frames_are_rounded_up(length):
    counts = frames(shape(Mode.STREAM, [2000] + [100] * (length - 1)))
    assert len(counts) % 8 == sum(counts) % 8 == 0
    assert length < len(counts) <= max(length + 8, length * 1.12)


def test_a_large_total_is_rounded_up_a_little_at_a_time():
    ticks = shape(Mode.STREAM, [10_000] * 1000)
    counts = frames(ticks)
    assert counts[-2] == max(counts) == 256
    assert sum(counts) == sum(frames(shape(Mode.STREAM, [0] * 5 + [10_000] * 995)))
    assert len(drain(Reader(), ticks)) == 10_000_000


def test_holding_shows_one_frame_a_tick_and_then_a_class():
    rng = random.Random(2)
    seen = set()
    for length in range(98, 109):
        sizes = [rng.randrange(4, 16) for _ in range(length)]
        ticks = shape(Mode.HOLD, sizes)
        reader = Reader()
        assert b"".join(map(reader.feed, ticks[:-1])) == b""
        assert reader.head is None
        assert length < len(ticks) <= length * 1.12
        seen.add(tuple(frames(ticks)))
    assert seen == {(1,) * 108 + (2,)}


def test_an_answer_ready_at_the_first_tick_leaves_at_once():
    counts = set()
    for size in [0, 1900, *range(100_000, 200_000, 1000)]:
        shaper = Shaper(Mode.HOLD)
        shaper.head(200, "application/json")
        shaper.data(piece(size))
        shaper.end()
        tick = shaper.tick()
        assert shaper.finished
        assert shaper.frame_size == 16384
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
        (HEAD + b"\5\0\0", "unexpected type"),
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
