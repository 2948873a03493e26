"""The answer filter on odd and broken streams, against the official SDKs' own readers."""

import json
import random
from contextlib import suppress

import anthropic._streaming
import openai._streaming
import pytest

from underseal_core.errors import FormatError, TooLarge
from underseal_core.minimal import AnswerFilter, answer_filter

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
JSON, SSE, NDJSON = "application/json", "text/event-stream", "application/x-ndjson"
BOM, DONE = b"\xef\xbb\xbf", b"data: [DONE]\n\n"
TEXT = b'data: {"text":"hi"}\n\n'
ENDS = {
    CHAT: DONE,
    "/v1/completions": DONE,
    "/v1/audio/transcriptions": DONE,
    "/v1/audio/translations": DONE,
    RESPONSES: b'data: {"type":"response.completed"}\n\n',
    MESSAGES: b'event: message_stop\ndata: {"type":"message_stop"}\n\n',
}
# Python's `json` reads all of these.
VALUES = [
    *(b"NaN", b"-Infinity", b"[Infinity, -0.0]", b"1e999", b"9" * 400, b'{"a":1,"a":2}'),
    *(rb'"\ud83d"', rb'"\ude00 \ud83d\ude00"', rb'"\u0000\n\\"', rb'{"\udfff":"NaN"}'),
    *('"é\u2028\x85\ufeff😀"'.encode(), b'"data: [DONE]"', b'"}, \\"timings\\": ["'),
]


def run(path, kind, pieces, stream=False):
    """Returns what left the filter, and the error that followed it."""
    kept, out = AnswerFilter(path, 200, kind, stream=stream), b""
    try:
        for piece in pieces:
            out += kept.feed(piece)
        return out + kept.finish(), None
    except FormatError as error:
        return out + kept.salvage(), error


def text_for(path):
    return b"event: content_block_delta\n" * (path == MESSAGES) + TEXT


def every_split(stream):
    return [(stream[:at], stream[at:]) for at in range(len(stream))]


def cut_up(rng, stream):
    cuts = sorted(rng.choices(range(len(stream)), k=rng.choice([0, 3, len(stream)])))
    return [stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


def odd_object(rng):
    """In parts, between which white space may stand."""
    names = rng.choices([b"text", b"text", b"timings", b"usage", b"message", rb"t\u0065xt"], k=3)
    parts = [b"{"]
    for name in names:
        value = rng.choice(VALUES)
        if name in (b"usage", b"message"):
            value = b'{"n":%b}' % value
        parts += b'"%b"' % name, b":", value, b","
    return [*parts[:-1], b"}"]


def meaning(data):
    """As text, since NaN does not equal itself."""
    return json.dumps({k: v for k, v in json.loads(data).items() if k != "timings"})


def odd_event(rng, named):
    lines = [b""]
    for part in odd_object(rng):
        lines[-1] += part
        if rng.random() < 0.1:
            lines.append(b"")
    lines = [rng.choice([b"data:", b"data: ", b"data:  "]) + line for line in lines]
    others = [b"event: a", b"event:b", b"event", b"id: 1", b"id", b"retry: 5", b": c", b"x-y: 1"]
    for other in rng.sample(others, rng.choice([0, 0, 1, 3])):
        lines.insert(rng.randint(0, len(lines)), other)
    lines += [b"event: c"] * named
    quiet = [b"", b"", b"\n", b": c\n\n", b"retry: 1\n\n", b"event: ping\n\n", b"data\n\n"]
    return b"\n".join(lines) + b"\n\n" + rng.choice(quiet)


def read(sdk, stream):
    events = sdk.SSEDecoder().iter_bytes(iter([stream]))
    return [(e.event, e.data if e.data == "[DONE]" else meaning(e.data)) for e in events if e.data]


@pytest.mark.parametrize(
    ("sdk", "path"), [(openai._streaming, CHAT), (anthropic._streaming, MESSAGES)]
)
def test_an_sdk_reads_the_same_events_with_and_without_the_filter(sdk, path):
    rng = random.Random(1)
    for _ in range(300):
        stream = b"".join(odd_event(rng, path == MESSAGES) for _ in range(3)) + ENDS[path]
        stream = stream.replace(b"\n", rng.choice([b"\n", b"\r\n", b"\r"]))
        out, error = run(path, SSE, cut_up(rng, rng.choice([b"", BOM]) + stream))
        assert (read(sdk, out), error) == (read(sdk, stream), None)
        assert b'"timings":' not in out
        assert run(path, SSE, [out]) == (out, None)


def test_lines_and_whole_answers_mean_the_same_with_and_without_the_filter():
    rng = random.Random(2)
    for _ in range(300):
        one, start = rng.choice([b"", b" ", b"\t"]).join(odd_object(rng)), rng.choice([b"", BOM])
        lines, _ = run("/api/chat", NDJSON, cut_up(rng, start + one + b'\r\n\n{"done":true}'))
        whole, _ = run(MESSAGES, JSON, cut_up(rng, start + one))
        many, _ = run("/v1/completions", JSON, [b" [%b, %b]\n" % (one, one)])
        assert [*map(meaning, lines.splitlines())] == [meaning(one), '{"done": true}']
        assert json.dumps(json.loads(whole)) == meaning(one)
        assert [*map(json.dumps, json.loads(many))] == [meaning(one)] * 2


def test_a_damaged_answer_passes_only_if_python_reads_it():
    rng = random.Random(3)
    for _ in range(3000):
        data = bytearray(b'[{"a":NaN, "b":[1]} ,{}]' if rng.random() < 0.5 else b'{"a":NaN,"b":{}}')
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randint(0, 2)] = rng.choices(b'{}[]",: 1\x0c', k=rng.randint(0, 2))
        value = None
        with suppress(ValueError):
            value = json.loads(data)
        fits = all(type(each) is dict for each in (value if type(value) is list else [value]))
        assert (run(CHAT, JSON, [bytes(data)])[1] is None) == fits, data


