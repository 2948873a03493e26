"""`underseal-publisher recover`."""

from contextlib import nullcontext
from typing import Annotated

from typer import Option

from underseal_core.errors import StateError
from underseal_core.release_log import describe
from underseal_publisher.cli.changing import Changing, DryRun
from underseal_publisher.cli.console import HERE, Folder, say, warn, warn_of_expiry
from underseal_publisher.issuer import keys
from underseal_publisher.log import outside, recovery
from underseal_publisher.log.publisher import Publisher


def recover(
    directory: Folder = HERE,
    source: Annotated[
        list[str] | None,
        Option("--from", metavar="URL|DIR", help="A further copy of the log. Repeatable."),
    ] = None,
    assume_newest: Annotated[
        bool,
        Option("--assume-newest", help="Go on unconfirmed. If you are wrong, the log forks."),
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """Catch up a restored or moved folder, or a standby, and make it the one that signs."""
    publisher = Publisher(directory)
    before, size = publisher.manifest(), publisher.size()
    own = [str(publisher.log_directory)] if publisher.served_size() > size else []
    seen = outside.look(publisher, sources=[*(source or ()), *own])
    say(f"this folder has {size:,} entries")
    for where, checkpoint in seen.views.items():
        say(f"{where} has seen {checkpoint.size:,}")
    with publisher.rehearsal() if dry_run else nullcontext(publisher) as folder:
        for problem in recovery.catch_up(folder, seen):
            warn(problem)
        for line in describe.changes(before, folder.manifest()):
            say(line)
        folder.require_holds(seen.views, own=False)
        if not (assume_newest or recovery.confirmed(folder, seen)):
            raise StateError(
                "nothing confirms that these are the log's last entries, so nothing was signed. "
                "That takes an outside witness of every quorum, or most of the nodes, each with "
                "a listed release and these same entries.\nhint: try again when they answer. If "
                "you know that the log has no later entry, add --assume-newest"
            )
        warn_of_expiry(folder.manifest())
    if dry_run:
        say("This was a dry run, so nothing was changed.")
        return
    publisher.claim()
    say("This folder now signs. Never let the one that it was copied from sign again.")
    if publisher.manifest().tokens:
        warn("accounts are not in the log: repeat each `issuer` command since this copy was made")
        for path in keys.missing(publisher):
            warn(f"the token key {path} is missing, and no copy of the log holds it")
    Changing(publisher, dry_run=False, force=False).renew()
