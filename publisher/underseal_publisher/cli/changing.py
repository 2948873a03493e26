"""The one way in which a command changes the log: look, show the effect, refuse harm, publish."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from underseal_core.errors import ConfigError
from underseal_core.protocol.manifest import Manifest
from underseal_core.release_log import describe
from underseal_publisher.cli.console import say, warn, warn_of_expiry
from underseal_publisher.log import admission, outside
from underseal_publisher.log.effects import effect
from underseal_publisher.log.publisher import Publisher

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the effect, and change nothing.")]
Force = Annotated[bool, typer.Option("--force", help="Go on even if it would do harm.")]


@dataclass(frozen=True)
class Changing:
    publisher: Publisher
    dry_run: bool
    force: bool

    def publish(
        self, change: Callable[[Manifest], Manifest], composes: Sequence[bytes] = ()
    ) -> Manifest:
        publisher = self.publisher
        seen = outside.look(publisher)
        publisher.require_holds(seen.views)

        def review(before: Manifest, after: Manifest) -> None:
            admission.require_one_spent_store(publisher, before, after, composes)
            min_nodes = publisher.service().min_nodes
            lines, harms = effect(before, after, seen.nodes, min_nodes, int(time.time()))
            if changes := list(describe.changes(before, after)):
                changes += lines
                if before.version == 1:
                    changes.append(describe.NOW_VERSION_2)
            for line in changes or ["nothing changed"]:
                say(line)
            for warning in describe.unserved(after):
                warn(warning)
            self._decide([*harms, *admission.unpaid(before, after, composes)], after)

        manifest = publisher.append(change, composes, review, looked=True)
        for harm in publisher.refused_edit():
            warn(f"the edit to {publisher.service_path} is not in use: {harm}")
        self.renew()
        return manifest

    def cosign(self) -> None:
        publisher = self.publisher
        publisher.require_holds(outside.look(publisher).views)
        harms = [f"in {publisher.service_path}, {harm}" for harm in publisher.refused_edit()]
        self._decide(harms, publisher.manifest())
        publisher.accept_edit()
        self.renew()

    def _decide(self, harms: Sequence[str], manifest: Manifest) -> None:
        if harms and not self.force:
            raise ConfigError(
                "nothing was changed, because:"
                + "".join(f"\n  {harm}" for harm in harms)
                + "\nhint: if you mean that, add --force"
            )
        for harm in harms:
            warn(harm)
        warn_of_expiry(manifest)
        if self.dry_run:
            say("This was a dry run, so nothing was changed.")
            raise typer.Exit

    def renew(self) -> None:
        result = self.publisher.cosign()
        result.require()
        for name, reason in result.failures.items():
            warn(f"witness {name} did not cosign: {reason}")
        say(f"entry {result.size - 1:,} is in force")
        if self.publisher.manifest().version == 1:
            say(describe.STILL_VERSION_1)
