"""The stand-in's reply in the shape of each route, whole and streamed.

Like a real server it reports a fingerprint, cache counters and timings, for the gateway to remove.
"""

import base64
import hashlib
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
Events = Iterator[Json | str]


@dataclass(frozen=True)
class StandInReply:
    asked: Json
    pieces: list[str]
    read: int  # The prompt's length, in the same pieces that stand for tokens.

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def usage(self, read: str = "input_tokens", written: str = "output_tokens") -> Json:
        return {read: self.read, written: len(self.pieces)}

    @property
    def total(self) -> Json:
        return {"total_tokens": self.read + len(self.pieces)}


def _completion(
    reply: StandInReply, kind: str, choice: Json | None, end: str | None = None
) -> Json:
    return {
        "id": "chatcmpl-stand-in",
        "object": kind,
        "created": 0,
        "model": reply.asked["model"],
        "system_fingerprint": "stand-in",
        "choices": [] if choice is None else [{"index": 0, **choice, "finish_reason": end}],
    }


def _completion_usage(reply: StandInReply) -> Json:
    counts = reply.usage("prompt_tokens", "completion_tokens") | reply.total
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": 0}}}


def _completion_events(reply: StandInReply, kind: str, choices: list[Json], last: Json) -> Events:
    for choice in choices:
        yield _completion(reply, kind, choice)
    yield _completion(reply, kind, last, "stop")
    if (reply.asked.get("stream_options") or {}).get("include_usage"):
        yield _completion(reply, kind, None) | _completion_usage(reply)
    yield "[DONE]"


def _chat(reply: StandInReply) -> Json:
    choice = {"message": {"role": "assistant", "content": reply.text}}
    return _completion(reply, "chat.completion", choice, "stop") | _completion_usage(reply)


def _chat_events(reply: StandInReply) -> Events:
    choices = [{"delta": {"content": piece}} for piece in reply.pieces]
    choices[0]["delta"]["role"] = "assistant"
    return _completion_events(reply, "chat.completion.chunk", choices, {"delta": {}})


def _text(reply: StandInReply) -> Json:
    whole = _completion(reply, "text_completion", {"text": reply.text}, "stop")
    return whole | _completion_usage(reply)


def _text_events(reply: StandInReply) -> Events:
    choices = [{"text": piece} for piece in reply.pieces]
    return _completion_events(reply, "text_completion", choices, {"text": ""})


