"""Refuses to have llama.cpp continue an assistant's turn where that could end it.

It parses that turn by recursion. It also feeds the turn to a grammar that it made itself, and
aborts if the text spells a token that ends a turn.
"""

from typing import Any

import msgspec

from underseal_core.minimal.table.rules import Unfit

MAX_BRACKETS = 1024  # Each level takes 4 KiB of a thread's stack.
# What is sure to become a message of llama.cpp's. It leaves out a turn with nothing else.
_PARTS = ("text", "input_text", "image", "image_url", "input_image", "input_audio", "tool_result")


def require_survivable(checked: dict[str, Any]) -> None:
    name = "messages" if "messages" in checked else "input"
    turns = checked.get(name)
    if type(turns) is not list:
        return
    continued = _assistants_end(turns) or (
        turns[-1:] if checked.get("continue_final_message") else []
    )
    if not continued:
        return
    choice = checked.get("tool_choice")
    forced = (choice.get("type") if type(choice) is dict else choice) not in (None, "auto", "none")
    if forced or "response_format" in checked or "json_schema" in checked:
        reason = "must end with a user's or a tool's turn, to go with a format or a forced tool"
        raise Unfit(reason, "unsupported_field", name)
    if sum(map(msgspec.json.encode(continued).count, b"[{")) > MAX_BRACKETS:
        reason = f"ends with an assistant's turn of over {MAX_BRACKETS:,} brackets; add a user's"
        raise Unfit(reason, "unsupported_field", name)


def _assistants_end(turns: list[Any]) -> list[dict[str, Any]]:
    """Returns the assistant's turns that may come last."""
    found = []
    for turn in reversed(turns):
        if type(turn) is not dict or "output" in turn:
            break
        if turn.get("role", "assistant") == "assistant":
            found.append(turn)
        elif _has_content(turn.get("content")):
            break
    return found


def _has_content(content: Any) -> bool:
    if type(content) is not list:
        return content is not None  # A string, or a raw text.
    return any(type(part) is dict and part["type"] in _PARTS for part in content)
