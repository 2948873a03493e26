"""Follows a log from outside, to check that it has one history and no entry that breaks a rule."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from underseal_core.errors import (
    ConfigError,
    FormatError,
    NetworkError,
    StateError,
    TokenError,
    VerificationError,
)
from underseal_core.protocol.fork import Fork
from underseal_core.protocol.gateway_config import GatewayConfig
from underseal_core.protocol.manifest import (
    MAX_ROSTER,
    Entry,
    Manifest,
    Node,
    Release,
    Roster,
    read_roster,
    roster_path,
)
from underseal_core.protocol.service import LogTrust
from underseal_core.protocol.token_keys import TokenKeys, check_succession
from underseal_core.schema import Record, digest, to_json
from underseal_core.tlog import note, tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.note import Note
from underseal_core.tlog.policy import Party
from underseal_core.tlog.tiles import ENTRIES, WIDTH, Tile
from underseal_core.tlog.tree import Tree
from underseal_core.verify.witnesses import policy_of, quorum
from underseal_core.workload import Image
from underseal_net.httpx_fetcher import HttpxFetcher
from underseal_net.remote.log import LogReader, NotFound
from underseal_net.storage import files
from underseal_net.storage.record_file import Stored
from underseal_publisher.compose.check import plan_of
from underseal_publisher.compose.release import recompute
from underseal_publisher.compose.secretvm.backend import check_backend
from underseal_publisher.log import describe, entries, invariants
from underseal_publisher.log.service_file import address_of
from underseal_publisher.log.views import view_of

_ADVICE = "Delete it to check the log from its first entry."
_LAG = 86400  # Beyond max_age: far more than an entry waits for witnesses, or a clock is wrong.


class _Audited(Record):
    """What the first `size` entries mean for the next."""

    size: int
    manifest: Manifest
    revoked: frozenset[str]
    tokens: TokenKeys | None  # The last that were published, even if the manifest has none now.

    def then(self, manifest: Manifest) -> "_Audited":
        revoked = invariants.revoked_after(self.manifest, manifest, self.revoked)
        return _Audited(self.size + 1, manifest, revoked, manifest.tokens or self.tokens)

    def key_problems(self, manifest: Manifest, now: int, not_before: int) -> list[str]:
        """Says what is wrong with the token keys. A new one was published after `not_before`."""
        keys = manifest.tokens
        if keys is None or keys == self.tokens:
            return []
        if self.tokens is None and keys.keys[-1].not_before < not_before:
            return ["the first token key is dated before it was published"]
        try:
            check_succession(self.tokens or keys, keys, now, not_before)
        except TokenError as error:
            return [str(error)]
        return []


_NOTHING = _Audited(0, Manifest(2), frozenset(), None)


class _MonitorState(Record):
    version: Literal[1, 2]  # In version 1, so is the manifest.
    largest: str  # The largest checkpoint that was seen anywhere.
    served_size: int
    audited: _Audited  # Up to the first finding, so that every run reports it again.
    clean_at: int  # The time of the last pass that found nothing wrong, or 0.


@dataclass
class Pass:
    """What one check has found so far. It keeps that even if the check raises."""

    problems: list[tuple[int, str]] = field(default_factory=list)  # Each with its entry's number.
    # For each witness, why its view was not compared, or None if it was.
    witnesses: dict[str, str | None] = field(default_factory=dict)
    manifest: Manifest = field(default_factory=lambda: Manifest(2))  # The newest.
    summary: str = ""


class _Sighting(NamedTuple):
    source: str
    note: Note
    checkpoint: Checkpoint


class _ManifestReader:
    """Joins entries to their rosters. It fetches a roster once while entries go on naming it."""

    def __init__(self, remote: LogReader) -> None:
        self._remote = remote
        self._sound: dict[str, tuple[Node, ...]] = {}

    async def read(self, data: bytes, before: Manifest) -> tuple[Manifest, list[str]]:
        """Returns the manifest, and what is wrong with its form."""
        entry = entries.read(data)
        problems = list(invariants.ambiguities(data, entry, "the entry"))
        if not isinstance(entry, Entry):
            return entry.manifest(), problems
        if entry.roster in self._sound:
            return entry.with_nodes(self._sound[entry.roster]), problems
        try:
            roster = await self._remote.get(roster_path(entry.roster), MAX_ROSTER)
            nodes = read_roster(roster, entry.roster)
        except (FormatError, NotFound) as error:
            # Its releases are judged all the same.
            return entry.with_nodes(before.nodes), [*problems, str(error)]
        unsound = list(invariants.ambiguities(roster, Roster(1, nodes), "the roster"))
        self._sound = {} if unsound else {entry.roster: nodes}
        return entry.with_nodes(nodes), problems + unsound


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

    async def check(
        self,
        clock: Callable[[], float],
        found: Pass | None = None,
        others: Mapping[str, str] = {},
        *,
        whole: bool = False,
    ) -> None:
        """Checks once. A finding is a `VerificationError`; a `NetworkError` says nothing yet.

        `others` are checkpoints seen elsewhere, by who showed them. With `whole`, entries that
        passed before are checked again.
        """
        try:
            views = [self._view(who, note.parse(text.encode())) for who, text in others.items()]
            with self._file.locked():
                await self._check(self._file.read(), clock, found or Pass(), views, whole)
        except FormatError as error:
            raise VerificationError("log", str(error)) from None

    async def _check(
        self,
        state: _MonitorState | None,
        clock: Callable[[], float],
        found: Pass,
        views: list[_Sighting],
        whole: bool,
    ) -> None:
        # A log asks its witnesses before it serves a checkpoint, so they are read in that order.
        asked = (self._view_of(*witness, found) for witness in self._policy.witnesses.items())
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
            audited = state.audited if state else _NOTHING
            clean_at = state.clean_at if state else 0
            signed = largest.note.encode().decode()
            state = _MonitorState(2, signed, served.checkpoint.size, audited, clean_at)
            self._try_to_keep(state)
            if self._since > (in_force := max(served.checkpoint.size - 1, 0)):
                raise ConfigError(
                    f"--since {self._since} would pass over entry {in_force:,}, which is in force"
                )
            start = _NOTHING if whole else audited
            audited = await self._audit(remote, largest.checkpoint, state, start, now, found)
        self._try_to_keep(state := replace(state, audited=audited))
        if count := len(found.problems):
            raise FormatError(f"findings: {count:,}, the first in entry {audited.size:,}")
        if largest is not served:
            self._say(f"warning: {largest.source} has seen entries that are not in force")
        witnessed = quorum(served.note, self._trust, now)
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

    async def _view_of(self, name: str, witness: Party, found: Pass) -> _Sighting | None:
        found.witnesses[name] = None
        if witness.url is None:
            found.witnesses[name] = "the service file gives no address for it"
            return None
        try:
            return self._view(f"witness {name}", await view_of(witness, self._policy.logs[0].key))
        except (NetworkError, FormatError) as error:
            # The log is not to blame for its witness.
            found.witnesses[name] = str(error)
            self._say(f"warning: the view of witness {name} was not compared: {error}")
            return None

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

    async def _audit(
        self,
        remote: LogReader,
        checkpoint: Checkpoint,
        state: _MonitorState,
        start: _Audited,
        now: int,
        found: Pass,
    ) -> _Audited:
        """Checks the entries after `start`, and returns how far the log is clean."""
        past = clean = start
        judged: set[Release] = set()
        configs: dict[Release, GatewayConfig] = {}
        reader = _ManifestReader(remote)
        async for entry in _entries(remote, checkpoint, past.size):
            new = past.size >= state.audited.size
            not_before = state.clean_at - self._trust.max_age - _LAG if new else 0
            try:
                manifest, problems = await reader.read(entry, past.manifest)
                problems += [
                    *invariants.breaches(manifest, past.revoked),
                    *past.key_problems(manifest, now, not_before),
                ]
            except FormatError as error:
                manifest, problems = past.manifest, [str(error)]
            for change in describe.changes(past.manifest, manifest):
                self._say(f"entry {past.size}: {change}")
            if past.size >= self._since:
                if past.size and manifest.version < past.manifest.version:
                    problems.append("an entry of version 1 follows one of version 2")
                carried = past.manifest.compose_digests()
                for release in manifest.releases:
                    if release not in judged:
                        judged.add(release)
                        old = manifest.version == 1 or release.compose_sha256 in carried
                        try:
                            configs[release] = await self._checked(remote, release, old)
                        except (ConfigError, FormatError, NotFound) as error:
                            problems.append(str(error))
                for problem in problems:
                    self._say(f"entry {past.size}: FINDING: {problem}")
                found.problems += ((past.size, problem) for problem in problems)
                # No finding: it costs the operator money, and exposes no user.
                for release in configs.keys() & manifest.releases:
                    if split := invariants.split_spent_store(
                        release, configs[release], len(manifest.nodes)
                    ):
                        self._say(f"entry {past.size}: warning: {split}")
            past = past.then(manifest)
            if not found.problems:
                clean = past
        found.manifest = past.manifest
        return clean

    async def _checked(self, remote: LogReader, release: Release, old: bool) -> GatewayConfig:
        """Checks a release against its compose files, and returns its gateway's configuration."""
        text = await _compose(remote, release.compose_sha256)
        source = f"compose/{release.compose_sha256}"
        backends = (model.backend for model in release.models if model.backend)
        claimed = [*release.images, *(image for backend in backends for image in backend.images)]
        recompute(text, source, claimed if self._registry is None else self._registry, release)
        plan = plan_of(text, source)
        if plan.outdated and not old:  # Its backends would get weaker checks.
            raise ConfigError(f"{source} has the first layout, which only version 1 entries add")
        invariants.require_log(plan.config.log.key, self._policy.logs[0].key.vkey, source)
        for sha256 in invariants.backend_composes(release):
            check_backend(await _compose(remote, sha256), f"compose/{sha256}", plan)
        return plan.config


async def _entries(remote: LogReader, checkpoint: Checkpoint, start: int) -> AsyncIterator[bytes]:
    known: dict[str, bytes] = {}
    while start < checkpoint.size:
        number, skip = divmod(start, WIDTH)
        wanted = tiles.above(start, checkpoint.size)
        tree = await remote.tree(checkpoint, wanted, known)
        known = tree.edge() | {tile.path: tree.tile(tile) for tile in wanted}
        bundle = await remote.tile(Tile.at(ENTRIES, number, checkpoint.size))
        for entry in tree.entries(number, bundle)[skip:]:
            yield entry
        start = (number + 1) * WIDTH


async def _compose(remote: LogReader, sha256: str) -> bytes:
    text = await remote.get(f"compose/{sha256}", files.MAX_FILE)
    if digest(text) != sha256:
        raise FormatError(f"compose/{sha256} has another digest")
    return text