def _response(reply: StandInReply) -> Json:
    part = {"type": "output_text", "text": reply.text, "annotations": []}
    message = {"type": "message", "id": "msg_stand_in", "role": "assistant", "content": [part]}
    return {
        "id": "resp_stand_in",
        "object": "response",
        "created_at": 0,
        "model": reply.asked["model"],
        "status": "completed",
        "output": [message | {"status": "completed"}],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            **reply.usage(),
            **reply.total,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _response_events(reply: StandInReply) -> Events:
    whole = _response(reply)
    message = whole["output"][0]
    part = message["content"][0]
    begun: dict[str, Any] = {"status": "in_progress"}
    at = {"item_id": message["id"], "output_index": 0, "content_index": 0}
    events: list[tuple[str, Json]] = [
        ("created", {"response": whole | begun | {"output": [], "usage": None}}),
        ("output_item.added", {"output_index": 0, "item": message | begun | {"content": []}}),
        ("content_part.added", {**at, "part": part | {"text": ""}}),
        *(("output_text.delta", {**at, "delta": piece, "logprobs": []}) for piece in reply.pieces),
        ("output_text.done", {**at, "text": reply.text, "logprobs": []}),
        ("content_part.done", {**at, "part": part}),
        ("output_item.done", {"output_index": 0, "item": message}),
        ("completed", {"response": whole}),
    ]
    for number, (kind, event) in enumerate(events):
        yield {"type": f"response.{kind}", "sequence_number": number, **event}


def _message(reply: StandInReply) -> Json:
    return {
        "id": "msg_stand_in",
        "type": "message",
        "role": "assistant",
        "model": reply.asked["model"],
        "content": [{"type": "text", "text": reply.text}],
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": reply.usage() | {"cache_read_input_tokens": 0},
    }


def _message_events(reply: StandInReply) -> Events:
    begun: dict[str, Any] = _message(reply) | {"content": [], "stop_reason": None}
    yield {"type": "message_start", "message": begun}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    for piece in reply.pieces:
        delta = {"type": "text_delta", "text": piece}
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": reply.usage()}
    yield {"type": "message_stop"}


def _transcript(reply: StandInReply) -> Json | str:
    wanted = reply.asked.get("response_format")
    if wanted == "verbose_json":
        return {"text": reply.text, "language": "english", "duration": 1.0, "segments": []}
    texts = {
        "text": f"{reply.text}\n",
        "srt": f"1\n00:00:00,000 --> 00:00:01,000\n{reply.text}\n",
        "vtt": f"WEBVTT\n\n00:00:00.000 --> 00:00:01.000\n{reply.text}\n",
    }
    return texts.get(str(wanted)) or {"text": reply.text}


def _transcript_events(reply: StandInReply) -> Events:
    for piece in reply.pieces:
        yield {"type": "transcript.text.delta", "delta": piece}
    yield {"type": "transcript.text.done", "text": reply.text}


def _ollama(reply: StandInReply, text: str, done: bool) -> Json:
    line: Json = {"model": reply.asked["model"], "created_at": "1970-01-01T00:00:00Z", "done": done}
    if "messages" in reply.asked:
        line["message"] = {"role": "assistant", "content": text}
    else:
        line["response"] = text
    if done:
        line |= {"done_reason": "stop", "total_duration": 1}
        line |= reply.usage("prompt_eval_count", "eval_count")
    return line


def _ollama_whole(reply: StandInReply) -> Json:
    return _ollama(reply, reply.text, done=True)


def _ollama_events(reply: StandInReply) -> Events:
    for piece in reply.pieces:
        yield _ollama(reply, piece, done=False)
    yield _ollama(reply, "", done=True)


def _batch(value: Any) -> list[Any]:
    one = not isinstance(value, list) or (value and isinstance(value[0], int))
    return [value] if one else value


def _vector(item: Any, dimensions: int = 16) -> list[float]:
    """Makes a unit vector that is equal for equal inputs, and means nothing more."""
    values = [byte - 127.5 for byte in hashlib.shake_128(repr(item).encode()).digest(dimensions)]
    length = math.hypot(*values)
    return [value / length for value in values]


def _vectors(reply: StandInReply) -> list[list[float]]:
    dimensions = min(reply.asked.get("dimensions") or 16, 8192)
    return [_vector(item, dimensions) for item in _batch(reply.asked.get("input"))]


def _listed(reply: StandInReply, kind: str, values: list[Any]) -> Json:
    return {
        "object": "list",
        "model": reply.asked["model"],
        "data": [{"object": kind, "index": n, kind: value} for n, value in enumerate(values)],
        "usage": {"prompt_tokens": reply.read, "total_tokens": reply.read},
    }


def _embeddings(reply: StandInReply) -> Json:
    vectors = _vectors(reply)
    if reply.asked.get("encoding_format") != "base64":
        return _listed(reply, "embedding", vectors)
    packed = [base64.b64encode(struct.pack(f"<{len(v)}f", *v)).decode() for v in vectors]
    return _listed(reply, "embedding", packed)


def _overlap(query: Any, document: Any) -> float:
    wanted = set(str(query).lower().split())
    return len(wanted.intersection(str(document).lower().split())) / max(len(wanted), 1)


def _rerank(reply: StandInReply) -> Json:
    asked = reply.asked
    scores = [_overlap(asked.get("query"), item) for item in _batch(asked.get("documents"))]
    ranked = sorted(enumerate(scores), key=lambda pair: -pair[1])[: asked.get("top_n") or None]
    results = [{"index": index, "relevance_score": score} for index, score in ranked]
    return {"model": asked["model"], "results": results}


def _score(reply: StandInReply) -> Json:
    queries = _batch(reply.asked.get("text_1") or reply.asked.get("queries") or "")
    documents = _batch(reply.asked.get("text_2") or reply.asked.get("documents"))
    scores = [_overlap(queries[n % len(queries)], item) for n, item in enumerate(documents)]
    return _listed(reply, "score", scores)


WHOLE: dict[str, Callable[[StandInReply], Json | str]] = {
    "/v1/chat/completions": _chat,
    "/v1/completions": _text,
    "/v1/embeddings": _embeddings,
    "/v1/responses": _response,
    "/v1/messages": _message,
    "/v1/messages/count_tokens": lambda reply: {"input_tokens": reply.read},
    "/v1/audio/transcriptions": _transcript,
    "/v1/audio/translations": _transcript,
    "/v1/rerank": _rerank,
    "/v1/score": _score,
    "/api/chat": _ollama_whole,
    "/api/generate": _ollama_whole,
    "/api/embed": lambda reply: {"model": reply.asked["model"], "embeddings": _vectors(reply)},
    "/api/embeddings": lambda reply: {"embedding": _vector(reply.asked.get("prompt"))},
    "/api/show": lambda reply: {"details": {}, "model_info": {}, "capabilities": ["completion"]},
}
STREAMED: dict[str, Callable[[StandInReply], Events]] = {
    "/v1/chat/completions": _chat_events,
    "/v1/completions": _text_events,
    "/v1/responses": _response_events,
    "/v1/messages": _message_events,
    "/v1/audio/transcriptions": _transcript_events,
    "/v1/audio/translations": _transcript_events,
    "/api/chat": _ollama_events,
    "/api/generate": _ollama_events,
}
