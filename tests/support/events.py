"""Streams in the shapes of real model servers, with all that changes from event to event."""

import json
import random

SSE, LINES = "text/event-stream", "application/x-ndjson"
MODEL = "meta-llama/Llama-3.3-70B-Instruct"
WORDS = (
    " A relay learns who asks , and the node what is asked : “ never both ” , says Zoë .\n"
    ' Private inference needs "attestation" of everything that could read a conversation'
)


def tokens(count, seed=0):
    """Tokens of 5.5 bytes on average, which is more than English has."""
    words = [f" {word}" for word in WORDS.split(" ")]
    return random.Random(seed).choices(words, k=count)


def _json(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def _named(event):
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _json(event))


def _chat(deltas, rate, reason):
    def chunk(number, delta, end=None):
        choice = {"finish_reason": end, "index": 0, "delta": delta}
        rest = {"id": "chatcmpl-6L4vSsP22FAZDzaktpw4O0Shve1RPl8u", "model": MODEL}
        rest |= {"created": 1798910335 + number // rate, "object": "chat.completion.chunk"}
        return b"data: %b\n\n" % _json({"choices": [choice], **rest})

    opening = chunk(0, {"role": "assistant", "content": None})
    events = [chunk(number, delta) for number, delta in enumerate(deltas)]
    return opening, events, chunk(len(deltas), {}, reason) + b"data: [DONE]\n\n"


def chat(texts, rate=200):
    """Each of these gives the opening events, an event for each text, and the closing events."""
    return _chat([{"content": text} for text in texts], rate, "stop")


def reasoning_twice(texts, rate=200):
    return _chat([{"reasoning": text, "reasoning_content": text} for text in texts], rate, "stop")


def tool_call(texts, rate=200):
    calls = [{"tool_calls": [{"index": 0, "function": {"arguments": text}}]} for text in texts]
    return _chat(calls, rate, "tool_calls")


def responses(texts, rate=200, **echoed):
    item = {"id": "msg_9a1f4c0e7b2d48e6a3c5", "type": "message", "role": "assistant"}
    at = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    part = {"type": "output_text", "text": "".join(texts), "annotations": [], "logprobs": None}
    done = {**item, "content": [part], "status": "completed"}
    response = {"id": "resp_5d0c8e21f7a94b36", "created_at": 1798910335, "model": MODEL, **echoed}
    response |= {"object": "response", "tools": [], "tool_choice": "auto", "temperature": 1.0}
    events = [
        ("created", {"response": {**response, "output": [], "status": "in_progress"}}),
        ("in_progress", {"response": {**response, "output": [], "status": "in_progress"}}),
        ("output_item.added", {"output_index": 0, "item": {**item, "content": []}}),
        ("content_part.added", {**at, "part": {**part, "text": ""}}),
        *(("output_text.delta", {**at, "delta": text, "logprobs": []}) for text in texts),
        ("output_text.done", {**at, "text": part["text"], "logprobs": []}),
        ("content_part.done", {**at, "part": part}),
        ("output_item.done", {"output_index": 0, "item": done}),
        ("completed", {"response": {**response, "output": [done], "status": "completed"}}),
    ]
    events = [
        _named({**event, "sequence_number": number, "type": f"response.{kind}"})
        for number, (kind, event) in enumerate(events)
    ]
    return b"".join(events[:4]), events[4:-4], b"".join(events[-4:])


def messages(texts, rate=200):
    message = {"id": "msg_01XFDUDYJgAACzvnptvVoYEL", "role": "assistant", "model": MODEL}
    block = {"index": 0, "content_block": {"type": "text", "text": ""}}
    opening = _named({"type": "message_start", "message": {**message, "content": []}})
    opening += _named({"type": "content_block_start", **block})
    deltas = ({"type": "text_delta", "text": text} for text in texts)
    events = [_named({"type": "content_block_delta", "index": 0, "delta": d}) for d in deltas]
    closing = _named({"type": "content_block_stop", "index": 0})
    closing += _named({"type": "message_delta", "delta": {"stop_reason": "end_turn"}})
    return opening, events, closing + _named({"type": "message_stop"})


def ollama(texts, rate=200, **more):
    def line(number, text, **end):
        nanoseconds = number * 10**9 // rate + random.Random(number).randrange(10**6)
        minute, second = divmod(nanoseconds // 10**9, 60)
        time = f"2027-01-02T17:{minute:02}:{second:02}.{nanoseconds % 10**9:09}".rstrip("0")
        message = {"role": "assistant", "content": text, **more}
        members = {"model": MODEL, "created_at": f"{time}Z", "message": message, "done": False}
        return _json(members | end) + b"\n"

    events = [line(number, text) for number, text in enumerate(texts)]
    return b"", events, line(len(texts), "", done=True, done_reason="stop", eval_count=len(texts))


APIS = {chat: SSE, tool_call: SSE, responses: SSE, messages: SSE, ollama: LINES}
