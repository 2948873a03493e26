"""What an inspection found, for people and as JSON."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any

import typer

from underseal._cli.display import print_checks
from underseal_core.dates import Expired, by_the_clock, rfc3339
from underseal_core.errors import VerificationError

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
    expired: bool = False  # Whether a check failed on something that was valid once.

    def passed(self, name: str, detail: str) -> None:
        self.checks.append(Finding(name, True, detail))

    def skipped(self, name: str, detail: str) -> None:
        self.checks.append(Finding(name, None, detail))

    def shown(self, name: str, detail: str) -> None:
        """Records what the measurements show, which passes only if a vendor signed them."""
        if self.signed:
            self.passed(name, detail)
        else:
            self.skipped(name, f"{detail}, but by measurements that are not verified")

    def lacks(self, name: str, detail: str) -> None:
        self.skipped(name, detail)
        self.missing.append(detail)

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """Records a failure of the check, so that the checks after it still run."""
        try:
            yield
        except VerificationError as error:
            self.checks.append(Finding(name, False, error.detail))
            self.expired |= isinstance(error, Expired)

    def leave_out_the_clock(self) -> None:
        """Removes the doubt about this device's clock, for when the user gave the time."""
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
        print_checks(f"Checks as of {rfc3339(self.now)}", map(astuple, self.checks), mark_width=12)
        if self.claims:
            typer.secho("Claims (unverified)" if self.exit_status else "Claims", bold=True)
            for name, value in self.claims.items():
                typer.echo(f"  {name:<16}{value}")
        if self.expired:
            typer.echo("hint: to verify old evidence as of its own day, give --at")
        typer.secho(_VERDICTS[self.exit_status], bold=True)
