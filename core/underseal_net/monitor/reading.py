"""Reads a log's entries in order, and holds each to the rules and to its files."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from underseal_core.errors import (
    ConfigError,
    FormatError,
    TokenError,
)
from underseal_core.node_file.check import plan_of
from underseal_core.node_file.release import recompute
from underseal_core.node_file.secretvm.backend import check_backend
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
from underseal_core.protocol.token_keys import TokenKeys, check_succession
from underseal_core.release_log import describe, entries, invariants
from underseal_core.schema import Record, digest
from underseal_core.tlog import tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.tiles import ENTRIES, WIDTH, Tile
from underseal_core.workload import Image
from underseal_net.remote.log import LogReader, NotFound
from underseal_net.storage import files


class Audited(Record):
    """What the first `size` entries mean for the next."""

    size: int
    manifest: Manifest
    revoked: frozenset[str]
    tokens: TokenKeys | None  # The last that were published, even if the manifest has none now.

    def then(self, manifest: Manifest) -> "Audited":
        revoked = invariants.revoked_after(self.manifest, manifest, self.revoked)
        return Audited(self.size + 1, manifest, revoked, manifest.tokens or self.tokens)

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


NOTHING = Audited(0, Manifest(2), frozenset(), None)


@dataclass
class Pass:
    """What one check has found so far. It keeps that even if the check raises."""

    problems: list[tuple[int, str]] = field(default_factory=list)  # Each with its entry's number.
    # For each witness, why its view was not compared, or None if it was.
    witnesses: dict[str, str | None] = field(default_factory=dict)
    manifest: Manifest = field(default_factory=lambda: Manifest(2))  # The newest.
    size: int = 0  # The entries up to and including it.
    # Those of each entry that is in force somewhere, or later, without their ends.
    releases: dict[Release, None] = field(default_factory=dict)
    settled: Audited = NOTHING  # The entries before those.
    earlier: dict[Release, None] = field(default_factory=dict)  # Those read in such entries.
    summary: str = ""
    doubt: str = ""  # Why entries after the newest may be in force somewhere.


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


class EntryReader:
    """Reads entries once. It looks for no finding before entry `since`."""

    def __init__(
        self,
        remote: LogReader,
        vkey: str,
        registry: Sequence[Image] | None,
        say: Callable[[str], None],
        since: int,
    ) -> None:
        self._remote = remote
        self._vkey = vkey
        self._registry = registry
        self._say = say
        self._since = since
        self._judged: set[Release] = set()
        self._configs: dict[Release, GatewayConfig] = {}

    async def read(
        self,
        checkpoint: Checkpoint,
        start: Audited,
        in_force: int,
        now: int,
        not_before: Callable[[int], int],
        found: Pass,
    ) -> Audited:
        """Checks the entries after `start`, and returns how far the log is clean.

        `in_force` is the earliest entry that the log or a node still shows as its last.
        `not_before` gives the earliest time at which an entry can have been published.
        """
        past = clean = start
        reader = _ManifestReader(self._remote)
        async for entry in _entries(self._remote, checkpoint, past.size):
            try:
                manifest, problems = await reader.read(entry, past.manifest)
                problems += [
                    *invariants.breaches(manifest, past.revoked),
                    *past.key_problems(manifest, now, not_before(past.size)),
                ]
            except FormatError as error:
                manifest, problems = past.manifest, [str(error)]
            for change in describe.changes(past.manifest, manifest):
                self._say(f"entry {past.size}: {change}")
            if past.size >= self._since:
                for problem in problems + await self._release_problems(past, manifest):
                    self._say(f"entry {past.size}: FINDING: {problem}")
                    found.problems.append((past.size, problem))
                self._warn_of_split_stores(past.size, manifest)
                seen = found.releases if past.size >= in_force else found.earlier
                seen |= dict.fromkeys(_undated(manifest))
            if past.size == in_force:
                found.settled = past
            past = past.then(manifest)
            if not found.problems:
                clean = past
        found.manifest, found.size = past.manifest, past.size
        return clean

    async def _release_problems(self, past: Audited, manifest: Manifest) -> list[str]:
        problems = []
        if past.size and manifest.version < past.manifest.version:
            problems.append("an entry of version 1 follows one of version 2")
        carried = past.manifest.compose_digests()
        for release in _undated(manifest):
            if release not in self._judged:
                self._judged.add(release)
                old = manifest.version == 1 or release.compose_sha256 in carried
                try:
                    self._configs[release] = await self._checked(release, old)
                except (ConfigError, FormatError, NotFound) as error:
                    problems.append(str(error))
        return problems

    def _warn_of_split_stores(self, number: int, manifest: Manifest) -> None:
        """This is no finding: it costs the operator money, and exposes no user."""
        for release in _undated(manifest):
            config, nodes = self._configs.get(release), len(manifest.nodes)
            if config and (split := invariants.split_spent_store(release, config, nodes)):
                self._say(f"entry {number}: warning: {split}")

    async def _checked(self, release: Release, old: bool) -> GatewayConfig:
        """Checks a release against its compose files, and returns its gateway's configuration."""
        text = await _compose(self._remote, release.compose_sha256)
        source = f"compose/{release.compose_sha256}"
        backends = (model.backend for model in release.models if model.backend)
        claimed = [*release.images, *(image for backend in backends for image in backend.images)]
        recompute(text, source, claimed if self._registry is None else self._registry, release)
        plan = plan_of(text, source)
        if plan.outdated and not old:  # Its backends would get weaker checks.
            raise ConfigError(f"{source} has the first layout, which only version 1 entries add")
        invariants.require_log(plan.config.log.key, self._vkey, source)
        for sha256 in invariants.backend_composes(release):
            check_backend(await _compose(self._remote, sha256), f"compose/{sha256}", plan)
        return plan.config


def _undated(manifest: Manifest) -> list[Release]:
    """Returns the releases without their ends, so that a renewal is not checked all over again."""
    return [replace(release, expires=0) for release in manifest.releases]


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
