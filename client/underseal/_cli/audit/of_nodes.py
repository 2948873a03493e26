"""What the nodes' own evidence shows, summed up over the fleet."""

from collections.abc import Iterator, Sequence
from typing import get_args

from underseal._cli.audit.verdicts import (
    OF_CHECK,
    OF_PARTY,
    PROPERTIES,
    UNTARGETED,
    Finding,
    Verdict,
)
from underseal._report import NodeReport, Report
from underseal_core.choice import machines
from underseal_core.errors import Check, VerificationError
from underseal_core.protocol.manifest import Manifest, Node
from underseal_core.protocol.service import Service
from underseal_core.verify.trust import Trust

_NAMED = 5  # Nodes that a finding names. The report's `nodes` has them all.


def of_checks(report: Report) -> Iterator[Finding]:
    if away := [node for node in report.nodes if node.unreachable]:
        detail = f"{_names(away)} gave no answer: {away[0].unreachable}"
        yield Finding("unknown", "unreachable nodes", detail, PROPERTIES)
    answered = [(node, {check.name: check for check in node.checks}) for node in report.nodes]
    answered = [(node, checks) for node, checks in answered if checks]
    for name in get_args(Check):
        subject, properties = f"{name} check", OF_CHECK[name]
        ran = [(node, checks[name]) for node, checks in answered if name in checks]
        failed = [(node, check) for node, check in ran if not check.ok]
        if failed:
            # Only published software gets as far as `model`, which then tells of an outage.
            verdict: Verdict = "unknown" if name == "model" else "failed"
            detail = f"{_names([node for node, _ in failed])}: {failed[0][1].detail}"
            yield Finding(verdict, subject, detail, properties)
        elif len(ran) < len(answered):
            stopped = [node for node, checks in answered if name not in checks]
            detail = f"not run on {_names(stopped)}, as an earlier check failed"
            yield Finding("unknown", subject, detail, properties)
        elif ran:
            first, check = ran[0]
            where = first.name if len(ran) == 1 else f"all {len(ran):,} nodes. On {first.name}"
            yield Finding("passed", subject, f"passed on {where}: {check.detail}", properties)


def of_trust(report: Report, service: Service, trust: Trust) -> Iterator[Finding]:
    """Judges each party that could defeat a check, as an app with this trust would."""
    for reliance in report.trusted:
        subject, properties = f"trust in the {reliance.party}", OF_PARTY[reliance.party]
        try:
            trust.rely(service, reliance.party, reliance.could, "release")
        except VerificationError as error:
            yield Finding("failed", subject, error.detail, properties)
        else:
            yield Finding("assumed", subject, reliance.could, properties)


def of_unasked(manifest: Manifest, report: Report) -> Iterator[Finding]:
    """Nodes that show an earlier entry could keep an auditor from the rest of the roster."""
    asked = {node.name for node in report.nodes}
    if others := [node for node in manifest.nodes if node.name not in asked]:
        detail = f"the log lists {_names(others)}, but other nodes show an earlier roster"
        yield Finding("unknown", "nodes not challenged", detail, PROPERTIES)


def of_fleet(manifest: Manifest, service: Service) -> Iterator[Finding]:
    """Says what a relay could do that no evidence shows."""
    detail = "no evidence can show that the relay and the nodes' operator are different parties"
    models = sorted({model.name for release in manifest.releases for model in release.models})
    # A prompt is drawn among its model's machines, however many the others have.
    few = [m for m in models if 0 < len(machines(n for n in manifest.nodes if n.serves(m))) < 3]
    if few and service.min_nodes < 2:
        detail += f", and so few machines serve {', '.join(few)} that the relay can choose a user's"
    yield Finding("assumed", "trust in the relay", detail, (UNTARGETED,))


def _names(nodes: Sequence[NodeReport | Node]) -> str:
    names = ", ".join(node.name for node in nodes[:_NAMED])
    return names if len(nodes) <= _NAMED else f"{names} and {len(nodes) - _NAMED:,} more"
