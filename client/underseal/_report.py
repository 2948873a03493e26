"""What was checked on each node, and what came of it."""

from dataclasses import dataclass

from underseal_core.errors import Check

NO_PROTECTION = "SIMULATED HARDWARE: there is no hardware protection."


@dataclass(frozen=True)
class CheckResult:
    name: Check
    ok: bool
    detail: str


@dataclass(frozen=True)
class NodeReport:
    name: str
    checks: tuple[CheckResult, ...]  # They stop at the first that fails.

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def failing(self, failed: CheckResult) -> "NodeReport":
        return NodeReport(self.name, (*(c for c in self.checks if c.name != failed.name), failed))


@dataclass(frozen=True)
class Report:
    ok: bool
    simulated: bool
    nodes: tuple[NodeReport, ...]
