import json

import pytest

from underseal_core.errors import FormatError, TooLarge, Truncated
from underseal_core.minimal import AnswerFilter, answer_filter
from underseal_core.minimal.answer_filter import DURATIONS

CHAT = "/v1/chat/completions"
JSON, SSE, NDJSON = "application/json", "text/event-stream", "application/x-ndjson"
# What a model or a tool may say: it looks like what is removed, and like each last event.
SAID = {
    "system_fingerprint": "data: [DONE]\n\n\u2028é",
    "timings": {"usage": {"cached_tokens": 9}},
    "usage": {"cached_tokens": 9},
    "type": "message_stop",
    "done": True,
    "error": 1,
}
COUNTS = {"prompt_tokens": 37, "completion_tokens": 2}


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def event(value):
    name = f"event: {value['type']}\n" if "type" in value else ""
    return name.encode() + b"data: " + compact(value) + b"\n\n"


def line(value):
    return compact(value) + b"\n"


def message_start(usage):
    return event({"type": "message_start", "message": {"content": [SAID], "usage": usage}})


def response_end(kind, details):
    usage = {"input_tokens": 37, "input_tokens_details": details}
    return event({"type": f"response.{kind}", "response": {"tools": [SAID], "usage": usage}})


# For each stream: what the server sends, what leaves at once, and what waits for the end.
STREAMS = {
    "chat": (
        CHAT,
        SSE,
        event({"choices": [SAID], "system_fingerprint": "b1", "usage": None})
        + b": 3 in the queue\n\n"
        + event({"usage": COUNTS | {"prompt_tokens_details": {"cached_tokens": 36}}, "timings": {}})
        + b"data: [DONE]\n\n",
        event({"choices": [SAID], "usage": None}) + b":\n\n" + event({"usage": COUNTS}),
        b"data: [DONE]\n\n",
    ),
    "messages": (
        "/v1/messages",
        SSE,
        message_start({"cache_read_input_tokens": 36, "input_tokens": 1})
        + event({"type": "message_stop"}),
        message_start({"input_tokens": 37}),
        event({"type": "message_stop"}),
    ),
    **{
        kind: (
            "/v1/responses",
            SSE,
            event({"type": "response.output_text.delta", "delta": "response.completed"})
            + response_end(kind, {"cached_tokens": 36, "cached_tokens_per_turn": [36]}),
            event({"type": "response.output_text.delta", "delta": "response.completed"}),
            response_end(kind, {"cached_tokens": 0, "cache_write_tokens": 0}),
        )
        for kind in ("completed", "incomplete", "failed")
    },
    "ollama": (
        "/api/chat",
        NDJSON,
        line({"message": SAID, "done": False})
        + line({"done": True, "eval_count": 2, "eval_duration": 5, "load_duration": 6}),
        line({"message": SAID, "done": False}),
        line({"done": True, "eval_count": 2} | dict.fromkeys(DURATIONS, 1)),
    ),
}


def run(path, content_type, *pieces, status=200):
    kept = AnswerFilter(path, status, content_type)
    return [kept.feed(piece) for piece in pieces], kept.finish()


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_split_anywhere_gives_whole_clean_events(name, newline):
    path, kind, stream, early, last = STREAMS[name]
    stream = stream.replace(b"\n", newline)
    splits = [(stream[:at], stream[at:]) for at in range(len(stream))]
    for pieces in [*splits, [bytes([byte]) for byte in stream]]:
        fed, finished = run(path, kind, *pieces)
        assert (b"".join(fed), finished) == (early, last)
        assert all(piece.endswith(b"\n\n" if kind == SSE else b"\n") for piece in fed if piece)


@pytest.mark.parametrize("name", STREAMS)
def test_a_second_filter_changes_nothing(name):
    path, kind, _, early, last = STREAMS[name]
    assert run(path, kind, early + last) == ([early], last)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_cut_anywhere_raises(name):
    path, kind, stream, _, _ = STREAMS[name]
    for end in range(len(stream) - (kind == NDJSON)):
        with pytest.raises(Truncated):
            run(path, kind, stream[:end])


def test_a_cut_after_the_last_event_raises():
    with pytest.raises(Truncated):
        run(CHAT, SSE, b'data: [DONE]\n\ndata: {"usage"')


def test_the_last_event_of_another_api_ends_nothing():
    for path, last in [("/v1/messages", b"data: [DONE]\n\n"), (CHAT, event({"done": True}))]:
        with pytest.raises(Truncated):
            run(path, SSE, last)


@pytest.mark.parametrize(
    ("path", "kind", "last"),
    [
        (CHAT, SSE, event({"error": {"message": "oom"}})),
        (CHAT, SSE, event({"error": {"message": "oom"}}) + b"data: [DONE]\n\n"),
        ("/v1/messages", SSE, b'event: error\ndata: {"type":"server_error"}\n\n'),
        ("/v1/responses", SSE, b'data: {"type":"error"}\n\n'),
        ("/v1/responses", SSE, event({"type": "response.completed"}) + b"data: [DONE]\n\n"),
        ("/v1/audio/transcriptions", SSE, event({"type": "transcript.text.done"})),
        ("/v1/audio/transcriptions", SSE, b"data: [DONE]\n\n"),
        ("/api/generate", NDJSON, line({"error": "oom"})),
    ],
)
def test_other_ways_to_end(path, kind, last):
    assert run(path, kind, last) == ([b""], last)


def test_a_null_error_ends_nothing():
    with pytest.raises(Truncated):
        run(CHAT, SSE, event({"error": None}))


