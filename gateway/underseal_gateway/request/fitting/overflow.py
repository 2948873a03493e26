"""Finds out whether a prompt overflows Ollama's context, which it would cut in silence.

Only its own routes can be told to refuse. So the prompt first goes to one of those for one token,
and the real request then finds it in Ollama's cache.
"""

from typing import Any, NamedTuple

import msgspec

from underseal_core.errors import Refusal
from underseal_core.protocol.constants import Code
from underseal_gateway.request.fitting import ollama_turns

SHORT_PROMPT = 1024  # Bytes. A token has at least one, and Ollama's context is at least 2,048.
SHORT_INPUT = 120  # The same for an embedding model, whose context can be 128.
_MARGIN = " x" * 16  # For what this conversion and Ollama's differ in.
_IMAGE = " x" * 768  # The tokens that Ollama may count for an image when it decides what to cut.
# To cut a chat, Ollama tokenises all that is left for each message that it drops. That may cost as
# much as one text of 1 MiB, whose time can grow with the square of its size.
MAX_REREAD, _LINEAR_BELOW = 1 << 40, 1 << 15
_TURNS = {
    "/v1/chat/completions": ollama_turns.of_chat,
    "/v1/messages": ollama_turns.of_messages,
    "/v1/responses": ollama_turns.of_responses,
}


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
    messages = list(_TURNS[path](checked)) if path in _TURNS else []
    if not messages or (size <= SHORT_PROMPT and not any(each.images for each in messages)):
        return None
    if last := next((each for each in reversed(messages) if each.content or each.images), None):
        last.content += _MARGIN + _IMAGE * sum(len(each.images) for each in messages)
    asked |= {"messages": messages, "tools": list(map(_tool, checked.get("tools", ())))}
    return Trial("/api/chat", msgspec.json.encode(asked))


def require_quick_cut(checked: dict[str, Any], size: int) -> None:
    """Bounds a chat that the app lets Ollama cut. `size` leaves out its images."""
    cost = len(checked.get("messages", ())) * size * max(size, _LINEAR_BELOW)
    if checked.get("truncate") and cost > MAX_REREAD:
        message = "this chat is too long for `truncate`; leave out its earliest messages"
        raise Refusal(413, Code.TOO_MUCH_WORK, message)


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    given = tool.get("function", tool)
    function = {key: given[key] for key in ("name", "description") if key in given}
    function["parameters"] = given.get("parameters", given.get("input_schema", {}))
    return {"type": "function", "function": function}
