"""Turns a model's calls to functions back into calls to the tools that those stood for."""

import json
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from underseal_core.errors import Refusal
from underseal_core.minimal import json_body
from underseal_core.minimal.members import Members, of_answer, of_object
from underseal_gateway.request.fitting.functions import CALLS, Presented, Tool

_MAX_OPEN = 1024
_MAX_ID = 128
_DELTA = "response.custom_tool_call_input.delta"
# What SDKs require of a call before the model has written it, or if it wrote too little.
_BLANK: dict[str, dict[str, Any]] = {
    "shell": {"commands": []},
    "local_shell": {"type": "exec", "command": [], "env": {}},
    "apply_patch": {"type": "update_file", "path": "", "diff": ""},
}
_encode = msgspec.json.Encoder().encode


class Calls:
    """Reads one filtered answer on Responses, and leaves alone what has an unexpected shape."""

    def __init__(self, presented: Presented) -> None:
        self._presented = presented
        self._open: dict[bytes, Tool] = {}  # By the id of the call's item.

    def in_response(self, data: bytes) -> bytes:
        with suppress(ValueError):
            response = of_object(data)
            if isinstance(output := of_answer(bytes(response.get("output", b"{}"))), list):
                response["output"] = Raw(_encode([self._item(item) for item in output]))
                return _encode(response)
        return data

    def in_events(self, events: bytes) -> bytes:
        return b"\n\n".join(map(self._event, events.split(b"\n\n")))

    def _event(self, whole: bytes) -> bytes:
        if b"function_call" not in whole:
            return whole
        head, mark, data = whole.partition(b"data: ")
        try:
            event = of_object(data)
            if "response" in event:
                event["response"] = Raw(self.in_response(bytes(event["response"])))
            elif "item" in event:
                event["item"] = Raw(_encode(self._item(of_object(event["item"]))))
        except ValueError:
            return whole
        if tool := self._open.get(bytes(event.get("item_id", b""))):
            if tool.kind == "custom" and "delta" in event:
                # The input comes whole with the finished item. These show that the model works.
                head = b"event: %b\n" % _DELTA.encode()
                event |= _members(type=_DELTA, delta="")
            elif tool.kind != "function":
                return b":"
            elif "name" in event:
                event |= _members(name=tool.name)
        return head + mark + _encode(event)

    def _item(self, item: Members) -> Members:
        tool = self._presented.get(_string(item, "name"))
        if tool is None or _string(item, "type") != "function_call":
            return item
        if 0 < len(known := bytes(item.get("id", b""))) <= _MAX_ID and len(self._open) < _MAX_OPEN:
            self._open[known] = tool
        del item["name"]
        if tool.kind in ("function", "custom"):
            item |= _members(name=tool.name, namespace=tool.namespace)
        if tool.kind != "function":
            kind, member = CALLS[tool.kind]
            written = _written(tool.kind, _string(item, "arguments"))
            item.pop("arguments", None)
            item |= _members(type=kind, **{member: written})
        if tool.kind == "tool_search":
            item |= _members(execution="client")
        return item


def _written(kind: str, arguments: str) -> Any:
    try:
        given = json_body.read(arguments.encode())
    except Refusal:
        given = {}
    if kind == "custom":
        return given["input"] if type(given.get("input")) is str else arguments
    return _BLANK.get(kind, {}) | given


def _string(members: Members, name: str) -> str:
    data = bytes(members.get(name, b""))
    text: str = json.loads(data.decode(errors="replace")) if data.startswith(b'"') else ""
    return text.encode(errors="replace").decode()  # Half a surrogate pair could not be written.


def _members(**values: Any) -> Members:
    return {name: Raw(_encode(value)) for name, value in values.items() if value is not None}
