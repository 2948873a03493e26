"""The answer filter: whole JSON, server-sent events and lines of JSON."""

import json
from functools import partial

from fuzz.harness import Target, however_cut, join, no_error, split
from underseal_core import minimal
from underseal_sandbox.parties.model_answers import STREAMED, WHOLE, StandInReply

target = Target(minimal.answer_filter)

REPLY = StandInReply({"model": "m", "stream_options": {"include_usage": True}}, ["Hi"], 3)


def filtered(path, content_type, pieces):
    answer = minimal.AnswerFilter(path, 200, content_type)
    return b"".join(map(answer.feed, pieces)) + answer.finish()


def check(content_type, data):
    path, body = split(data, 2)
    read = partial(filtered, path.decode("latin-1"), content_type)
    once = however_cut(read, body)
    with no_error():
        read([once])


def wholes():
    return [join(path.encode(), json.dumps(WHOLE[path](REPLY)).encode()) for path in STREAMED]


def event(value):
    if isinstance(value, str):
        return f"data: {value}\n\n"
    name = f"event: {value['type']}\r\n: comment\r" if "type" in value else ""
    return f"{name}data: {json.dumps(value)}\n\n"


def streams(prefix, write):
    for path, events in STREAMED.items():
        if path.startswith(prefix):
            yield join(path.encode(), "".join(map(write, events(REPLY))).encode())


@target.parser(wholes)
def whole(data):
    check("application/json", data)


@target.parser(lambda: streams("/v1/", event))
def events(data):
    check("text/event-stream", data)


@target.parser(lambda: streams("/api/", lambda value: json.dumps(value) + "\n"))
def lines(data):
    check("application/x-ndjson", data)
