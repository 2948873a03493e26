"""Refuses to have llama.cpp continue an assistant's turn under a grammar that it made itself.

It feeds that turn's text to the grammar, and aborts if the text spells a token that ends a turn.
"""

from typing import Any

from underseal_core.minimal.table.rules import Unfit

# What is sure to become a message of llama.cpp's. It leaves out a turn with nothing else.
_PARTS = ("text", "input_text", "image", "image_url", "input_image", "input_audio", "tool_result")


def require_survivable(checked: dict[str, Any]) -> None:
    choice = checked.get("tool_choice")
    forced = (choice.get("type") if type(choice) is dict else choice) not in (None, "auto", "none")
    if not (forced or "response_format" in checked or "json_schema" in checked):
        return
    name = "messages" if "messages" in checked else "input"
    if checked.get("continue_final_message") or _may_end_with_assistant(checked.get(name, [])):
        reason = "must end with a user's or a tool's turn, to go with a format or a forced tool"
        raise Unfit(reason, "unsupported_field", name)


def _may_end_with_assistant(turns: list[dict[str, Any]]) -> bool:
    for turn in reversed(turns):
        if "output" in turn:
            return False
        if turn.get("role", "assistant") == "assistant":
            return True
        content = turn.get("content", [])
        if type(content) is not list and content is not None:  # A string, or a raw text.
            return False
        if any(type(part) is dict and part["type"] in _PARTS for part in content or ()):
            return False
    return False
