"""Finds out whether a prompt overflows Ollama's context, which it would cut in silence.

Only its own routes can be told to refuse. So the prompt first goes to one of those for one token,
and the real request then finds it in Ollama's cache.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from underseal_core.minimal import long_texts

SHORT_PROMPT = 1024  # Bytes. A token has at least one, and Ollama's context is at least 2,048.
SHORT_INPUT = 120  # The same for an embedding model, whose context can be 128.
_MARGIN = " x" * 16  # For what this conversion and Ollama's differ in.


class Trial(NamedTuple):
    path: str
    body: bytes


def trial(path: str, checked: dict[str, Any], size: int) -> Trial | None:
    asked: dict[str, Any] = {"model": checked["model"], "truncate": False}
    if path in ("/v1/embeddings", "/api/embeddings"):
        given = checked.get("input", checked.get("prompt"))
        texts = given if type(given) is list else [given]
        long = [text for text in texts if type(text) is str and len(text.encode()) > SHORT_INPUT]
        return Trial("/api/embed", msgspec.json.encode(asked | {"input": long})) if long else None
    asked |= {"stream": False, "options": {"num_predict": 1}}
    if path == "/v1/completions" and size > SHORT_PROMPT and type(checked.get("prompt")) is str:
        asked |= {"prompt": checked["prompt"], "suffix": checked.get("suffix", "")}
        return Trial("/api/generate", msgspec.json.encode(asked))
    if path not in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
        return None
    system = checked.get("system", checked.get("instructions"))
    items = [{"role": "system", "content": system}] if system else []
    messages = list(map(_message, items + checked.get("messages", checked.get("input", []))))
    if not messages or (size <= SHORT_PROMPT and not any(each["images"] for each in messages)):
        return None
    messages[-1]["content"] += _MARGIN
    asked |= {"messages": messages, "tools": list(map(_tool, checked.get("tools", ())))}
    return Trial("/api/chat", msgspec.json.encode(asked))


def _message(item: dict[str, Any]) -> dict[str, Any]:
    """Converts a message or an item of any of the three APIs."""
    role = item.get("role", "tool" if "output" in item else "assistant")
    message = {"role": role, "content": "", "images": [], "tool_calls": []}
    texts, thoughts = [], [item.get("reasoning", item.get("encrypted_content", ""))]
    for part in _parts(item):
        image = part.get("image_url", part.get("source"))
        if type(image) is dict:
            image = image.get("url", image.get("data"))
        if image:
            message["images"].append(image.rpartition(",")[2])
        elif "name" in part and ("arguments" in part or "input" in part):
            call = {"name": part["name"], "arguments": _arguments(part)}
            message["tool_calls"].append({"function": call})
        texts.append(part.get("text", ""))
        thoughts.append(part.get("thinking", ""))
    message["content"], message["thinking"] = "".join(texts), "".join(thoughts)
    return message


def _parts(value: Any) -> Iterator[dict[str, Any]]:
    if type(value) is str:
        yield {"text": value}
    elif type(value) is list:
        for each in value:
            yield from _parts(each)
    elif type(value) is dict:
        yield value
        for key in ("content", "output", "tool_calls", "function"):
            yield from _parts(long_texts.decoded(value.get(key)))


def _arguments(call: dict[str, Any]) -> Any:
    given = call.get("arguments", call.get("input"))
    if type(given) is str:
        with suppress(msgspec.DecodeError, RecursionError):
            if given.startswith("{"):
                return msgspec.json.decode(given, type=msgspec.Raw)
    return given if type(given) is dict else {"input": given}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    given = tool.get("function", tool)
    function = {key: given[key] for key in ("name", "description") if key in given}
    function["parameters"] = given.get("parameters", given.get("input_schema", {}))
    return {"type": "function", "function": function}
