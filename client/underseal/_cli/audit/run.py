"""Reports one audit, or follows a service until one fails."""

import dataclasses
import json
import random
import time
from pathlib import Path

import typer

from underseal._cli.audit import render
from underseal._cli.audit.auditor import Auditor
from underseal._cli.audit.verdicts import Audit
from underseal_net.storage import files

MEAN_PAUSE = 60.0  # Seconds between audits.


def run(auditor: Auditor, *, as_json: bool, html: Path | None, follow: bool) -> bool:
    """Returns whether the last audit passed. While following, it prints only what differs."""
    printed: object = None
    with auditor.client:
        while True:
            audit = auditor.audit()
            # An entry may change a release or the roster, and yet no finding's subject.
            if (gist := (_gist(audit), auditor.log_size)) != printed:
                printed = gist
                if as_json:
                    typer.echo(json.dumps(dataclasses.asdict(audit), indent=None if follow else 2))
                else:
                    render.show(audit)
            if html:
                files.write_atomically(html, render.page(audit).encode(), 0o644)
            if not follow or audit.verdict == "failed" or auditor.log_is_overdue:
                return audit.ok
            _pause()


def _pause() -> None:
    """Waits with no rhythm, so that a host cannot tell when to hide its twins."""
    time.sleep(random.SystemRandom().expovariate(1 / MEAN_PAUSE))


def _gist(audit: Audit) -> object:
    away = [node.name for node in audit.nodes if not node.ok]
    return [(each.verdict, each.subject) for each in audit.findings], away, len(audit.warnings)
