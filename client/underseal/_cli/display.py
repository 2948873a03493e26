"""Prints reports and answers on a terminal."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import astuple
from shutil import get_terminal_size

import typer

from underseal._report import NO_PROTECTION, Report

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MARKS = {True: ("ok", "green"), False: ("FAILED", "red"), None: ("not checked", "yellow")}


def as_text(text: str) -> str:
    """Removes the control characters by which others' text could command a terminal."""
    return _CONTROL.sub("", text)


def show(report: Report) -> None:
    if report.simulated:
        typer.secho(NO_PROTECTION, fg="yellow", bold=True)
    for node in report.nodes:
        print_checks(f"node {node.name}", map(astuple, node.checks), mark_width=7)
        if node.unreachable:
            text = f"UNREACHABLE: {as_text(node.unreachable)}"
            typer.secho(textwrap.indent(textwrap.fill(text, width() - 2), "  "), fg="red")
    for warning in dict.fromkeys(each for node in report.nodes for each in node.warnings):
        typer.secho(f"warning: {warning}", fg="yellow")
    for reliance in report.trusted:
        text = f"The {reliance.party} is trusted: {reliance.could}."
        typer.secho(textwrap.fill(text, width(), subsequent_indent="  "), fg="yellow")


def print_checks(title: str, rows: Iterable[tuple[str, bool | None, str]], mark_width: int) -> None:
    indent = " " * (2 + mark_width + 12)
    room = width() - len(indent)
    typer.secho(title, bold=True)
    for name, ok, detail in rows:
        word, colour = _MARKS[ok]
        mark = typer.style(word.ljust(mark_width), colour)
        lines = textwrap.wrap(as_text(detail), room, break_on_hyphens=False)
        typer.echo(f"  {mark}{name:<12}" + f"\n{indent}".join(lines))


def width() -> int:
    return max(get_terminal_size().columns, 60)


def show_wallet(tokens: int) -> None:
    typer.echo(f"Tokens in the wallet: {tokens:,}")
