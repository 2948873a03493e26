"""The flags that several commands share. Each sets the SDK's option of the same name."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

ServiceFile = Annotated[
    Path, typer.Option("--service", metavar="FILE", help="The publisher's service file.")
]

Command = Callable[..., None]


def _switch(name: str, help: str) -> inspect.Parameter:
    kind = Annotated[bool, typer.Option(f"--{name.replace('_', '-')}", help=help)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=kind)


def _repeated(name: str, flag: str, metavar: str, help: str) -> inspect.Parameter:
    kind = Annotated[list[str], typer.Option(flag, metavar=metavar, help=f"{help} Repeatable.")]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=[], annotation=kind)


TRUST = (
    _switch("trust_operator", "Accept nodes whose operator could read prompts."),
    _switch("trust_publisher", "Accept a log with no independent witness."),
    _repeated("witnesses", "--witness", "VKEY", "A witness that is independent."),
    _switch("allow_simulated", "Accept simulated hardware off loopback."),
)
SHARED_CACHE = _switch("allow_shared_cache", "Accept a prompt cache that users share.")
PROMPTS = (
    _switch("hold", "Have streams held back until they are whole."),
    _switch("cache", "Let one node keep each conversation's cache, and so link its turns."),
    _switch("trust_issuer", "Keep no wallet: fetch a token just before each prompt."),
    SHARED_CACHE,
)
ALIASES = _repeated(
    "model_aliases", "--model-alias", "FROM=TO", "Ask TO in place of FROM, where * is any text."
)


def taking(*flags: inspect.Parameter) -> Callable[[Command], Command]:
    """Gives a command these flags, and passes it their values as `options`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**given: Any) -> None:
            options = {flag.name: given.pop(flag.name) for flag in flags}
            command(options=options, **given)

        own = inspect.signature(command).parameters.values()
        shown = [*(each for each in own if each.name != "options"), *flags]
        with_flags.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in shown}
        return with_flags

    return decorate
