"""llama.cpp's Responses get the members that SDKs require. The shapes are those of b9222."""

import json

import pytest

from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting.responses import filter_for

PATH = "/v1/responses"
CALL = {"type": "function_call", "call_id": "fc_1", "name": "read", "arguments": "{}"}
MESSAGE = {"type": "message", "id": "msg_1", "content": []}
EVENTS = [
    {"type": "response.created", "response": {"id": "resp_1"}},
    {"type": "response.output_item.added", "item": MESSAGE},
    {"type": "response.output_text.delta", "item_id": "msg_1", "delta": "\ndata: {\ud83d"},
    {"type": "response.output_item.added", "item": CALL},
    {"type": "response.function_call_arguments.delta", "item_id": "fc_1", "delta": "{}"},
    {"type": "response.output_item.done", "item": MESSAGE},
    {"type": "response.completed", "response": {"created_at": 7, "output": [MESSAGE, CALL]}},
]


def new_filter(server="llama.cpp", status=200, stream=True):
    return filter_for(Model("m", "0" * 64, server), PATH)(
        PATH, status, "application/json", stream=stream
    )


def streamed(events, server="llama.cpp", end="finish"):
    answer = new_filter(server)
    data = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode()
    out = b"".join(answer.feed(data[at : at + 9]) for at in range(0, len(data), 9))
    out += getattr(answer, end)()
    return [json.loads(line[6:]) for line in out.split(b"\n") if line.startswith(b"data: ")]


def test_a_stream_is_completed_and_keeps_what_it_had():
    events = streamed(EVENTS)
    assert [event["sequence_number"] for event in events] == list(range(7))
    assert [event.get("output_index") for event in events] == [None, 0, 0, 1, 1, 0, None]
    assert events[2] == EVENTS[2] | {"output_index": 0, "content_index": 0, "sequence_number": 2}
    first, last = events[0]["response"], events[-1]["response"]
    assert (first["output"], first["model"], first["created_at"] > 7) == ([], "m", True)
    assert events[3]["item"] == CALL | {"id": "fc_1"}
    assert last == {"created_at": 7, "model": "m", "output": [MESSAGE, events[3]["item"]]}
    assert streamed(EVENTS[:1] + events[1:])[1:] == events[1:]
    assert streamed(EVENTS[:-1], end="salvage")[1:] == events[1:-1]


def test_so_is_a_whole_answer():
    answer = new_filter(stream=False)
    answer.feed(json.dumps({"output": [CALL]}).encode())
    assert json.loads(answer.finish())["output"] == [CALL | {"id": "fc_1"}]


@pytest.mark.parametrize("odd", [{"item": None}, {"response": 1}, {"response": {"output": [1]}}])
def test_an_unexpected_shape_passes_as_it_is(odd):
    event = {"type": "response.completed", **odd}
    assert streamed([EVENTS[0], event])[1] == event


def test_errors_and_other_servers_answers_are_left_alone():
    assert streamed(EVENTS, "vllm") == EVENTS
    assert new_filter(status=400).feed(b'{"error": 1}') == b'{"error": 1}'
