"""The variables that point an app at the proxy, and away from the vendors."""

from collections.abc import Mapping

from underseal._cli.proxy.access import KEY_PATH

# Each value, and the variables in which apps look for it.
_SET = {
    "{origin}/v1": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    # aider lets a `.env` file outrank the environment, and then applies its own options.
    "OPENAI_BASE_URL={origin}/v1": ("AIDER_SET_ENV",),
    "{origin}": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"),
    "{keyed}": ("OLLAMA_HOST", "OLLAMA_API_BASE", "OLLAMA_BASE_URL", "OLLAMA_CHAT_API_BASE"),
    "{keyed}/v1": ("CODEX_OSS_BASE_URL",),
    "{key}": (
        "OPENAI_API_KEY",
        "AIDER_OPENAI_API_KEY",
        "CODEX_API_KEY",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "OLLAMA_API_KEY",
    ),
    "{model}": (
        "OPENAI_MODEL",
        "OPENAI_MODEL_NAME",
        "OPENAI_DEFAULT_MODEL",
        "ANTHROPIC_MODEL",
        "ANTHROPIC_DEFAULT_FABLE_MODEL",
        "ANTHROPIC_DEFAULT_OPUS_MODEL",
        "ANTHROPIC_DEFAULT_SONNET_MODEL",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL",
        "ANTHROPIC_SMALL_FAST_MODEL",
        "CLAUDE_CODE_SUBAGENT_MODEL",
    ),
    "openai/{model}": ("AIDER_MODEL", "AIDER_WEAK_MODEL", "AIDER_EDITOR_MODEL"),
    "1": (
        # The Agents SDK's traces hold whole prompts, and go to OpenAI whatever the base URL.
        "OPENAI_AGENTS_DISABLE_TRACING",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        # Without it, a base URL in the user's or the project's settings outranks ours.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST",
    ),
    # Claude Code would begin each prompt with its version and how it was started.
    "0": ("CLAUDE_CODE_ATTRIBUTION_HEADER",),
    "false": ("AIDER_ANALYTICS",),
}
# Secrets that the app has no use for, and switches that would outrank its base URL.
_REMOVED = (
    "UNDERSEAL_API_KEY",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_VERTEX",
    "OPENAI_PROXY",
    "ANTHROPIC_PROXY",
)
_NO_PROXY = ("NO_PROXY", "no_proxy")


def for_app(given: Mapping[str, str], origin: str, key: str, model: str) -> dict[str, str]:
    """Returns the user's environment, changed for a proxy on 127.0.0.1."""
    facts = {"origin": origin, "keyed": f"{origin}{KEY_PATH}{key}", "key": key, "model": model}
    kept = {name: value for name, value in given.items() if name not in _REMOVED}
    ours = {name: value.format(**facts) for value, names in _SET.items() for name in names}
    return kept | ours | dict.fromkeys(_NO_PROXY, _no_proxy(given))


def _no_proxy(given: Mapping[str, str]) -> str:
    """Joins both spellings, as apps differ in which they read first."""
    hosts = [host.strip() for name in _NO_PROXY for host in given.get(name, "").split(",")]
    if "*" in hosts:  # Most apps understand it only on its own.
        return "*"
    return ",".join(dict.fromkeys(filter(None, [*hosts, "127.0.0.1"])))
