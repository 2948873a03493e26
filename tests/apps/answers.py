"""A reasoning model's turn in each API's shape, whole and streamed, as vLLM and Ollama give it."""

import json
from dataclasses import dataclass, field
from secrets import token_hex

THOUGHT = "The files will tell."


@dataclass(frozen=True)
class Turn:
    """Some text, or else a call to `tool`."""

    model: str
    text: str = ""
    tool: str = ""
    arguments: dict = field(default_factory=dict)
    id: str = field(default_factory=lambda: token_hex(8))

    @property
    def json(self):
        return json.dumps(self.arguments)


def pieces(text):
    return [text[start : start + 7] for start in range(0, len(text), 7)]


def chat(turn):
    message = {"role": "assistant", "content": turn.text or None, "reasoning_content": THOUGHT}
    if turn.tool:
        function = {"name": turn.tool, "arguments": turn.json}
        message["tool_calls"] = [
            {"id": f"call_{turn.id}", "type": "function", "function": function}
        ]
    end = "tool_calls" if turn.tool else "stop"
    return {
        "id": f"chatcmpl-{turn.id}",
        "object": "chat.completion",
        "created": 1,
        "model": turn.model,
        "choices": [{"index": 0, "message": message, "finish_reason": end}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 9, "total_tokens": 18},
    }


def chat_events(turn, asked):
    whole = chat(turn) | {"object": "chat.completion.chunk"}
    usage, (choice,) = whole.pop("usage"), whole["choices"]
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning_content": piece} for piece in pieces(THOUGHT)]
    deltas += [{"content": piece} for piece in pieces(turn.text)]
    for call in choice["message"].get("tool_calls", ()):
        calls = [call | {"function": {"name": turn.tool, "arguments": ""}}]
        calls += [{"function": {"arguments": piece}} for piece in pieces(turn.json)]
        deltas += [{"tool_calls": [{"index": 0, **each}]} for each in calls]
    for delta in [*deltas, {}]:
        end = None if delta else choice["finish_reason"]
        yield whole | {"choices": [{"index": 0, "delta": delta, "finish_reason": end}]}
    if (asked.get("stream_options") or {}).get("include_usage"):
        yield whole | {"choices": [], "usage": usage}
    yield "[DONE]"


def response(turn):
    thought = [{"type": "reasoning_text", "text": THOUGHT}]
    reasoning = {"type": "reasoning", "id": f"rs_{turn.id}", "summary": [], "content": thought}
    if turn.tool:
        item = {"type": "function_call", "id": f"fc_{turn.id}", "call_id": f"call_{turn.id}"}
        item |= {"name": turn.tool, "arguments": turn.json}
    else:
        part = {"type": "output_text", "text": turn.text, "annotations": []}
        item = {"type": "message", "id": f"msg_{turn.id}", "role": "assistant", "content": [part]}
    return {
        "id": f"resp_{turn.id}",
        "object": "response",
        "created_at": 1,
        "model": turn.model,
        "status": "completed",
        "output": [each | {"status": "completed"} for each in (reasoning, item)],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": 9,
            "output_tokens": 9,
            "total_tokens": 18,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def response_events(turn, asked):
    whole = response(turn)
    begun = whole | {"status": "in_progress", "output": [], "usage": None}
    events = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(whole["output"]):
        events += [(kind, {"output_index": index, **rest}) for kind, rest in _item_events(item)]
    for number, (kind, event) in enumerate([*events, ("completed", {"response": whole})]):
        yield {"type": f"response.{kind}", "sequence_number": number, **event}


def _item_events(item):
    at, begun = {"item_id": item["id"]}, item | {"status": "in_progress"}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": begun | {"arguments": ""}}
        for piece in pieces(item["arguments"]):
            yield "function_call_arguments.delta", at | {"delta": piece}
        yield "function_call_arguments.done", at | {key: item[key] for key in ("name", "arguments")}
    else:
        (part,) = item["content"]
        at["content_index"] = 0
        of = "reasoning_part" if item["type"] == "reasoning" else "content_part"
        yield "output_item.added", {"item": begun | {"content": []}}
        yield f"{of}.added", at | {"part": part | {"text": ""}}
        for piece in pieces(part["text"]):
            yield f"{part['type']}.delta", at | {"delta": piece}
        yield f"{part['type']}.done", at | {"text": part["text"]}
        yield f"{of}.done", at | {"part": part}
    yield "output_item.done", {"item": item}


def message(turn):
    block = {"type": "text", "text": turn.text}
    if turn.tool:
        block = {"type": "tool_use", "id": f"call_{turn.id}", "name": turn.tool}
        block["input"] = turn.arguments
    return {
        "id": f"msg_{turn.id}",
        "type": "message",
        "role": "assistant",
        "model": turn.model,
        "content": [{"type": "thinking", "thinking": THOUGHT, "signature": turn.id}, block],
        "stop_reason": "tool_use" if turn.tool else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": 9, "output_tokens": 9},
    }


def message_events(turn, asked):
    whole = message(turn)
    thinking = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(THOUGHT)]
    thinking.append({"type": "signature_delta", "signature": turn.id})
    blocks = [({"type": "thinking", "thinking": ""}, thinking)]
    if turn.tool:
        deltas = [{"type": "input_json_delta", "partial_json": each} for each in pieces(turn.json)]
        blocks.append((whole["content"][1] | {"input": {}}, deltas))
    else:
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces(turn.text)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    delta = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
    yield {"type": "message_delta", "delta": delta, "usage": whole["usage"]}
    yield {"type": "message_stop"}


def _ollama_line(turn, done, **message):
    line = {"model": turn.model, "created_at": "2027-01-01T00:00:00Z", "done": done}
    if done:
        line |= {"done_reason": "stop", "prompt_eval_count": 9, "eval_count": 9}
        line |= {f"{stage}_duration": 9 for stage in ("total", "load", "prompt_eval", "eval")}
    return line | {"message": {"role": "assistant", "content": "", **message}}


def _ollama_calls(turn):
    function = {"index": 0, "name": turn.tool, "arguments": turn.arguments}
    return {"tool_calls": [{"id": f"call_{turn.id}", "function": function}]} if turn.tool else {}


def ollama(turn):
    return _ollama_line(turn, True, content=turn.text, thinking=THOUGHT, **_ollama_calls(turn))


def ollama_events(turn, asked):
    yield from (_ollama_line(turn, False, thinking=piece) for piece in pieces(THOUGHT))
    yield from (_ollama_line(turn, False, content=piece) for piece in pieces(turn.text))
    if turn.tool:
        yield _ollama_line(turn, False, **_ollama_calls(turn))
    yield _ollama_line(turn, True)


SHAPES = {
    "/v1/chat/completions": (chat, chat_events),
    "/v1/responses": (response, response_events),
    "/v1/messages": (message, message_events),
    "/api/chat": (ollama, ollama_events),
}
