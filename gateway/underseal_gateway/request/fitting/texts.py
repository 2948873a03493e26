"""Bounds each prompt's text, which a server parses and tokenises before it looks at its context.

That can take over 100 times the text's size in memory, and time that grows with the square of its
special tokens or JSON keys. The server does not stop when its caller hangs up.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

from underseal_core.errors import Refusal
from underseal_core.protocol.constants import Code

# Each `<` or `[` may begin a special token, and each `[` or `{` a level of JSON inside a text.
MAX_BRACKETS, MAX_KEYS = 1 << 15, 1 << 16

_OPENERS = b"[", b"{", b"<"
_escaped = re.compile(rb"\\u00(?:3[cC]|5[bB])").finditer  # The same, in a call's arguments.
_keys = re.compile(rb'"(?: |\\[nrt])*+:').finditer


def require_readable(
    checked: dict[str, Any], body: bytes, media: Sequence[str], server: str, most: int
) -> None:
    if len(body) <= min(most, MAX_BRACKETS):
        return
    unread = _size_of(set(map(id, media)), checked) if media and len(body) > most else 0
    for prompt in (body,) if media or _is_conversation(checked) else _batch(checked):
        if len(prompt) - unread > most:
            message = f"the prompt is too long: the model's context takes {most:,} bytes of text"
            raise Refusal(400, "context_length_exceeded", message)
        if server != "vllm" and (
            any(islice(_openers(prompt), MAX_BRACKETS, None))
            or any(islice(_keys(prompt), MAX_KEYS, None))
        ):
            message = f"a prompt has over {MAX_BRACKETS:,} brackets or {MAX_KEYS:,} JSON keys"
            raise Refusal(413, Code.TOO_MUCH_WORK, f"{message}; shorten it")


def _openers(prompt: bytes) -> Iterator[object]:
    for opener in _OPENERS:
        at = 0
        while at := prompt.find(opener, at) + 1:  # Ten times as fast as counting, over plain text.
            yield at
    if b"\\" in prompt:
        yield from _escaped(prompt)


def _size_of(media: set[int], value: Any) -> int:
    """Counts the media that are still in the request, since fitting may have dropped some."""
    if type(value) is str:
        return len(value) if id(value) in media else 0
    inner = value.values() if type(value) is dict else value if type(value) is list else ()
    return sum(_size_of(media, each) for each in inner)


def _is_conversation(checked: dict[str, Any]) -> bool:
    items = checked.get("input")
    return "messages" in checked or (type(items) is list and dict in map(type, items))


def _batch(checked: dict[str, Any]) -> Iterator[bytes]:
    for value in checked.values():
        several = type(value) is list and value and type(value[0]) in (str, list, dict)
        yield from map(msgspec.json.encode, value if several else (value,))
