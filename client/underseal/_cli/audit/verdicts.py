"""The six properties, and how findings add up to a verdict on each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from underseal._report import NodeReport
from underseal_core.errors import Check
from underseal_core.verify.trust import Party

Property = Literal[
    "Isolation in use",
    "No privileged access",
    "No retention",
    "Verifiable software",
    "Non-targetability",
    "Sealed, minimal requests",
]
PROPERTIES: tuple[Property, ...] = get_args(Property)
ISOLATION, NO_ACCESS, NO_RETENTION, VERIFIABLE, UNTARGETED, SEALED = PROPERTIES

# From best to worst. `assumed` rests on somebody's word, and `unknown` could not be checked.
Verdict = Literal["passed", "assumed", "unknown", "failed"]

# What depends on the software that runs. Other software could break any of these.
OF_SOFTWARE = NO_ACCESS, NO_RETENTION, VERIFIABLE, SEALED
OF_CHECK: dict[Check, tuple[Property, ...]] = {
    "hardware": PROPERTIES,
    "freshness": (ISOLATION, SEALED),
    "key": (UNTARGETED, SEALED),
    "release": OF_SOFTWARE,
    "node": (UNTARGETED,),
    "log": (VERIFIABLE,),
    "consistency": (VERIFIABLE, UNTARGETED),
    "backend": (ISOLATION, *OF_SOFTWARE),
    "gpu": (ISOLATION,),
    "model": (VERIFIABLE,),
}
OF_PARTY: dict[Party, tuple[Property, ...]] = {
    "operator": (ISOLATION, *OF_SOFTWARE),
    "publisher": (VERIFIABLE, UNTARGETED),
}


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    subject: str
    detail: str
    properties: tuple[Property, ...]


@dataclass(frozen=True)
class Judged:
    name: Property
    ok: bool
    verdict: Verdict
    because: tuple[str, ...]  # The subjects of the findings that decide it.


@dataclass(frozen=True)
class Audit:
    ok: bool
    verdict: Verdict
    simulated: bool
    log: str
    time: str
    properties: tuple[Judged, ...]
    findings: tuple[Finding, ...]  # The worst first.
    warnings: tuple[str, ...]
    nodes: tuple[NodeReport, ...]


def rank(finding: Finding) -> int:
    return get_args(Verdict).index(finding.verdict)


def worst(findings: Iterable[Finding]) -> Verdict:
    """With no finding at all, nothing has been shown."""
    found = max(findings, key=rank, default=None)
    return found.verdict if found else "unknown"


def is_ok(verdict: Verdict) -> bool:
    return verdict in ("passed", "assumed")


def judge(name: Property, findings: Iterable[Finding]) -> Judged:
    own = [finding for finding in findings if name in finding.properties]
    verdict = worst(own)
    because = dict.fromkeys(each.subject for each in own if each.verdict == verdict)
    return Judged(name, is_ok(verdict), verdict, tuple(because))
