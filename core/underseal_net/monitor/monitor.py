"""Follows a log from outside, to check that it has one history and no entry that breaks a rule."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from underseal_core.dates import rfc3339
from underseal_core.errors import (
    ConfigError,
    FormatError,
    NetworkError,
    StateError,
    VerificationError,
)
from underseal_core.protocol.fork import Fork
from underseal_core.protocol.service import LogTrust
from underseal_core.schema import Record, digest, to_json
from underseal_core.tlog import note, tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.note import Note
from underseal_core.tlog.policy import Party
from underseal_core.tlog.tree import Tree
from underseal_core.verify.witnesses import policy_of, quorum
from underseal_core.workload import Image
from underseal_net.httpx_fetcher import HttpxFetcher
from underseal_net.monitor.reading import NOTHING, Audited, EntryReader, Pass
from underseal_net.remote.log import LogReader, NotFound, address_of
from underseal_net.remote.views import view_of
from underseal_net.storage import files
from underseal_net.storage.record_file import Stored

_ADVICE = "Delete it to check the log from its first entry."
# Seconds, once a check has passed. Or a log could put slow entries before one that it would hide.
LONGEST_CHECK = 600
RECENT = 600  # Seconds. A log's cosignatures are renewed every minute.
_LAG = 86400  # Beyond max_age: far more than an entry waits for witnesses, or a clock is wrong.


class _MonitorState(Record):
    version: Literal[1, 2]  # In version 1, so is the manifest.
    largest: str  # The largest checkpoint that was seen anywhere.
    served_size: int
    audited: Audited  # Up to the first finding, so that every run reports it again.
    clean_at: int  # The time of the last pass that found nothing wrong, or 0.


class _Sighting(NamedTuple):
    source: str
    note: Note
    checkpoint: Checkpoint


class Monitor:
    """Checks a log and reports through `say`. It looks for no finding before entry `since`.

    With no `registry`, it takes the publisher's word that a boot image is the platform's.
    """

    def __init__(
        self,
        trust: LogTrust,
        url: str | None,
        registry: Sequence[Image] | None,
        directory: Path,
        say: Callable[[str], None],
        since: int = 0,
    ) -> None:
        self._trust = trust
        self._policy = policy_of(trust)
        log = self._policy.logs[0]
        if not (url or log.url):
            raise ConfigError("the service file gives no address for the log; pass --log URL")
        self._url = address_of(Party(log.key, url or log.url))
        self._registry = registry
        name = digest(log.key.vkey.encode())[:32]
        self._file = Stored(directory / f"{name}.state", _MonitorState, _ADVICE)
        self._say = say
        self._since = since
        self._limit = trust.max_age  # For the first check, which may have a whole log to read.
        # When the last quorum ends. A log that is away for longer could mislead a client unseen.
        self.vouched_until: int | None = None

    async def check(
        self,
        clock: Callable[[], float],
        found: Pass | None = None,
        others: Mapping[str, str] = {},
        *,
        start: Audited | None = None,
    ) -> None:
        """Checks once. A finding is a `VerificationError`; a `NetworkError` says nothing yet.

        `others` are checkpoints seen elsewhere, by who showed them. `start` is how far the caller
        has checked for itself: the state file may be from a check with another registry.
        """
        try:
            views = [self._view(who, note.parse(text.encode())) for who, text in others.items()]
            with self._file.locked():
                state = self._file.read()
                async with asyncio.timeout(self._limit):
                    await self._check(state, clock, found or Pass(), views, start)
        except FormatError as error:
            raise VerificationError("log", str(error)) from None
        except TimeoutError:
            raise NetworkError(f"reading the log took over {self._limit} seconds") from None
        self._limit = LONGEST_CHECK

    async def _check(
        self,
        state: _MonitorState | None,
        clock: Callable[[], float],
        found: Pass,
        views: list[_Sighting],
        start: Audited | None,
    ) -> None:
        shown = [view.checkpoint.size for view in views]
        # A log asks its witnesses before it serves a checkpoint, so they are read in that order.
        oldest = int(clock()) - self._trust.max_age
        asked = (self._view_of(*each, oldest, found) for each in self._policy.witnesses.items())
        views += [view for view in await asyncio.gather(*asked) if view]
        if state:
            views.append(self._view("this monitor", note.parse(state.largest.encode())))
        async with LogReader(self._url, HttpxFetcher()) as remote:
            served = self._view("the log", await remote.checkpoint())
            now = int(clock())
            largest = max([served, *views], key=lambda view: view.checkpoint.size)
            tree = await self._one_history(remote, largest, [served, *views])
            if state and served.checkpoint.size < state.served_size:
                raise VerificationError(
                    "consistency",
                    f"the log has rolled back from {state.served_size:,} entries "
                    f"to {served.checkpoint.size:,}",
                )
            audited = state.audited if state else NOTHING
            clean_at = state.clean_at if state else 0
            signed = largest.note.encode().decode()
            state = _MonitorState(2, signed, served.checkpoint.size, audited, clean_at)
            self._try_to_keep(state)
            if self._since > (last := max(served.checkpoint.size - 1, 0)):
                raise ConfigError(
                    f"--since {self._since} would pass over entry {last:,}, which is in force"
                )
            known, earliest = audited.size, clean_at - self._trust.max_age - _LAG
            in_force = max(min([served.checkpoint.size, *shown]) - 1, 0)
            if start is not None:
                audited = start if start.size <= in_force else NOTHING
            vkey = self._policy.logs[0].key.vkey
            audited = await EntryReader(remote, vkey, self._registry, self._say, self._since).read(
                largest.checkpoint,
                audited,
                in_force,
                now,
                lambda entry: earliest if entry >= known else 0,
                found,
            )
            vouching = served
            if clock() - now > RECENT / 2:  # A long read must neither raise doubt nor hide it.
                later = self._view("the log", await remote.checkpoint())
                vouching = later if later.checkpoint == served.checkpoint else served
                now = int(clock())
        self._try_to_keep(state := replace(state, audited=audited))
        if count := len(found.problems):
            raise FormatError(f"findings: {count:,}, the first in entry {audited.size:,}")
        if largest is not served:
            unseen = f"entries that are not in force, from entry {served.checkpoint.size:,}"
            self._say(f"warning: {largest.source} has seen {unseen}")
        witnessed = quorum(vouching.note, self._trust, now)
        self.vouched_until = witnessed.expires
        # The publisher chose every address, so only these signed times limit what it can hold back.
        if witnessed.since < clock() - RECENT:
            found.doubt = (
                f"the witnesses last vouched for this log at {rfc3339(witnessed.since)}, so the "
                "publisher is down, or shows later entries only to nodes"
            )
            self._say(f"warning: {found.doubt}")
        # Only a fresh quorum shows that the log, or its mirror, had nothing much newer.
        self._file.write(replace(state, clean_at=now))
        found.summary = f"{tree.size:,} entries on one history, {witnessed.summary}"
        self._say(f"ok: {found.summary}")

    def _try_to_keep(self, state: _MonitorState) -> None:
        """Saves the state or warns, as a failed write must not hide a finding."""
        try:
            self._file.write(state)
        except StateError as error:
            self._say(f"warning: {error}")

    async def _view_of(
        self, name: str, witness: Party, oldest: int, found: Pass
    ) -> _Sighting | None:
        found.witnesses[name] = None
        if witness.url is None:
            found.witnesses[name] = "the service file gives no address for it"
            return None
        view = None
        try:
            view = self._view(f"witness {name}", await view_of(witness, self._policy.logs[0].key))
            # The publisher chose the address. What the log signed is compared whoever sent it.
            if witness.key.verify(view.note) < oldest:
                raise FormatError("its cosignature is stale")
        except (NetworkError, FormatError) as error:
            # The log is not to blame for its witness.
            found.witnesses[name] = str(error)
            self._say(f"warning: the view of witness {name} was not compared: {error}")
        return view

    def _view(self, source: str, signed: Note) -> _Sighting:
        return _Sighting(source, signed, self._policy.open_checkpoint(signed))

    async def _one_history(
        self, remote: LogReader, largest: _Sighting, views: list[_Sighting]
    ) -> Tree:
        size = largest.checkpoint.size
        for view in views:
            if view.checkpoint.size == size and view.checkpoint != largest.checkpoint:
                raise self._fork(view, largest, {}, "the log has forked")
        wanted = [tile for view in views for tile in tiles.above(view.checkpoint.size, size)]
        try:
            tree = await remote.tree(largest.checkpoint, wanted, {})
            used = tree.edge() | {tile.path: tree.tile(tile) for tile in wanted}
        except (NotFound, FormatError) as error:
            if largest is views[0]:
                raise FormatError(str(error)) from None
            hidden = f"the log hides a tree that it signed, or has rolled back ({error})"
            raise self._fork(views[0], largest, {}, hidden) from None
        for view in views:
            if tree.root_at(view.checkpoint.size) != view.checkpoint.root:
                raise self._fork(view, largest, used, "the log has forked")
        return tree

    def _fork(
        self, old: _Sighting, new: _Sighting, used: dict[str, bytes], what: str
    ) -> VerificationError:
        name = digest(old.checkpoint.root + new.checkpoint.root)[:16]
        path = self._file.path.with_suffix(f".fork-{name}.json")
        signed = old.note.encode().decode(), new.note.encode().decode()
        proof = to_json(Fork(1, signed, used))
        try:
            files.write_atomically(path, proof)
            kept = f"both checkpoints are kept in {path}"
        except StateError as error:
            self._say(f"proof: {proof.decode()}")
            kept = f"save the proof that was printed above, as the monitor {error}"
        return VerificationError(
            "consistency",
            f"{what}: {old.source} has size {old.checkpoint.size:,} and {new.source} size "
            f"{new.checkpoint.size:,}; {kept}",
        )
