"""The tools that OpenAI and Anthropic define by a type alone, described for any other model."""

from typing import Any

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_TEXTS, _RANGE = {"type": "array", "items": _TEXT}, {"type": "array", "items": _INTEGER}
_EDIT = {
    **dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT),
    "insert_line": _INTEGER,
    "view_range": _RANGE,
}
_EDITS = "view create str_replace insert"


def taking(required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required.split()}


def _one_of(words: str) -> dict[str, Any]:
    return {"type": "string", "enum": words.split()}


# Each has a description and a schema. Anthropic's types end in a date, which is left out here.
DESCRIBED: dict[str, tuple[str, dict[str, Any]]] = {
    "shell": (
        "Runs shell commands, in order.",
        taking("commands", commands=_TEXTS, timeout_ms=_INTEGER),
    ),
    "local_shell": (
        "Runs a program. `command` is its name and then its arguments.",
        taking("command", command=_TEXTS, working_directory=_TEXT, timeout_ms=_INTEGER),
    ),
    "apply_patch": (
        "Creates, updates or deletes a file. Each line of `diff` starts with + to add it, - to "
        "remove it, or a space for context. A line of @@ starts each hunk of an update.",
        taking(
            "type path", type=_one_of("create_file update_file delete_file"), path=_TEXT, diff=_TEXT
        ),
    ),
    "bash": (
        "Runs a command in a shell that keeps its state, or restarts that shell.",
        taking("", command=_TEXT, restart={"type": "boolean"}),
    ),
    "text_editor": (
        "Views, creates and edits files. `old_str` must occur just once.",
        taking("command path", command=_one_of(_EDITS), **_EDIT),
    ),
    "memory": (
        "Keeps notes between conversations, as files under /memories.",
        taking(
            "command",
            command=_one_of(f"{_EDITS} delete rename"),
            **_EDIT,
            old_path=_TEXT,
            new_path=_TEXT,
        ),
    ),
}
