"""Reports and answers on a terminal."""

import re
import textwrap
from shutil import get_terminal_size

import typer

from underseal._report import NO_PROTECTION, Report

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_text(text: str) -> str:
    """Without the control characters by which others' text could command a terminal."""
    return _CONTROL.sub("", text)


def show(report: Report) -> None:
    if report.simulated:
        typer.secho(NO_PROTECTION, fg="yellow", bold=True)
    indent = " " * 21
    width = max(get_terminal_size().columns, 60) - len(indent)
    for node in report.nodes:
        typer.secho(f"node {node.name}", bold=True)
        for check in node.checks:
            mark = typer.style(*(("ok    ", "green") if check.ok else ("FAILED", "red")))
            lines = textwrap.wrap(as_text(check.detail), width)
            typer.echo(f"  {mark} {check.name:<12}" + f"\n{indent}".join(lines))
