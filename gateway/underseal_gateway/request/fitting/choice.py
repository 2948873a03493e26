"""Makes llama.cpp heed a `tool_choice` that names tools. It reads only whether a call is needed."""

from typing import Any

from underseal_core.minimal.table.routes import ROUTES
from underseal_core.minimal.table.rules import Unfit


def narrow(path: str, checked: dict[str, Any]) -> None:
    """Leaves only the chosen tools on offer."""
    choice = checked.get("tool_choice")
    if type(choice) is not dict or "tools" not in ROUTES[path].shape.rules:
        return
    allowed: dict[str, Any] = choice.get("allowed_tools", choice)
    if names := set(map(_name, allowed.get("tools", [choice]))) - {None}:
        checked["tools"] = [tool for tool in checked.get("tools", ()) if _name(tool) in names]
        if not checked["tools"]:
            raise Unfit("must name one of `tools`", "invalid_field", "tool_choice")
        if not path.startswith("/v1/messages"):  # There it takes the choice as needing a call.
            checked["tool_choice"] = allowed.get("mode", "required")


def _name(tool: dict[str, Any]) -> str | None:
    name: str | None = tool.get("function", tool).get("name")
    return name
