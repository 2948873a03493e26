"""Reads a tiled log from any web server. Whatever comes back is bounded and untrusted."""

from collections.abc import Iterable, Mapping
from typing import Self

from underseal_core.errors import NetworkError
from underseal_core.tlog import note, tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.merkle import HASH_SIZE
from underseal_core.tlog.note import Note
from underseal_core.tlog.policy import Party
from underseal_core.tlog.tiles import ENTRIES, WIDTH, Tile
from underseal_core.tlog.tree import Tree
from underseal_core.urls import require_https
from underseal_net.fetch import USER_AGENT, Fetcher

TIMEOUT = 10  # Seconds for a whole exchange.
_SLOWEST = 128 << 10  # Bytes a second: a large file gets longer, as long as it keeps arriving.


class NotFound(NetworkError):
    pass


def address_of(party: Party) -> str:
    require_https(party.url or "", f"the address of {party.key.name}")
    return party.url or ""


class LogReader:
    """Fetches the files under one address. `async with` closes the fetcher at its end."""

    def __init__(self, url: str, fetcher: Fetcher) -> None:
        self._url = url.rstrip("/")
        self._fetcher = fetcher

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._fetcher.aclose()

    async def exchange(self, path: str, limit: int, body: bytes | None = None) -> tuple[int, bytes]:
        """Sends a GET, or a POST if there is a body. Returns the status and the content."""
        answer = await self._fetcher.fetch(
            f"{self._url}/{path}",
            limit=limit,
            seconds=TIMEOUT,
            headers=[USER_AGENT],
            body=body,
            gzip=True,
            slowest=_SLOWEST,
        )
        return answer.status, answer.body

    async def get(self, path: str, limit: int) -> bytes:
        status, content = await self.exchange(path, limit)
        if status == 200:
            return content
        # Object stores answer 403 for a missing file.
        kind = NotFound if status in (403, 404, 410) else NetworkError
        raise kind(f"{self._url}/{path} answered {status}")

    async def checkpoint(self, prefix: str = "") -> Note:
        return note.parse(await self.get(f"{prefix}checkpoint", note.MAX_SIZE))

    async def tile(self, tile: Tile) -> bytes:
        """Fetches a tile. A bundle of entries can come back wider than asked."""
        limit = tiles.MAX_BUNDLE if tile.level == ENTRIES else WIDTH * HASH_SIZE
        try:
            return await self.get(tile.path, limit)
        except NotFound:
            if tile.width == WIDTH:
                raise
        # A log may delete a partial tile once the full one exists.
        full = await self.get(tile.full.path, limit)
        return full if tile.level == ENTRIES else full[: tile.width * HASH_SIZE]

    async def tree(
        self, checkpoint: Checkpoint, wanted: Iterable[Tile], known: Mapping[str, bytes]
    ) -> Tree:
        """The checkpoint's tree with its edge and the `wanted` tiles, fetched unless `known`."""
        found: dict[str, bytes] = {}
        for tile in dict.fromkeys([*tiles.edge(checkpoint.size), *wanted]):
            found[tile.path] = known.get(tile.path) or await self.tile(tile)
        return Tree.of(checkpoint.size, checkpoint.root, found)
