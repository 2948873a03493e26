"""Bounds each prompt's text, which a server parses and tokenises before it looks at its context.

That can take over 100 times the text's size in memory, and time that grows with the square of its
special tokens or JSON keys. The server does not stop when its caller hangs up.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from underseal_core.errors import Refusal
from underseal_core.minimal.request import Call
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.protocol.constants import Code

# Each `<` or `[` may begin a special token, and each `[` or `{` a level of JSON inside a text.
MAX_BRACKETS, MAX_KEYS = 1 << 15, 1 << 16

_BATCHES = ("/v1/completions", "/v1/embeddings", "/api/embed", "/v1/rerank", "/v1/score")
_OPENERS = b"[", b"{", b"<"
_escaped = re.compile(rb"\\u00(?:3[cC]|5[bB])").finditer  # The same, in a call's arguments.
_keys = re.compile(rb'"(?: |\\[nrt])*+:').finditer


def require_readable(
    call: Call, checked: dict[str, Any], body: bytes, server: str, most: int
) -> None:
    if len(body) <= min(most, MAX_BRACKETS):
        return
    unread = _size_of(set(map(id, call.media)), checked) if call.media and len(body) > most else 0
    for prompt in _prompts(call, checked, body):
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


def _prompts(call: Call, checked: dict[str, Any], body: bytes) -> Iterator[bytes]:
    if ROUTES[call.path].form:
        yield msgspec.json.encode({name: checked[name] for name in checked.keys() - {"file"}})
    elif call.media or "messages" in checked or call.path not in _BATCHES:
        yield body
    else:
        for value in checked.values():
            several = type(value) is list and value and type(value[0]) in (str, list, dict)
            yield from map(msgspec.json.encode, value if several else (value,))
