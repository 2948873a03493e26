"""What was checked on each node, and what came of it."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from underseal_core.errors import Check

if TYPE_CHECKING:
    from underseal_core.verify.trust import Reliance

NO_PROTECTION = "SIMULATED HARDWARE: there is no hardware protection."
CACHE_IN_USE = (
    "One machine holds each conversation in memory until it has been idle for 10 minutes, "
    "and can link its turns."
)


@dataclass(frozen=True)
class CheckResult:
    name: Check
    ok: bool
    detail: str


@dataclass(frozen=True)
class NodeReport:
    name: str
    checks: tuple[CheckResult, ...]  # They stop at the first that fails.
    trusted: tuple["Reliance", ...] = ()  # Who could defeat them, and was accepted by the app.
    unreachable: str | None = None  # Why no evidence came, in which case nothing was checked.
    warnings: tuple[str, ...] = ()  # Of what will soon fail a check.

    @property
    def ok(self) -> bool:
        return self.unreachable is None and all(check.ok for check in self.checks)

    def failing(self, failed: CheckResult) -> "NodeReport":
        others = (check for check in self.checks if check.name != failed.name)
        return replace(self, checks=(*others, failed))


@dataclass(frozen=True)
class Report:
    ok: bool
    simulated: bool
    nodes: tuple[NodeReport, ...]
    cache: bool = False  # The app asked for a cache, and a node that passed keeps one.
    trusted: tuple["Reliance", ...] = field(init=False)  # That of all the nodes, each once.

    def __post_init__(self) -> None:
        each = dict.fromkeys(reliance for node in self.nodes for reliance in node.trusted)
        object.__setattr__(self, "trusted", tuple(each))
