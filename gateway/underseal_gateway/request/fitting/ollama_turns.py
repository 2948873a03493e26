"""Converts a conversation of another API to Ollama's own messages, just as Ollama does.

To add more would be no safer: some templates print a message's calls only if it has no text.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from underseal_core.errors import Refusal
from underseal_core.minimal import long_texts

Item = dict[str, Any]

MAX_NAME = 256  # Ollama repeats a tool's name for each of its results.
# It repeats a role for each part, and changes its case, which could make an image's tag.
_is_role = re.compile("[A-Za-z0-9_ ]{0,64}").fullmatch
_TEXTS = ("text", "input_text", "output_text")


class Message(msgspec.Struct, omit_defaults=True):
    role: str
    content: str = ""
    images: list[str] = []
    thinking: str = ""
    tool_calls: list[Item] = []
    tool_call_id: str = ""
    tool_name: str = ""


def require_plain_roles(checked: Item) -> None:
    items = checked.get("messages", checked.get("input"))
    for item in items if type(items) is list else ():
        if type(item) is dict and not _is_role(str(item.get("role", ""))):
            raise Refusal(400, "invalid_field", "a message's `role` must be a word, such as `user`")


def of_chat(checked: Item) -> Iterator[Message]:
    items = checked.get("messages", ())
    # Of calls with one id, Ollama takes the first in the last message that has any.
    every = (call for item in items for call in reversed(item.get("tool_calls", ())))
    names = {call.get("id"): call.get("function", {}).get("name", "") for call in every}
    for item in items:
        role, content = item.get("role", ""), item.get("content")
        *earlier, last = content if type(content) is list and content else [content]
        yield from (_message(role, [part]) for part in earlier)
        message = _message(role, [last])
        if type(content) is not list or "tool_calls" in item:
            message.thinking = item.get("reasoning", "")
            message.tool_call_id = answered = item.get("tool_call_id", "")
            message.tool_calls = [
                _call(call.get("id"), call.get("function", {}))
                for call in item.get("tool_calls", ())
            ]
            if role.lower() == "tool":
                message.tool_name = _short(item.get("name") or names.get(answered, ""))
        yield message


def of_messages(checked: Item) -> Iterator[Message]:
    if (system := _message("system", checked.get("system"))).content:
        yield system
    for item in checked.get("messages", ()):
        content, results = item.get("content"), []
        message = _message(item.get("role", ""), content)
        for block in content if type(content) is list else ():
            if block["type"] == "tool_use":
                message.tool_calls.append(_call(block.get("id"), block))
            elif block["type"] == "thinking":
                message.thinking = block.get("thinking", message.thinking)
            elif block["type"] == "tool_result":
                results.append(_message("tool", block.get("content"), block.get("tool_use_id", "")))
        own = [message] if message != Message(message.role) else []
        yield from results + own if message.role.lower() == "user" else own + results


def of_responses(checked: Item) -> Iterator[Message]:
    messages, thought = [], ""  # A thought goes to the assistant's next message or call.
    if checked.get("instructions"):
        messages.append(_message("system", checked["instructions"]))
    for item in checked.get("input", ()):
        if item["type"] == "reasoning":
            thought = item.get("encrypted_content", "")
            continue
        if item["type"] == "function_call":
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant"))
            messages[-1].tool_calls.append(_call(item.get("call_id"), item))
        elif "output" in item:
            messages.append(_message("tool", item["output"], item.get("call_id", "")))
        else:
            messages.append(_message(item.get("role", "user"), item.get("content")))
        if thought and messages[-1].role == "assistant":
            messages[-1].thinking, thought = thought, ""
    yield from messages
    if thought:
        yield Message("assistant", thinking=thought)


def _message(role: str, content: Any, answered: str = "") -> Message:
    texts, images = [], []
    for part in map(long_texts.decoded, content if type(content) is list else [content]):
        if type(part) is str:
            texts.append(part)
        elif type(part) is dict and part.get("type") in _TEXTS:
            texts.append(part.get("text", ""))
        elif type(part) is dict and (media := _media(part)):
            images.append(media.rpartition(",")[2])
    return Message(role, "".join(texts), images, tool_call_id=answered)


def _media(part: Item) -> Any:
    """Returns only what the table noted as media, since nothing else has been measured."""
    given = part.get("source" if part.get("type") == "image" else "image_url")
    given = given or part.get("input_audio")
    return given.get("url", given.get("data")) if type(given) is dict else given


def _call(identifier: str | None, call: Item) -> Item:
    given = call.get("arguments", call.get("input", {}))
    if type(given) is str and given.lstrip().startswith("{"):
        with suppress(msgspec.DecodeError, RecursionError):
            given = msgspec.json.decode(given, type=msgspec.Raw)
    # An empty string is no arguments. Ollama refuses any other that is no object, here as there.
    return {"id": identifier, "function": {"name": call.get("name"), "arguments": given or {}}}


def _short(name: str) -> str:
    if len(name) > MAX_NAME:
        message = f"a tool's name has over {MAX_NAME} characters"
        raise Refusal(400, "invalid_field", message)
    return name
