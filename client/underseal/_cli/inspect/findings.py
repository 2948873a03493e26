"""What an inspection found, for people and as JSON."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from shutil import get_terminal_size
from typing import Any

import typer

from underseal_core.dates import by_the_clock, rfc3339
from underseal_core.errors import VerificationError

_MARKS = {True: ("ok", "green"), False: ("FAILED", "red"), None: ("not checked", "yellow")}
_VERDICTS = (
    "Verified, as far as the checks marked ok go.",
    "NOT VERIFIED: a check failed.",
    "NOT VERIFIED: input is missing.",
)


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool | None  # None if it could not be checked.
    detail: str


@dataclass
class Findings:
    now: int
    checks: list[Finding] = field(default_factory=list)
    claims: dict[str, str] = field(default_factory=dict)  # Proven only if all is well.
    workload: str | None = None
    missing: list[str] = field(default_factory=list)  # Input without which there is no verdict.
    signed: bool = False  # Whether a vendor's signature was verified.

    def passed(self, name: str, detail: str) -> None:
        self.checks.append(Finding(name, True, detail))

    def skipped(self, name: str, detail: str) -> None:
        self.checks.append(Finding(name, None, detail))

    def lacks(self, name: str, detail: str) -> None:
        self.skipped(name, detail)
        self.missing.append(detail)

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """A failure is recorded, and the checks after it still run."""
        try:
            yield
        except VerificationError as error:
            self.checks.append(Finding(name, False, error.detail))

    def leave_out_the_clock(self) -> None:
        """For when `now` was given, and not read from the clock."""
        words = by_the_clock(self.now)
        self.checks = [replace(c, detail=c.detail.removesuffix(words)) for c in self.checks]

    @property
    def exit_status(self) -> int:
        if any(check.ok is False for check in self.checks):
            return 1
        return 0 if self.signed and not self.missing else 2

    def as_dict(self) -> dict[str, Any]:
        return {
            "ok": self.exit_status == 0,
            "at": rfc3339(self.now),
            "checks": [asdict(check) for check in self.checks],
            "workload": self.workload,
            "claims": self.claims,
        }

    def show(self) -> None:
        indent = " " * 26
        width = max(get_terminal_size().columns, 80) - len(indent)
        typer.secho(f"Checks as of {rfc3339(self.now)}", bold=True)
        for check in self.checks:
            word, colour = _MARKS[check.ok]
            lines = textwrap.wrap(check.detail, width, break_on_hyphens=False)
            mark = typer.style(f"{word:<12}", colour)
            typer.echo(f"  {mark}{check.name:<12}" + f"\n{indent}".join(lines))
        if self.claims:
            typer.secho("Claims (unverified)" if self.exit_status else "Claims", bold=True)
            for name, value in self.claims.items():
                typer.echo(f"  {name:<16}{value}")
        if any(check.ok is False and "expired" in check.detail.lower() for check in self.checks):
            typer.echo("hint: to verify old evidence as of its own day, give --at")
        typer.secho(_VERDICTS[self.exit_status], bold=True)
