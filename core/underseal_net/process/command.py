"""What every command shares: one-line errors, and naming the extra that is missing."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

from underseal_core import VERSION
from underseal_core.errors import ConfigError, Error

if TYPE_CHECKING:
    import typer


class Parser(argparse.ArgumentParser):
    """Parses the gateway's and the relay's arguments, so that their images need no Typer."""

    def __init__(self, prog: str, description: str, **more: Any) -> None:
        # argparse makes a subcommand's parser itself, with more settings in newer versions.
        super().__init__(prog, description=description, allow_abbrev=False, **more)

    def add_version(self) -> None:
        self.add_argument("--version", action="version", version=f"{self.prog} {VERSION}")

    def format_help(self) -> str:
        return super().format_help().replace("usage:", "Usage:", 1)  # As in the other commands.


def new_app(help: str, *, serves: bool = False, completion: bool = False) -> "typer.Typer":
    """Makes a Typer command whose tracebacks show no local variable, such as a prompt or a key."""
    import typer

    return typer.Typer(
        help=help,
        add_completion=completion,
        no_args_is_help=not serves,  # A server serves even with no arguments.
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def new_command(name: str, help: str, *, completion: bool = False) -> "typer.Typer":
    """Makes a program's outermost Typer command, which has `--version`."""
    import typer

    app = new_app(help, completion=completion)

    def show(asked: bool) -> None:
        if asked:
            typer.echo(f"{name} {VERSION}")
            raise typer.Exit

    option = typer.Option("--version", callback=show, is_eager=True, help="Print the version.")

    @app.callback()
    def main(version: Annotated[bool, option] = False) -> None:
        pass

    return app


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"this needs the `{extra}` extra, as {error.name} is not installed\n"
            f"hint: in Underseal's source folder, run: pip install '.[{extra}]'"
        ) from None


@contextmanager
def reporting_errors(extra: str) -> Iterator[None]:
    """Prints our errors in one line, and exits with 2 for bad input and 1 for any other."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a character of an answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with needing(extra):
            yield
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def run(module: str, extra: str) -> None:
    with reporting_errors(extra):
        import_module(module).app()
