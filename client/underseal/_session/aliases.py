"""Other names for models, for apps that have a vendor's names built in."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from underseal_core.errors import ConfigError


class Aliases:
    """Rules of the form `FROM=TO`. The first that fits counts, and `*` in FROM is any text."""

    def __init__(self, rules: Iterable[str]) -> None:
        if isinstance(rules, str | Mapping):
            raise ConfigError("model_aliases must be a list, like ['claude-*=my-model']")
        self._rules = []
        for rule in rules:
            pattern, _, name = (part.strip() for part in rule.partition("="))
            if not pattern or not name:
                raise ConfigError(f"the alias {rule!a} must be FROM=TO, like 'claude-*=my-model'")
            # Brackets are plain text, as in Claude Code's `sonnet[1m]`.
            self._rules.append((pattern.replace("[", "[[]").replace("?", "[?]"), name))

    def of(self, model: str) -> str | None:
        return next((name for pattern, name in self._rules if fnmatchcase(model, pattern)), None)
