"""The gateway's view of the release log: what it staples, and the files that it passes on."""

import asyncio
import ssl
import zlib
from collections import ChainMap
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from underseal_core.errors import ConfigError, Error, FormatError, NetworkError, Refusal, StateError
from underseal_core.protocol import endorsement
from underseal_core.protocol.endorsement import Endorsement
from underseal_core.protocol.evidence import MAX_STAPLED_ROSTER, LogEvidence
from underseal_core.protocol.gateway_config import LogConfig
from underseal_core.protocol.manifest import (
    MAX_ROSTER,
    Manifest,
    Node,
    read,
    read_roster,
    roster_path,
)
from underseal_core.tlog import keys, tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.merkle import HASH_SIZE
from underseal_core.tlog.note import MAX_SIZE, Note
from underseal_core.tlog.proof import Proof
from underseal_core.tlog.tiles import ENTRIES, Tile
from underseal_net.process import events
from underseal_net.remote.log import LogReader
from underseal_net.upstream.fetcher import PoolFetcher

REFRESH_INTERVAL = 10.0
MIRROR_WAIT = 2.0  # Once the log itself has answered.
SHORTEST_INTERVAL = 1.0  # Anyone can hurry a refresh, and the log must not be flooded.
CATCH_UP_WAIT = 2.0  # Less than a client waits for a silent node.
MAX_SIZE_FOLLOWED = 1 << 22  # Entries. Their hashes take 128 MiB.
MAX_BUNDLE = 1 << 20  # Compressed. Anyone can ask for it, so a larger one is not kept.


class LogEvent(StrEnum):
    UNREACHABLE = "log_unreachable"
    INVALID = "log_invalid"
    RECOVERED = "log_recovered"


class _Roster(NamedTuple):
    nodes: tuple[Node, ...]
    stapled: bytes | None
    compressed: bytes


class _Followed(NamedTuple):
    checkpoint: Checkpoint
    proof: Proof
    evidence: LogEvidence
    manifest: Manifest
    bundle: dict[str, bytes]  # The last entries by path, compressed, for a publisher to recover.


