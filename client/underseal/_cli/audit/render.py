"""An audit as text for a terminal, and as one page that loads nothing."""

import textwrap
from collections.abc import Iterable
from html import escape
from importlib.resources import files
from string import Template

import typer

from underseal._cli import display
from underseal._cli.audit.verdicts import Audit, Judged, Verdict
from underseal._report import NO_PROTECTION

_WORDS: dict[Verdict, tuple[str, str]] = {
    "passed": ("passed", "green"),
    "assumed": ("on trust", "yellow"),
    "unknown": ("NOT SHOWN", "magenta"),
    "failed": ("FAILED", "red"),
}
_HEADLINES: dict[Verdict, str] = {
    "passed": "The audit passed.",
    "assumed": "The audit passed. What it could not check for itself is marked as on trust.",
    "unknown": "The audit is incomplete: it found no fault, but could not check everything.",
    "failed": "The audit FAILED. Send this service no prompt until the findings are explained.",
}
_NAMED = 4  # Findings that a property's line names.


def show(audit: Audit) -> None:
    if audit.simulated:
        typer.secho(NO_PROTECTION, fg="yellow", bold=True)
    typer.secho(f"Audit of {display.as_text(audit.log)} at {audit.time}", bold=True)
    # The worst comes last, next to the verdicts, where a terminal leaves it in sight.
    for finding in sorted(audit.findings, key=lambda each: list(_WORDS).index(each.verdict)):
        _row(finding.verdict, f"{finding.subject}: {finding.detail}")
    for warning in audit.warnings:
        typer.secho(f"warning: {display.as_text(warning)}", fg="yellow")
    typer.secho("\nThe six properties", bold=True)
    for each in audit.properties:
        _row(each.verdict, each.name if each.ok else f"{each.name} ({_because(each)})")
    typer.secho(f"\n{_HEADLINES[audit.verdict]}", fg=_WORDS[audit.verdict][1], bold=True)


def page(audit: Audit) -> str:
    notes = [NO_PROTECTION] * audit.simulated + list(audit.warnings)
    template = Template(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.substitute(
        log=escape(audit.log),
        time=audit.time,
        verdict=audit.verdict,
        headline=_HEADLINES[audit.verdict],
        notes="".join(f'<p class="note">{escape(note)}</p>' for note in notes),
        properties=_rows((each.verdict, each.name, _because(each)) for each in audit.properties),
        findings=_rows((each.verdict, each.subject, each.detail) for each in audit.findings),
    )


def _because(judged: Judged) -> str:
    more = len(judged.because) - _NAMED
    return "; ".join(judged.because[:_NAMED]) + (f"; and {more:,} more" if more > 0 else "")


def _row(verdict: Verdict, text: str) -> None:
    word, colour = _WORDS[verdict]
    lines = textwrap.wrap(display.as_text(text), display.width() - 12, break_on_hyphens=False)
    typer.echo(f"  {typer.style(word.ljust(10), colour)}" + ("\n" + " " * 12).join(lines))


def _rows(rows: Iterable[tuple[Verdict, str, str]]) -> str:
    return "\n".join(
        f'<li><span class="{verdict}">{_WORDS[verdict][0].capitalize()}</span>'
        f"<div><b>{escape(title)}</b><p>{escape(detail)}</p></div></li>"
        for verdict, title, detail in rows
    )
