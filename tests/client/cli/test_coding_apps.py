"""What `underseal run` sets up for Codex, opencode and Claude Code. `make apps` runs them."""

import json
import tomllib
from pathlib import Path

import pytest

from underseal import ConfigError, StateError
from underseal._cli.proxy import coding_apps
from underseal_core.protocol.manifest import Model

SMALL = Model("Org/a-3.1_b:8b", "0" * 64, "vllm", context_length=8000, max_output_tokens=8000)


def test_each_learns_the_context_length():
    variables = coding_apps.variables(SMALL)
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "8000"
    models = json.loads(variables["OPENCODE_CONFIG_CONTENT"])["provider"]["underseal"]["models"]
    assert models == {"Org/a-3.1_b:8b": {"limit": {"context": 8000, "output": 2000}}}
    codex = tomllib.loads(Path(variables["CODEX_HOME"], "config.toml").read_text())
    assert (codex["model"], codex["model_context_window"]) == ("Org/a-3.1_b:8b", 8000)


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_codex_keeps_the_users_settings_but_not_another_provider(start, end):
    path = Path(coding_apps.variables(SMALL)["CODEX_HOME"], "config.toml")
    lines = ['model_provider="openai"', "model_context_window = 1", "a = 1", "[b]", "model = 2"]
    path.write_bytes((start + end.join(lines)).encode())
    coding_apps.variables(Model("next", "0" * 64, "vllm"))
    kept = {"a": 1, "b": {"model": 2}}
    assert tomllib.loads(path.read_text()) == {"model_provider": "ollama", "model": "next", **kept}


def test_nothing_runs_without_a_home_for_codex(tmp_path):
    (tmp_path / "state").touch()
    with pytest.raises(StateError, match="UNDERSEAL_STATE_DIR"):
        coding_apps.variables(SMALL)


@pytest.mark.parametrize("name", ["{file:~/secret}", "{env:SECRET}", 'a"b', "$(a)", "%A%", "-a"])
def test_a_models_name_cannot_command_the_app(name):
    with pytest.raises(ConfigError, match="could read as a command"):
        coding_apps.variables(Model(name, "0" * 64, "vllm"))
