"""Settings for the coding apps that a base URL alone does not keep on the proxy."""

import json
import re
from pathlib import Path

from underseal._state.directory import ELSEWHERE, state_directory
from underseal_core.errors import ConfigError, StateError
from underseal_core.protocol.manifest import Model
from underseal_net.storage import files

# The publisher chooses the name, and apps expand marks in their settings, such as `{file:PATH}`.
_PLAIN_NAME = re.compile(r"\w[\w.:/@+-]*")
_CODEX_SETTING = re.compile(rb"(?m)^(?:model|model_provider|model_context_window) *=.*\n?")
_CODEX_TABLE = re.compile(rb"(?m)^\[|\Z")


def variables(model: Model) -> dict[str, str]:
    """Returns their variables, which lean on those of `environment.for_app`."""
    if not _PLAIN_NAME.fullmatch(model.name):
        raise ConfigError(
            f"the model's name {model.name!a} has marks that an app could read as a command; "
            "choose another with --model"
        )
    found = {"CODEX_HOME": str(_codex_home(model)), "OPENCODE_CONFIG_CONTENT": _opencode(model)}
    if model.context_length:  # Or it would assume a million tokens, and never compact.
        found["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(model.context_length)
    return found


def _codex_home(model: Model) -> Path:
    """Makes a home for Codex, which ignores OPENAI_BASE_URL and would send prompts to OpenAI.

    Its conversations then stay apart from those that the user could resume with a vendor's model.
    """
    # Of its providers, only this one takes its address from a variable.
    ours = f'model_provider = "ollama"\nmodel = {json.dumps(model.name, ensure_ascii=False)}\n'
    if model.context_length:
        ours += f"model_context_window = {model.context_length}\n"
    path = state_directory() / "codex" / "config.toml"
    try:
        files.make_directory(path.parent, 0o700)
        old = path.read_bytes() if path.exists() else b"[analytics]\nenabled = false\n"
        old = old.removeprefix(b"\xef\xbb\xbf")
        top = _CODEX_TABLE.split(old, maxsplit=1)[0]
        files.write_atomically(path, ours.encode() + _CODEX_SETTING.sub(b"", top) + old[len(top) :])
    except OSError as error:
        raise StateError(f"cannot write {path}: {error.strerror}. {ELSEWHERE}") from None
    return path.parent


def _opencode(model: Model) -> str:
    """Leaves opencode one provider, as it would otherwise choose among all that it has keys for."""
    entry = {}
    if model.context_length:
        # It compacts once a prompt leaves no room for an answer of this length.
        output = min(model.max_output_tokens or model.context_length, model.context_length // 4)
        entry["limit"] = {"context": model.context_length, "output": output}
    options = {"baseURL": "{env:OPENAI_BASE_URL}", "apiKey": "{env:OPENAI_API_KEY}"}
    settings = {
        "enabled_providers": ["underseal"],
        "provider": {"underseal": {"options": options, "models": {model.name: entry}}},
        **dict.fromkeys(("model", "small_model"), f"underseal/{model.name}"),
        "share": "disabled",
    }
    return json.dumps(settings)
