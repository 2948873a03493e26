"""Runs one audit after another, with one client and one monitor that remember what they saw."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from underseal import Client
from underseal._cli.audit import of_log, of_nodes
from underseal._cli.audit.verdicts import PROPERTIES, Audit, Finding, is_ok, judge, rank, worst
from underseal._options import Options
from underseal._report import NO_PROTECTION, Report
from underseal._session.trust import trust_of
from underseal._state.directory import state_directory
from underseal._state.history import History
from underseal_core.dates import rfc3339
from underseal_core.errors import NetworkError, VerificationError
from underseal_core.protocol.manifest import Release
from underseal_core.protocol.service import Service
from underseal_core.verify.witnesses import policy_of
from underseal_core.workload import Image
from underseal_net.monitor.monitor import Monitor
from underseal_net.monitor.reading import NOTHING, Pass
from underseal_net.monitor.rebuild import rebuilt
from underseal_net.storage.files import load_toml


class Auditor:
    def __init__(
        self,
        path: Path,
        options: Options,
        log: str | None,
        registry: Sequence[Image] | None,
        since: int,
        source: Path | None,
    ) -> None:
        self.service = load_toml(path, Service)
        self._trust = trust_of(options)
        self._warnings: list[str] = []
        state = state_directory() / "audits"
        self._monitor = Monitor(self.service.log, log, registry, state, self._note, since)
        self._rebuild = cache(partial(rebuilt, source)) if source else None
        self._of_release = partial(
            of_log.of_release,
            registry=registry is not None,
            shared_cache=options.get("allow_shared_cache", False),
            rebuild=self._rebuild,
        )
        self._settled = NOTHING
        self._releases: dict[Release, None] = {}  # Every one that the log has listed.
        self.log_size = 0
        self._began = time.time()
        self.log_is_overdue = False  # It is away, and what it last showed has gone stale.
        # It sends no prompt, so it may trust everyone and run every check. `of_trust` then judges.
        everyone = Options(trust_operator=True, trust_publisher=True, trust_issuer=True)
        self.client = Client(path, **options | everyone)

    def audit(self) -> Audit:
        self._warnings = []
        # The nodes come first, so that the log must be at least as new as what they show.
        report = self.client.report()
        findings = [
            *of_nodes.of_checks(report),
            *of_nodes.of_trust(report, self.service, self._trust),
            *self._of_log(report),
        ]
        if report.simulated:
            findings.insert(0, Finding("assumed", "simulated hardware", NO_PROTECTION, PROPERTIES))
        findings.sort(key=rank, reverse=True)
        verdict = worst(findings)
        return Audit(
            ok=is_ok(verdict),
            verdict=verdict,
            simulated=report.simulated,
            log=policy_of(self.service.log).logs[0].key.name,
            time=rfc3339(int(time.time())),
            properties=tuple(judge(name, findings) for name in PROPERTIES),
            findings=tuple(findings),
            warnings=tuple(self._warnings),
            nodes=report.nodes,
        )

    def _of_log(self, report: Report) -> Iterator[Finding]:
        shown = History(self.service.log).newest()
        others = {"a node": shown.checkpoint} if shown else {}
        found = Pass()
        try:
            asyncio.run(self._monitor.check(time.time, found, others, start=self._settled))
        except (NetworkError, VerificationError) as error:
            due = self._monitor.vouched_until or self._began + self.service.log.max_age
            self.log_is_overdue = time.time() > due
            yield from of_log.of_history(found, error)
            return
        self._settled, self.log_size = found.settled, found.size
        yield from of_log.of_history(found, None)
        for release in found.releases:
            yield from self._of_release(release)
        self._releases |= found.earlier | found.releases
        withdrawn = [release for release in self._releases if release not in found.releases]
        yield from of_log.of_withdrawn(withdrawn, found.releases, self._rebuild)
        yield from of_nodes.of_unasked(found.manifest, report)
        yield from of_nodes.of_fleet(found.manifest, self.service)
        self._warnings += found.manifest.expiry_warnings(int(time.time()))

    def _note(self, line: str) -> None:
        """Keeps the monitor's warnings, and a proof that it could not save."""
        if line.startswith(("warning: ", "proof: ")):
            self._warnings.append(line.removeprefix("warning: "))
