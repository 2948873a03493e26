"""Puts a request in its server's own words, where that would refuse or ignore the app's."""

from typing import Any

from underseal_core.minimal.table.rules import Unfit
from underseal_gateway.request.fitting import choice

_THOUGHTS = ("reasoning", "thinking")


def translate(path: str, checked: dict[str, Any], server: str) -> None:
    if server == "llama.cpp":
        if path == "/v1/rerank":
            _require_plain_query(checked.get("query"))
        _keep_format(path, checked)
        choice.narrow(path, checked)
    elif server == "ollama" and path in ("/api/chat", "/api/generate", "/api/embed"):
        checked.setdefault("truncate", False)
    elif server == "vllm" and checked.get("echo") and _scores_prompt(path, checked):
        reason = "is refused here: vLLM would compute `prompt_logprobs` for it"
        raise Unfit(reason, "unsupported_field", "echo")
    if path == "/v1/chat/completions":
        for message in checked.get("messages", ()):
            if type(message.get("content")) is list:
                _lift_reasoning(message, server)
    elif path == "/v1/responses" and "input" in checked:
        checked["input"] = [item for item in checked["input"] if _fit_reasoning(item, server)]


def _scores_prompt(path: str, checked: dict[str, Any]) -> bool:
    return path == "/v1/chat/completions" or checked.get("logprobs") is not None


def _require_plain_query(query: Any) -> None:
    """llama.cpp aborts on a pair with no tokens, and puts the document in for each `{document}`."""
    if type(query) is not str or not query.strip() or "{document}" in query:
        raise Unfit(
            "must be a text that is not empty and has no `{document}`", "invalid_field", "query"
        )


def _keep_format(path: str, checked: dict[str, Any]) -> None:
    """llama.cpp reads only Chat's `response_format`, and only with a schema."""
    if path == "/v1/responses" and (wanted := checked.get("text", {}).pop("format", None)):
        nested = {"type": "json_schema", "json_schema": {"schema": wanted.get("schema")}}
        checked["response_format"] = nested if "schema" in wanted else wanted
    if checked.get("response_format") == {"type": "json_object"}:
        checked["response_format"] = {"type": "json_object", "schema": {"type": "object"}}


def _lift_reasoning(message: dict[str, Any], server: str) -> None:
    """Moves earlier reasoning from a message's parts to its own field."""
    thoughts: list[str] = []
    others = []
    for part in message["content"]:
        if type(part) is dict and part["type"] in _THOUGHTS:
            thoughts.append(part.get(part["type"]) or part.get("text", ""))
        else:
            others.append(part)
    if thoughts:
        message["content"] = others or ""
        field = "reasoning_content" if server == "llama.cpp" else "reasoning"
        message.setdefault(field, "".join(thoughts))


def _fit_reasoning(item: dict[str, Any], server: str) -> bool:
    """Returns whether to send an item. llama.cpp refuses reasoning that comes without its text."""
    if item["type"] != "reasoning" or server == "ollama":
        return True
    item.pop("encrypted_content", None)  # vLLM refuses it. Only Ollama's is plain text.
    item.setdefault("summary", [])
    return server == "vllm" or bool(item.get("content"))