class Log:
    """Checks the log's signature and its tree. The witnesses are for clients to judge.

    It holds every tile of hashes. To fetch one for a client would tell the log when that client
    last verified, and so let it link the client's visits.
    """

    def __init__(self, config: LogConfig, tls: ssl.SSLContext | None = None) -> None:
        try:
            self._key = keys.parse_log_key(config.key)
        except FormatError as error:
            raise ConfigError(f"log.key: {error}") from None
        self._addresses = (config.url, *config.mirrors)
        self._rank = (0, 0)  # Of the last endorsement taken.
        self._tls = tls
        self._view: _Followed | None = None
        self._full: dict[str, bytes] = {}  # All the full tiles of the tree, by path.
        # By path. A client may ask for the one before, if the log grew since its challenge.
        self._rosters: dict[str, _Roster] = {}
        self._refreshing = asyncio.Lock()
        self._behind = asyncio.Event()  # A client has seen more of the log.
        self._next_refresh = asyncio.Event()  # Is set at the end of one that has not begun yet.

    @property
    def evidence(self) -> LogEvidence:
        """What is stapled. It is the same object until the log or its cosignatures change."""
        return self._current().evidence

    @property
    def manifest(self) -> Manifest:
        return self._current().manifest

    async def refresh(self) -> None:
        """Reads the newest checkpoint. On `NetworkError` or `FormatError` the last one is kept."""
        async with self._refreshing:
            if len(self._addresses) > 1:
                await self._take_newest()
                return
            async with LogReader(self._addresses[0], PoolFetcher(self._tls)) as remote:
                await self._take(remote, await remote.checkpoint())

    async def _take_newest(self) -> None:
        """Asks every address, since any may lag, and takes the newest that can be followed."""
        offers: dict[str, Endorsement] = {}
        errors: dict[str, Error] = {}

        async def ask(url: str) -> None:
            try:
                async with LogReader(url, PoolFetcher(self._tls)) as remote:
                    data = await remote.get(endorsement.PATH, MAX_SIZE)
                offers[url] = endorsement.verify(data, self._key)
            except (NetworkError, FormatError) as error:
                errors[url] = error

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(ask(url)) for url in self._addresses]
            await tasks[0]
            # A silent mirror must not delay a revocation.
            await asyncio.wait(tasks, timeout=MIRROR_WAIT if self._addresses[0] in offers else None)
            for task in tasks:
                task.cancel()
        # At one size, the files come from the log's own address.
        answered = [url for url in self._addresses if url in offers]
        for url in sorted(answered, key=lambda url: -offers[url].size):
            best = max(
                (o for o in offers.values() if o.size == offers[url].size), key=lambda o: o.rank
            )
            if best.rank < self._rank:
                break
            try:
                async with LogReader(url, PoolFetcher(self._tls)) as remote:
                    await self._take(remote, best.cosigned)
            except (NetworkError, FormatError) as error:
                errors[url] = error
            else:
                self._rank = best.rank
                return
        lagging = NetworkError("every address of the log lags behind this node")
        raise next((errors[url] for url in self._addresses if url in errors), lagging)

    async def _take(self, remote: LogReader, note: Note) -> None:
        view = self._view
        if view and note == view.proof.note:
            return
        checkpoint = self._key.open_checkpoint(note)
        if view and checkpoint == view.checkpoint:
            proof = view.proof._replace(note=note)
            evidence = replace(view.evidence, proof=proof.encode())
            self._view = view._replace(proof=proof, evidence=evidence)
        elif not view or checkpoint.size >= view.checkpoint.size:  # A web cache can lag.
            self._view = await self._follow(remote, note, checkpoint)

    async def maintain(self, interval: float = REFRESH_INTERVAL) -> NoReturn:
        reported = LogEvent.RECOVERED
        while True:
            await asyncio.sleep(min(interval, SHORTEST_INTERVAL))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._behind.wait(), interval - SHORTEST_INTERVAL)
            self._behind.clear()
            refreshed, self._next_refresh = self._next_refresh, asyncio.Event()
            try:
                await self.refresh()
                event = LogEvent.RECOVERED
            except NetworkError:
                event = LogEvent.UNREACHABLE
            except FormatError:
                event = LogEvent.INVALID
            refreshed.set()
            if event is not reported:
                events.emit(reported := event)

    async def file(self, path: str) -> bytes:
        """Returns what a client asks for: a tile, or compressed, a roster or the last entries."""
        if path.startswith(roster_path("")) and path not in self._rosters:
            await self._catch_up()
        if roster := self._rosters.get(path):
            return roster.compressed
        return self._current().bundle.get(path) or await self.tile(path)

    async def tile(self, path: str) -> bytes:
        try:
            tile = Tile.parse(path)
        except FormatError:
            raise _no_such_tile() from None
        if tile.level == ENTRIES:
            raise _no_such_tile()
        if self._ours(tile).width < tile.width:
            await self._catch_up()
        if (ours := self._ours(tile)).width < tile.width:
            raise _no_such_tile()
        return self._known()[ours.path][: tile.width * HASH_SIZE]

    async def _catch_up(self) -> None:
        self._behind.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._next_refresh.wait(), CATCH_UP_WAIT)

    def _ours(self, tile: Tile) -> Tile:
        return Tile.at(tile.level, tile.number, self._current().checkpoint.size)

    async def _follow(self, remote: LogReader, note: Note, checkpoint: Checkpoint) -> _Followed:
        size = checkpoint.size
        if size == 0:
            raise FormatError("the log is empty")
        if size > MAX_SIZE_FOLLOWED:
            raise FormatError(f"the log has over {MAX_SIZE_FOLLOWED:,} entries")
        old = self._view.checkpoint if self._view else checkpoint
        filled = tiles.filled(old.size if self._view else 0, size)
        wanted = [*tiles.above(size - 1, size), *tiles.above(old.size, size), *filled]
        tree = await remote.tree(checkpoint, wanted, self._known() if old.size < size else {})
        if tree.root_at(old.size) != old.root:
            raise FormatError("the log has forked: its checkpoint does not extend the last one")
        full = await asyncio.to_thread(lambda: {tile.path: tree.tile(tile) for tile in filled})
        bundle = tiles.last_bundle(size)
        data = await remote.tile(bundle)
        entries = tree.entries(bundle.number, data)
        entry = entries[-1]
        parsed = read(entry)
        roster = await self._roster(remote, parsed.roster)
        proof = Proof(size - 1, tree.inclusion_proof(size - 1), note)
        evidence = LogEvidence(entry, proof.encode(), tree.edge(), roster.stapled)
        verified = sum(2 + len(each) for each in entries)  # A bundle can be wider than asked.
        packed = await asyncio.to_thread(zlib.compress, data[:verified])
        kept = {bundle.path: packed} if len(packed) <= MAX_BUNDLE else {}
        self._full |= full
        return _Followed(checkpoint, proof, evidence, parsed.with_nodes(roster.nodes), kept)

    async def _roster(self, remote: LogReader, sha256: str) -> _Roster:
        path = roster_path(sha256)
        roster = self._rosters.get(path)
        if roster is None:
            data = await remote.get(path, MAX_ROSTER)
            stapled = data if len(data) <= MAX_STAPLED_ROSTER else None
            compressed = await asyncio.to_thread(zlib.compress, data)
            roster = _Roster(read_roster(data, sha256), stapled, compressed)
        earlier = [item for item in self._rosters.items() if item[0] != path]
        self._rosters = dict([*earlier[-1:], (path, roster)])
        return roster

    def _known(self) -> ChainMap[str, bytes]:
        return ChainMap(self._view.evidence.tiles if self._view else {}, self._full)

    def _current(self) -> _Followed:
        if self._view is None:
            raise StateError("the release log has not been read yet")
        return self._view


def _no_such_tile() -> Refusal:
    return Refusal(404, "no_such_tile", "the log has no such tile of hashes, or roster")
