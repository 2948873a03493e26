"""Reading a tiled log from any web server. Whatever comes back is bounded and untrusted."""

import asyncio
import ssl
from collections.abc import Iterable, Mapping
from functools import cache

import httpx

from underseal_core.errors import NetworkError, TooLarge
from underseal_core.tlog import note, tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.merkle import HASH_SIZE
from underseal_core.tlog.note import Note
from underseal_core.tlog.tiles import ENTRIES, WIDTH, Tile
from underseal_core.tlog.tree import Tree

TIMEOUT = 10  # Seconds for a whole exchange.
_SLOWEST = 128 << 10  # Bytes a second: a large file gets longer, as long as it keeps arriving.


class NotFound(NetworkError):
    pass


class Remote:
    """The files under one address. Use it with `async with`, which closes its connections."""

    def __init__(self, url: str, tls: ssl.SSLContext | None = None) -> None:
        self._url = url.rstrip("/")
        self._http = httpx.AsyncClient(
            verify=tls or _public_roots(),
            trust_env=False,
            timeout=None,
            headers={"accept-encoding": "gzip"},
        )

    async def __aenter__(self) -> "Remote":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def exchange(self, path: str, limit: int, body: bytes | None = None) -> tuple[int, bytes]:
        """A GET, or a POST if there is a body. Returns the status and the content."""
        url = f"{self._url}/{path}"
        request = self._http.stream("GET" if body is None else "POST", url, content=body)
        content = bytearray()
        try:
            async with asyncio.timeout(TIMEOUT) as deadline, request as response:
                # Brotli, Zstandard or layers would multiply a piece beyond any limit in one step.
                coding = response.headers.get("content-encoding", "identity").lower()
                if coding not in ("identity", "gzip"):
                    raise NetworkError(f"{url} has a content coding other than gzip")
                async for piece in response.aiter_bytes():
                    if len(content) + len(piece) > limit:
                        if response.is_success:
                            raise TooLarge(f"{url} is larger than {limit:,} bytes")
                        break
                    content += piece
                    deadline.reschedule((deadline.when() or 0) + len(piece) / _SLOWEST)
        except TimeoutError:
            raise NetworkError(f"{url} did not answer in time") from None
        except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError) as error:
            raise NetworkError(f"cannot reach {url}: {type(error).__name__}: {error}") from None
        return response.status_code, bytes(content)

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
        """A bundle can come back wider than asked."""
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


@cache
def _public_roots() -> ssl.SSLContext:
    return httpx.create_ssl_context(trust_env=False)
