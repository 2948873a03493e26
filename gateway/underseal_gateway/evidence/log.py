"""The gateway's view of the release log: what it staples, and the files that it passes on."""

import asyncio
import ssl
import zlib
from collections import ChainMap
from enum import StrEnum
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from underseal_core.errors import ConfigError, FormatError, NetworkError, Refusal, StateError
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
from underseal_core.tlog.note import Note
from underseal_core.tlog.proof import Proof
from underseal_core.tlog.tiles import ENTRIES, WIDTH, Tile
from underseal_net.process import events
from underseal_net.remote.log import TIMEOUT, LogReader, NotFound
from underseal_net.upstream.fetcher import PoolFetcher

REFRESH_INTERVAL = 10.0
CACHED_TILES = 256  # 2 MiB: every tile of a log of 65,000 entries.
_TILE_FETCHES = 4  # At once. Anyone can ask for a tile, and the log must not be flooded.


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


class Log:
    """Checks the log's signature and its tree. The witnesses are for clients to judge."""

    def __init__(self, config: LogConfig, tls: ssl.SSLContext | None = None) -> None:
        try:
            self._key = keys.parse_log_key(config.key)
        except FormatError as error:
            raise ConfigError(f"log.key: {error}") from None
        self._url = config.url
        self._tls = tls
        self._view: _Followed | None = None
        self._cache: dict[str, bytes] = {}  # Full tiles that are known to be in the tree.
        # By path. A client may ask for the one before, if the log grew since its challenge.
        self._rosters: dict[str, _Roster] = {}
        self._refreshing = asyncio.Lock()
        self._fetching = asyncio.Semaphore(_TILE_FETCHES)
        self._guessing = asyncio.Semaphore(_TILE_FETCHES)

    @property
    def evidence(self) -> LogEvidence:
        """What is stapled. It is the same object until the log or its cosignatures change."""
        return self._current().evidence

    @property
    def manifest(self) -> Manifest:
        return self._current().manifest

    async def refresh(self) -> None:
        """Reads the newest checkpoint. On `NetworkError` or `FormatError` the last one is kept."""
        async with self._refreshing, LogReader(self._url, PoolFetcher(self._tls)) as remote:
            note = await remote.checkpoint()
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
            await asyncio.sleep(interval)
            try:
                await self.refresh()
                event = LogEvent.RECOVERED
            except NetworkError:
                event = LogEvent.UNREACHABLE
            except FormatError:
                event = LogEvent.INVALID
            if event is not reported:
                events.emit(reported := event)

    async def file(self, path: str) -> bytes:
        """Returns what a client asks for: a compressed roster, or a tile."""
        roster = self._rosters.get(path)
        return roster.compressed if roster else await self.tile(path)

    async def tile(self, path: str) -> bytes:
        try:
            tile = Tile.parse(path)
        except FormatError:
            raise _no_such_tile() from None
        if tile.level == ENTRIES:
            raise _no_such_tile()
        if known := self._known().get(path):
            return known
        # Tiles past our checkpoint may not exist, so they must not crowd out those that do.
        later = tile.width > Tile.at(tile.level, tile.number, self._current().checkpoint.size).width
        try:
            async with asyncio.timeout(2 * TIMEOUT), self._guessing if later else self._fetching:
                return await self._fetch(tile)
        except NotFound:
            raise _no_such_tile() from None
        except (NetworkError, FormatError, TimeoutError):
            raise Refusal(503, "log_unavailable", "this node cannot read the log now") from None

    async def _follow(self, remote: LogReader, note: Note, checkpoint: Checkpoint) -> _Followed:
        size = checkpoint.size
        if size == 0:
            raise FormatError("the log is empty")
        old = self._view.checkpoint if self._view else checkpoint
        wanted = [*tiles.above(size - 1, size), *tiles.above(old.size, size)]
        tree = await remote.tree(checkpoint, wanted, self._known() if old.size < size else {})
        if tree.root_at(old.size) != old.root:
            raise FormatError("the log has forked: its checkpoint does not extend the last one")
        bundle = tiles.last_bundle(size)
        entry = tree.entries(bundle.number, await remote.tile(bundle))[-1]
        parsed = read(entry)
        roster = await self._roster(remote, parsed.roster)
        proof = Proof(size - 1, tree.inclusion_proof(size - 1), note)
        # Clients that saw the previous head ask for just these.
        self._remember({tile: tree.tile(tile) for tile in wanted})
        evidence = LogEvidence(entry, proof.encode(), tree.edge(), roster.stapled)
        return _Followed(checkpoint, proof, evidence, parsed.with_nodes(roster.nodes))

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

    async def _fetch(self, tile: Tile) -> bytes:
        checkpoint = self._current().checkpoint
        ours = Tile.at(tile.level, tile.number, checkpoint.size)
        async with LogReader(self._url, PoolFetcher(self._tls)) as remote:
            if tile.width > ours.width:
                # The client has seen a later head. It can check this tile; we cannot.
                return await remote.tile(tile)
            first_leaf = tile.number * WIDTH ** (tile.level + 1)
            wanted = tiles.above(first_leaf, checkpoint.size)[tile.level :]
            tree = await remote.tree(checkpoint, wanted, self._known())
        self._remember({tile: tree.tile(tile) for tile in wanted})
        return tree.tile(ours)[: tile.width * HASH_SIZE]

    def _remember(self, verified: dict[Tile, bytes]) -> None:
        self._cache |= {tile.path: data for tile, data in verified.items() if tile.width == WIDTH}
        while len(self._cache) > CACHED_TILES:
            del self._cache[next(iter(self._cache))]

    def _known(self) -> ChainMap[str, bytes]:
        return ChainMap(self._view.evidence.tiles if self._view else {}, self._cache)

    def _current(self) -> _Followed:
        if self._view is None:
            raise StateError("the release log has not been read yet")
        return self._view


def _no_such_tile() -> Refusal:
    return Refusal(404, "no_such_tile", "the log has no such tile of hashes, or roster")
