"""What every command shares: one-line errors, and naming the extra that is missing."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import typer

from underseal_core.errors import ConfigError, Error


def new_app(help: str, *, serves: bool = False) -> typer.Typer:
    """A command that `serves` does so even with no arguments; the others then show their help."""
    # Typer's own tracebacks can print local variables, which may hold prompts or keys.
    return typer.Typer(
        help=help,
        add_completion=False,
        no_args_is_help=not serves,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"this needs the `{extra}` extra, as {error.name} is not installed\n"
            f"hint: in Underseal's source folder, run: pip install '.[{extra}]'"
        ) from None


def run(module: str, extra: str) -> None:
    """Runs `module.app`. Exits with 2 for bad input and 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a character of an answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with needing(extra):
            import_module(module).app()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