def test_every_form_of_an_event_is_cleaned():
    stream = (
        b'id: slot-3\ndata:{"a": 1,\ndata: "system\\u005ffingerprint": "b1"}\n\n\n\ndata:[DONE]\n\n'
    )
    assert run(CHAT, SSE, stream) == ([b'data: {"a":1}\n\n'], b"data: [DONE]\n\n")


@pytest.mark.parametrize("bad", [b"data: secret\n\n", b"data: [1]\n\n", b'data: {"\xff":1}\n\n'])
def test_an_event_that_cannot_be_cleaned_raises(bad):
    with pytest.raises(FormatError, match=r"not a JSON object$"):
        AnswerFilter(CHAT, 200, SSE).feed(bad)


def test_only_the_outer_wrapper_is_read():
    """Following each one would cost the answer's size again at every level."""
    answer = compact({"message": {"message": {"timings": 1}}})
    reader = AnswerFilter("/v1/messages", 200, JSON)
    assert reader.feed(answer) + reader.finish() == answer


def test_a_whole_answer():
    said = b'[{"arguments": {"timings": 0.10000000000000000001, "text": "\\u00e9"}}]'
    answer = b'{"choices": %b, "timings": {}, "metrics": 1, "usage": {"cached_tokens": 1}}' % said
    clean = b'{"choices":%b,"usage":{}}' % said
    assert run(CHAT, "Application/JSON; charset=utf-8", answer[:9], answer[9:]) == (
        [b""] * 2,
        clean,
    )
    assert run("/v1/completions", JSON, b"[%b]" % answer)[1] == b"[%b]" % clean
    for end in range(len(answer)):
        with pytest.raises(Truncated):
            run(CHAT, JSON, answer[:end])


@pytest.mark.parametrize(
    ("path", "status", "kind"),
    [
        (CHAT, 400, JSON),
        (CHAT, 502, "text/plain"),
        (CHAT, 503, SSE),
        ("/v1/audio/transcriptions", 200, "text/plain"),
        ("/v1/embeddings", 200, "application/octet-stream"),
    ],
)
def test_errors_transcripts_and_binary_vectors_pass(path, status, kind):
    assert run(path, kind, b'{"timings', status=status) == ([b'{"timings'], b"")


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses", "/api/embed"])
@pytest.mark.parametrize("kind", [None, "text/plain", "application/octet-stream"])
def test_any_other_answer_is_read_as_json_whatever_its_content_type(path, kind):
    answer = b'{"timings":{"cache_n":7},"text":"hello"}'
    assert run(path, kind, answer) == ([b""], b'{"text":"hello"}')
    with pytest.raises(Truncated):
        run(path, kind, answer[:-4])


@pytest.mark.parametrize(
    ("given", "safe"),
    [
        ("text/event-stream; server=b1", SSE),
        ("text/plain", "text/plain; charset=utf-8"),
        ("text/html", "application/octet-stream"),
        ("application/json\r\nset-cookie: a", "application/octet-stream"),
        (None, "application/octet-stream"),
    ],
)
def test_the_content_type_is_one_of_a_few(given, safe):
    assert AnswerFilter("/v1/audio/transcriptions", 200, given).content_type == safe


def test_buffers_are_bounded_but_streams_are_not(monkeypatch):
    monkeypatch.setattr(answer_filter, "MAX_HELD_BYTES", 100)
    small = event({"a": 1})
    assert run(CHAT, SSE, *[small] * 99, b"data: [DONE]\n\n")[0][:-1] == [small] * 99
    for kind, piece in [(JSON, b" "), (SSE, b"x"), (NDJSON, b"x"), (SSE, b"data: [DONE]\n\n")]:
        with pytest.raises(TooLarge):
            run(CHAT, kind, *[piece] * 101)


def test_events_that_repeat_the_text_wait_for_the_next_or_for_the_end():
    done, added = (event({"type": f"response.output_item.{kind}"}) for kind in ("done", "added"))
    last = event({"type": "response.completed"})
    fed, finished = run("/v1/responses", SSE, done, added, done, last)
    assert (fed, finished) == ([b"", done + added, b"", b""], done + last)


DELTA = {"type": "content_block_delta", "delta": {"text": "more"}}


@pytest.mark.parametrize("name", STREAMS)
def test_an_event_after_the_last_fails_the_answer(name):
    path, kind, stream, early, _ = STREAMS[name]
    kept = AnswerFilter(path, 200, kind)
    assert kept.feed(stream + (event if kind == SSE else line)(DELTA)) == early
    with pytest.raises(FormatError, match="would skip"):
        kept.finish()
    assert kept.salvage() == b""


@pytest.mark.parametrize("name", [b"", b"event:\n", b"event: ping\n", b"event: other\n"])
def test_a_messages_event_under_a_name_that_is_not_its_type_fails_the_answer(name):
    stream = name + b"data: %b\n\n" % compact(DELTA) + event({"type": "message_stop"})
    with pytest.raises(FormatError, match="would skip"):
        run("/v1/messages", SSE, stream)


def test_pings_hold_no_text_and_may_come_anywhere():
    ping, stop = b'data: {"type":"ping"}\n\n', event({"type": "message_stop"})
    assert run("/v1/messages", SSE, ping + stop + ping) == ([ping], stop + ping)


@pytest.mark.parametrize("kind", [JSON, SSE])
def test_an_answer_that_vllm_aborts_is_not_whole(kind):
    def read(choice):
        answer, said = AnswerFilter(CHAT, 200, kind), {"choices": [choice]}
        answer.feed(compact(said) if kind == JSON else event(said) + b"data: [DONE]\n\n")
        return answer.finish()

    assert read({"text": '"finish_reason":"abort"', "finish_reason": "stop"})
    with pytest.raises(Truncated, match="broke off"):
        read({"text": "Half", "finish_reason": "abort"})