def test_bad_utf8_in_a_stream_is_replaced_as_the_standard_says():
    stream = b'event: \xff\ndata: {"text":"a\xf0\x9f b\xc3\xa9"}\n\n' + DONE
    for pieces in every_split(stream):
        assert run(CHAT, SSE, pieces) == (stream.decode(errors="replace").encode(), None)


@pytest.mark.parametrize("path", ENDS)
@pytest.mark.parametrize(
    "bad",
    [
        b'error: {"message":"no room"}\n\n',
        b'error: {"message":"no room"}\n',
        b'{"error":{"message":"no room"}}\n\n',
        b"Internal Server Error\n",
        b": fine\npanic: no room\n\n",
        b"event: error\n\n",
        b"event: error\ndata: no room\n\n",
        b'data: {"text":"a\ndata: b"}\n\n',
        b'data: {"text":"a\n\n',
        BOM + TEXT,
    ],
)
def test_what_is_no_event_fails_the_answer_after_the_text_before_it(path, bad):
    for pieces in every_split(text_for(path) * 2 + bad + ENDS[path]):
        out, error = run(path, SSE, pieces)
        assert out == text_for(path) * 2
        assert error is not None
        assert "room" not in str(error)


@pytest.mark.parametrize("bad", [b"error: no room", b"[1]", b'{"a":', b"{}{}"])
def test_so_does_a_line_that_is_no_object(bad):
    for pieces in every_split(b'{"a":1}\n%b\n{"done":true}\n' % bad):
        out, error = run("/api/chat", NDJSON, pieces)
        assert (out, type(error)) == (b'{"a":1}\n', FormatError)


def test_an_event_with_an_error_beside_it_leaves_before_the_answer_fails():
    out, error = run(CHAT, SSE, [TEXT[:-1] + b"error: no room\n\n" + DONE])
    assert (out, type(error)) == (TEXT, FormatError)


@pytest.mark.parametrize(
    ("path", "report"),
    [
        (CHAT, b'event: error\ndata: {"message":"no room"}\n\n'),
        (CHAT, b'data: {"type":"error"}\n\n'),
        (CHAT, b'data: {"type":"\\u0065rror"}\n\n'),
        (CHAT, b'data: {"object":"error"}\n\n'),
        (RESPONSES, b'event: error\ndata: {"message":"no room"}\n\n'),
        (MESSAGES, b'data: {"type":"error","error":{"message":"no room"}}\n\n'),
    ],
)
@pytest.mark.parametrize("ends", [False, True])
def test_an_error_that_the_sdk_would_skip_is_passed_on_and_fails_the_answer(path, report, ends):
    out, error = run(path, SSE, [text_for(path) + report + ENDS[path] * ends])
    assert (out, str(error)) == (text_for(path) + report, "the model server reported an error")


def test_an_error_after_the_last_event_fails_the_answer():
    out, error = run(CHAT, SSE, [TEXT + DONE + b'data: {"error":"late"}\n\n'])
    assert (out, type(error)) == (TEXT, FormatError)


@pytest.mark.parametrize("empty", [b"false", b'""', b"{ }"])
def test_an_empty_error_is_none(empty):
    event = b'data: {"error":%b}\n\n' % empty
    assert run(CHAT, SSE, [event])[1] is not None
    assert run(CHAT, SSE, [event + DONE]) == (event + DONE, None)


def test_keep_alives_fail_nothing():
    stream = b"event: ping\ndata: 12:00\n\n" + DONE + b": bye\n"
    assert run(CHAT, SSE, [stream]) == (b":\n\n" + DONE, None)


@pytest.mark.parametrize(
    "held", [b'data: {"type":"response.output_text.done"}\n\n', b'data: {"error":"oom"}\n\n']
)
def test_a_cut_gives_up_what_was_held_but_never_the_event_that_says_whole(held):
    out, error = run(RESPONSES, SSE, [TEXT + held + ENDS[RESPONSES] + b"data: {"])
    assert out == TEXT + held
    assert error is not None


@pytest.mark.parametrize("kind", [None, "text/plain", JSON, NDJSON])
def test_a_streamed_call_is_read_as_a_stream_whatever_its_content_type(kind):
    assert run(CHAT, kind, [TEXT + DONE], stream=True) == (TEXT + DONE, None)
    assert run(CHAT, kind, [b'{"error":"no room"}\n'], stream=True)[1] is not None


def test_the_limit_is_on_an_event_however_the_stream_is_split(monkeypatch):
    monkeypatch.setattr(answer_filter, "MAX_HELD_BYTES", 50)
    for pieces in every_split(TEXT * 9 + b'data: {"text":"%b"}\n\n' % (b"x" * 50)):
        out, error = run(CHAT, SSE, pieces)
        assert (out, type(error)) == (TEXT * 9, TooLarge)
