"""Presents each tool that an app runs as a function, since servers skip or refuse other kinds.

On Responses the calls then need to be turned back, which `calls.py` does.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from underseal_core.minimal.table.rules import Unfit
from underseal_gateway.request.fitting.builtin_tools import DESCRIBED, taking

Json = dict[str, Any]

# These come before the limits on what a server compiles, which see only the tools that it gets.
_MAX_TOOLS = 4096  # Counted each time that one is defined.
_MAX_NAME = 128
_PLAIN = frozenset({"function", "function_call", "function_call_output", "message", "reasoning"})
_VLLM_OWN = _PLAIN | {
    *("namespace", "additional_tools", "custom", "custom_tool_call", "custom_tool_call_output"),
    *("tool_search", "tool_search_call", "tool_search_output", "agent_message"),
}
# By a tool's type: the type of its calls, and their member that holds what the model wrote.
CALLS = {
    "function": ("function_call", "arguments"),
    "custom": ("custom_tool_call", "input"),
    "tool_search": ("tool_search_call", "arguments"),
    "shell": ("shell_call", "action"),
    "local_shell": ("local_shell_call", "action"),
    "apply_patch": ("apply_patch_call", "operation"),
}
_CALLED = {call: (kind, member) for kind, (call, member) in CALLS.items()}


class Tool(NamedTuple):
    """A tool as the app knows it."""

    kind: str
    name: str
    namespace: str | None

    @classmethod
    def of(cls, kind: str, holder: Json, namespace: str | None = None) -> "Tool":
        return cls(kind, holder.get("name", kind), namespace or holder.get("namespace"))

    @property
    def function(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


Presented = Mapping[str, Tool]  # By the name of the function that stands for each.


def present(path: str, checked: Json, server: str) -> Presented:
    """Changes a request's tools and earlier calls. Returns those whose calls must turn back."""
    if path == "/v1/responses":
        return _on_responses(checked, server)
    for tool in checked.get("tools", ()):
        if path.startswith("/v1/messages") and "type" in tool:
            if (kind := tool.pop("type").rpartition("_")[0]) not in DESCRIBED:
                raise _unknown(kind)
            tool.pop("max_characters", None)
            tool["description"], tool["input_schema"] = DESCRIBED[kind]
        elif tool.get("type") == "custom" and server != "vllm":
            raise _unknown("custom", "offer a function, or use /v1/responses")
    return {}


def _on_responses(checked: Json, server: str) -> Presented:
    items = checked.get("input", [])
    offered = [tool for holder in (checked, *items) for tool in holder.get("tools", ())]
    kinds = {each["type"] for each in (*offered, *items)}
    if server == "vllm" and kinds <= _VLLM_OWN:
        return {}
    tools: dict[str, Tool] = {}
    functions: dict[str, Json] = {}
    for count, (tool, given) in enumerate(_members(offered), 1):
        if count > _MAX_TOOLS or len(tool.function) > _MAX_NAME:
            reason = (
                f"must be at most {_MAX_TOOLS:,} tools, each named in 1 to {_MAX_NAME} characters "
                "with its namespace"
            )
            raise Unfit(reason, "invalid_field", "tools")
        if tools.get(tool.function, tool).namespace != tool.namespace:
            reason = "has two tools that become one function, `NAMESPACE__NAME`; rename one"
            raise Unfit(reason, "invalid_field", "tools")
        # A later definition takes the place of an earlier.
        tools[tool.function], functions[tool.function] = tool, _function(tool, given)
    if offered:
        checked["tools"] = list(functions.values())
    if items:
        checked["input"] = [_item(item) for item in items if item["type"] != "additional_tools"]
    if type(choice := checked.get("tool_choice")) is dict:
        names = {tool.name: tool.function for tool in tools.values() if tool.namespace}
        for chosen in choice.get("tools", [choice]):
            if chosen.get("type") in CALLS:
                name = Tool.of(chosen["type"], chosen).name
                chosen.update(
                    type="function", name=name if name in tools else names.get(name, name)
                )
    return {name: tool for name, tool in tools.items() if tool != ("function", name, None)}


def _members(offered: Iterable[Json]) -> Iterator[tuple[Tool, Json]]:
    for given in offered:
        if given["type"] != "namespace":
            yield Tool.of(given["type"], given), given
            continue
        if not given.get("name"):
            raise Unfit("has a namespace with no name", "invalid_field", "tools")
        about = given.get("description")
        for member in given.get("tools", ()):  # The first tells of the whole namespace.
            text, about = _joined(about, member.get("description")), None
            yield Tool.of(member["type"], member, given["name"]), member | {"description": text}


def _function(tool: Tool, given: Json) -> Json:
    function: Json = {
        name: given[name] for name in ("description", "parameters", "strict") if name in given
    }
    if tool.kind == "custom":
        grammar = given["format"].get("definition") if type(given.get("format")) is dict else None
        rule = f"`input` must follow this grammar:\n{grammar}" if type(grammar) is str else None
        function["description"] = _joined(given.get("description"), rule)
        function["parameters"] = taking("input", input={"type": "string"})
    elif tool.kind in DESCRIBED:
        function["description"], function["parameters"] = DESCRIBED[tool.kind]
    elif tool.kind not in CALLS:
        raise _unknown(tool.kind)
    return {"type": "function", "name": tool.function, **function}


def _item(item: Json) -> Json:
    kind = item["type"]
    if kind in _CALLED:
        kind, member = _CALLED[kind]
        written = {"input": item.get("input", "")} if kind == "custom" else item.get(member, {})
        call = {"name": Tool.of(kind, item).function, "arguments": _text(written)}
        return {"type": "function_call", "call_id": item.get("call_id", ""), **call}
    if kind == "agent_message":
        return {"type": "message", "role": "user", "content": _between_agents(item)}
    if kind.startswith("computer_"):
        raise _unknown("computer")
    if kind in _PLAIN:
        return item
    output = item.get("output", "")
    if kind == "tool_search_output":
        output = _text({"found": [tool.function for tool, _ in _members(item.get("tools", ()))]})
    elif kind == "apply_patch_call_output":
        output = _joined(item.get("status"), output)
    elif kind == "shell_call_output":
        output = _text(output)
    answered = item.get("call_id") or item.get("id", "")
    return {"type": "function_call_output", "call_id": answered, "output": output}


def _between_agents(item: Json) -> list[Json]:
    """No server here encrypts, so an `encrypted_content` part holds the model's plain text."""
    content = item.get("content", "")
    head = f"From {item.get('author', 'an agent')} to {item.get('recipient', 'you')}:\n"
    parts = [{"text": head}, *([{"text": content}] if type(content) is str else content)]
    texts = (part.get("text", part.get("encrypted_content")) for part in parts)
    return [
        part if text is None else {"type": "input_text", "text": text}
        for part, text in zip(parts, texts, strict=True)
    ]


def _joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _text(value: Any) -> str:
    return value if type(value) is str else msgspec.json.encode(value).decode()


def _unknown(kind: str, advice: str = "offer a function instead") -> Unfit:
    reason = f"has a `{kind}` tool, which this model's server cannot call; {advice}"
    return Unfit(reason, "unsupported_field", "tools")
