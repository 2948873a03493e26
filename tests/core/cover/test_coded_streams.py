"""Streams of events under cover: what they cost, and what their frames can show."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import events
from support.covered import Reader
from support.events import APIS, LINES, SSE, tokens
from support.sealing import drain
from underseal_core.cover import FRAME, SECOND, Mode, Shaper, Unshaper, coding, unshaper
from underseal_core.cover.coding import record
from underseal_core.cover.encoder import Encoder
from underseal_core.errors import FormatError, TooLarge

SEALING = 18  # A chunk's length and tag.
HEAD = coding.encode_head(coding.Head(200, SSE))
SECRET, WRONG = "hunter2-41Q9", "zygotic_87Kx"

every_api = pytest.mark.parametrize("api", APIS, ids=lambda api: api.__name__)


def play(stream, rate, kind=SSE, *, start=200, wait=3, mode=Mode.STREAM):
    """The ticks of a model that writes `rate` events a second. They must give back its bytes."""
    opening, middle, closing = stream
    shaper = Shaper(mode)
    shaper.pace.start_at(start)
    ticks = [shaper.tick() for _ in range(wait)]
    shaper.head(200, kind)
    shaper.data(opening)
    for tick in range(-(-len(middle) * SECOND // rate)):
        shaper.data(b"".join(middle[tick * rate // SECOND : (tick + 1) * rate // SECOND]))
        ticks.append(shaper.tick())
    shaper.data(closing)
    shaper.end(len(closing))
    while not shaper.finished:
        ticks.append(shaper.tick())
    assert drain(Reader(), ticks) == plain(stream)
    return ticks


def plain(stream):
    return stream[0] + b"".join(stream[1]) + stream[2]


def sizes(ticks):
    return [*map(len, ticks)]


def coded(data, kind=SSE):
    records = bytearray()
    Encoder(coding.SEPARATORS[kind], records).encode(data)
    assert Unshaper().feed(HEAD + records) == data
    return records


@every_api
@pytest.mark.parametrize("rate", [20, 150, 200])
def test_an_ordinary_stream_has_one_rate_and_does_not_fall_behind(api, rate):
    ticks = play(api(tokens(10 * rate), rate), rate, APIS[api])
    assert set(sizes(ticks)) == {FRAME}
    assert len(ticks) <= 11.5 * SECOND


@pytest.mark.parametrize(("rate", "most"), [(20, 1), (200, 0.2)])
def test_a_chat_costs_less_than_it_would_plain(rate, most):
    stream = events.chat(tokens(200), rate)
    assert sum(size + SEALING for size in sizes(play(stream, rate))) <= most * len(plain(stream))


@every_api
def test_a_faster_model_has_one_rate_if_its_release_says_so(api):
    stream = api(tokens(2000), 1000)
    assert set(sizes(play(stream, 1000, APIS[api], start=1000))) == {5 * FRAME}
    assert len(set(sizes(play(stream, 1000, APIS[api])))) > 1


def test_the_time_of_the_first_token_does_not_show():
    early = play(events.chat(tokens(600)), 150, wait=1)
    assert sizes(early) == sizes(play(events.chat(tokens(150)), 150, wait=76))


def test_reasoning_under_two_names_has_one_rate():
    assert set(sizes(play(events.reasoning_twice(tokens(2000)), 200))) == {FRAME}


def injected(api, guess):
    """A secret and a guess at it, as neighbouring tokens and again far apart."""
    filler = tokens(300)
    return api([SECRET, guess, *filler, SECRET * 20, guess * 20, *filler, guess])


@every_api
@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("rate", [200, 2000, 100_000])
def test_a_guess_injected_into_an_answer_has_the_same_frames_right_or_wrong(api, rate, mode):
    right, wrong = (
        sizes(play(injected(api, guess), rate, APIS[api], mode=mode)) for guess in (SECRET, WRONG)
    )
    assert right == wrong
    if mode is Mode.STREAM:
        assert (max(right) > FRAME) == (rate > 200)  # So both cases are tested.


def _event(**members):
    return b"data: %b\n\n" % json.dumps(members).encode()


def _delta(item, text):
    return _event(type="response.output_text.delta", item_id=item, delta=text)


def _done(item, text):
    return _event(type="response.output_text.done", item_id=item, text=text)


def _ollama_call(**arguments):
    return plain(events.ollama([""], tool_calls=[{"function": {"arguments": arguments}}]))


def _call(name):
    return _event(tool_calls=[{"id": f"functions.{name}", "function": {"arguments": "{}"}}])


def _after_a_dropped_item(text):
    stream = _event(type="d", item_id="a", output_index=0, delta=SECRET)
    stream += _event(type="response.output_item.done", output_index=1, item={"id": "b"})
    return stream + _event(type="response.completed", response={"output": [{"text": text}]})


# Each place where a prompt or a model can put a guess beside a secret.
GUESSES = {
    "the next token": lambda g: plain(events.chat([SECRET, g])),
    "the same token": lambda g: plain(events.chat([SECRET + g])),
    "echoed instructions": lambda g: plain(events.responses([SECRET], instructions=g)),
    "echoed metadata": lambda g: plain(events.responses([SECRET], metadata={"text": g})),
    "an echoed secret": lambda g: plain(events.responses([g], metadata={"text": SECRET})),
    "another item": lambda g: _delta("a", SECRET) + _delta("b", g) + _done("b", g),
    "an item with no deltas": lambda g: _delta("a", SECRET) + _done("b", g),
    "an item in another's place": _after_a_dropped_item,
    "a call's id": lambda g: _call(f"{SECRET}:0") + _call(f"{g}:1"),
    "an item's id": lambda g: _delta(f"fc_{SECRET}:0", "x") + _delta(f"fc_{g}:1", "x"),
    "text beside reasoning": lambda g: _event(reasoning=SECRET, content=g),
    "a second text": lambda g: b"".join(_event(text="x", content=s) for s in (SECRET, g)),
    "a tool's name": lambda g: b"".join(_event(function={"name": s}) for s in (SECRET, g)),
    "a stop string": lambda g: _event(stop_reason=SECRET) + _event(stop_reason=g),
    "logprobs": lambda g: b"".join(_event(text="x", logprobs={s: 0}) for s in (SECRET, g)),
    "token ids": lambda g: b"".join(_event(token_ids=[ord(s[0])]) for s in (SECRET, g)),
    "an argument's name": lambda g: _ollama_call(**{SECRET: 1}) + _ollama_call(**{g: 1}),
    "an argument called id": lambda g: _ollama_call(id=SECRET) + _ollama_call(id=g),
}


@pytest.mark.parametrize("place", GUESSES)
def test_a_guess_has_the_same_coded_size_right_or_wrong(place):
    kind = LINES if "argument" in place else SSE
    assert len(coded(GUESSES[place](SECRET), kind)) == len(coded(GUESSES[place](WRONG), kind))


letters = st.text('ab_:{}"\\\né', max_size=4) | st.sampled_from(['","text":"', '_reason":"'])


@every_api
@given(st.lists(letters, min_size=1, max_size=8))
def test_only_the_lengths_of_texts_count(api, texts):
    blanks = ["x" * (len(json.dumps(text, ensure_ascii=False).encode()) - 2) for text in texts]
    kind = APIS[api]
    assert len(coded(plain(api(texts)), kind)) == len(coded(plain(api(blanks)), kind))
    assert sizes(play(api(texts), 25, kind)) == sizes(play(api(blanks), 25, kind))


PIECES = [b"\n", b"\n\n", b"\0", b"\1", b"data: ", b'{"text":"', b'"}', b"x" * 70_000, b"\xff"]


@pytest.mark.parametrize("kind", [SSE, LINES])
@given(st.lists(st.sampled_from([*PIECES, _delta("a", "x"), _done("a", "x"), b"{}"]), max_size=12))
def test_any_bytes_come_out_as_they_went_in(kind, pieces):
    coded(b"".join(pieces), kind)


def test_repeats_cost_nothing_even_late_or_under_a_new_id():
    first, second = "a" * 5000, "b" * 5000
    items = [{"id": name, "text": text} for name, text in (("x", first), ("b", second))]
    stream = _event(type="d", item_id="a", output_index=0, delta=first)
    stream += _event(type="d", item_id="b", output_index=1, delta=second)
    stream += _done("a", first) + _done("b", second)
    stream += _event(type="response.completed", response={"output": items})
    assert len(coded(stream)) < 10_700


def test_the_encoder_keeps_to_the_decoders_bounds():
    text = "x" * 60_000
    assert len(coded(_delta("a", text) + _done("a", text) * 20)) > 12 * len(text)
    assert len(coded(_delta("a", text) * 20 + _done("a", text * 20))) > 40 * len(text)


def test_an_app_sees_the_reason_for_finishing_only_with_the_end():
    opening, middle, closing = events.chat(tokens(3))
    finish, done = closing[:-14], closing[-14:]
    shaper, reader = Shaper(Mode.STREAM), Reader()
    shaper.head(200, SSE)
    shaper.data(opening + b"".join(middle))
    seen = b"".join(reader.feed(shaper.tick()) for _ in range(8))
    shaper.data(finish)
    seen += b"".join(reader.feed(shaper.tick()) for _ in range(4))
    shaper.data(done)
    shaper.end(len(done))
    while not (last := reader.feed(shaper.tick())):
        assert reader.closing
    assert (seen, last, reader.ended) == (opening + b"".join(middle), closing, True)


def test_one_choice_that_finishes_holds_up_the_others_for_a_few_ticks_at_most():
    finish = events.chat([])[2][:-14]
    shaper, reader = Shaper(Mode.STREAM), Reader()
    shaper.head(200, SSE)
    shaper.data(finish)
    assert b"".join(reader.feed(shaper.tick()) for _ in range(8)) == finish


def envelope(middle, start=0, end=0):
    return record(coding.ENVELOPE, coding.KEPT.pack(start, end) + middle)


def copy(start, size):
    return record(coding.COPY, coding.SPAN.pack(start, size))


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        (record(coding.ENVELOPE, b"\0\0\0"), "cut short"),
        (envelope(b"abc") + envelope(b"", 2, 2), "more of an envelope"),
        (envelope(b"x" * 512) + envelope(b"x", 512), "over 512"),
        (record(coding.COPY, bytes(7)), "a start and a length"),
        (b"\x82ab" + copy(1, 2), "has not come"),
        (b"\x82ab" + copy(0, 2) * 9, "over 8 times"),
        (record(coding.CLOSING) * 2, "unexpected type"),
        (record(coding.CLOSING, b"x"), "unexpected type"),
    ],
)
def test_malformed_coding(records, cause):
    with pytest.raises(FormatError, match=cause):
        Unshaper().feed(HEAD + records)


def test_an_envelope_has_two_holes_for_text_and_one_for_the_stamp():
    records = envelope(b"\0\1\0\1\0") + b"\x41\x70\x82\1\0"
    assert Unshaper().feed(HEAD + records) == b"\1\x007\1\0\1\0"


@pytest.mark.parametrize(("limit", "before"), [("MAX_ANSWER", b""), ("MAX_CLOSING", b"\5\0\0")])
def test_decoding_stops_at_its_limits(monkeypatch, limit, before):
    monkeypatch.setattr(unshaper, limit, 5120)
    reader = Unshaper()
    reader.feed(HEAD + before + envelope(b"x" * 512) + b"\x80" * 10)
    with pytest.raises(TooLarge):
        reader.feed(b"\x80")


def test_a_new_envelope_costs_only_what_differs():
    _, (first, second), _ = events.chat(["a", "b"], rate=1)
    assert len(coded(first + second)) == len(coded(first)) + len(envelope(b"6") + b"\x81b")
