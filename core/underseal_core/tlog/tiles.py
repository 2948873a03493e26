"""C2SP tlog-tiles: a tree's hashes and entries as static files."""

import re
from collections.abc import Callable
from typing import NamedTuple

from underseal_core.errors import FormatError, TooLarge
from underseal_core.tlog import merkle
from underseal_core.tlog.merkle import HASH_SIZE

HEIGHT = 8
WIDTH = 1 << HEIGHT
ENTRIES = -1  # In place of a level: the bundle of entries under a tile of level 0.
MAX_ENTRY = 0xFFFF
MAX_BUNDLE = WIDTH * (2 + MAX_ENTRY)

_PATH = re.compile(r"tile/(entries|[0-9]{1,2})/((?:x[0-9]{3}/){0,6}[0-9]{3})(?:\.p/([0-9]{1,3}))?")


class Tile(NamedTuple):
    level: int
    number: int
    width: int = WIDTH

    @classmethod
    def parse(cls, path: str) -> "Tile":
        if match := _PATH.fullmatch(path):
            level = ENTRIES if match[1] == "entries" else int(match[1])
            tile = cls(level, int(re.sub("[x/]", "", match[2])), int(match[3] or WIDTH))
            if level < 64 and 0 < tile.width <= WIDTH and tile.path == path:
                return tile
        raise FormatError("not the path of a tile")

    @classmethod
    def at(cls, level: int, number: int, size: int) -> "Tile":
        """Returns the tile, as wide as a tree of `size` fills it. That width can be 0."""
        filled = (size >> (HEIGHT * max(level, 0))) - number * WIDTH
        return cls(level, number, max(0, min(filled, WIDTH)))

    @property
    def path(self) -> str:
        *groups, last = f"{self.number:,}".split(",")
        number = "".join(f"x{group:0>3}/" for group in groups) + f"{last:0>3}"
        partial = f".p/{self.width}" if self.width < WIDTH else ""
        return f"tile/{'entries' if self.level == ENTRIES else self.level}/{number}{partial}"

    @property
    def full(self) -> "Tile":
        return self._replace(width=WIDTH)


def above(index: int, size: int) -> list[Tile]:
    """Returns the tiles of a tree of `size` that lie over a leaf, from level 0 up."""
    levels = range((size.bit_length() + HEIGHT - 1) // HEIGHT)
    tiles = (Tile.at(level, index >> (HEIGHT * (level + 1)), size) for level in levels)
    return [tile for tile in tiles if tile.width]


def edge(size: int) -> list[Tile]:
    """Returns the partial tiles, which alone give the root."""
    return above(size, size)


def filled(old_size: int, size: int) -> list[Tile]:
    """Returns the tiles of hashes that become full as a tree grows from `old_size` to `size`."""
    return [
        Tile(level, number)
        for level in range(size.bit_length() // HEIGHT)
        for number in range(old_size >> HEIGHT * (level + 1), size >> HEIGHT * (level + 1))
    ]


def last_bundle(size: int) -> Tile:
    return Tile.at(ENTRIES, (size - 1) // WIDTH, size)


def hashes(data: bytes) -> list[bytes]:
    return [data[start : start + HASH_SIZE] for start in range(0, len(data), HASH_SIZE)]


def entries(bundle: bytes) -> list[bytes]:
    found: list[bytes] = []
    end = 0
    while end < len(bundle):
        start = end + 2
        end = start + int.from_bytes(bundle[end:start])
        if end > len(bundle) or len(found) == WIDTH:
            raise FormatError("a bundle of entries is malformed")
        found.append(bundle[start:end])
    return found


def append(size: int, entry: bytes, read: Callable[[Tile], bytes]) -> dict[Tile, bytes]:
    """Returns the files that one more entry adds to a tree of `size`. The bundle comes last."""
    if len(entry) > MAX_ENTRY:
        raise TooLarge(f"an entry of the log holds at most {MAX_ENTRY:,} bytes")

    def widen(tile: Tile, more: bytes) -> bytes:
        return (read(tile._replace(width=tile.width - 1)) if tile.width > 1 else b"") + more

    added = {}
    carried = merkle.leaf_hash(entry)
    for tile in above(size, size + 1):
        added[tile] = widen(tile, carried)
        if tile.width < WIDTH:
            break
        carried = merkle.root(hashes(added[tile]))
    bundle = last_bundle(size + 1)
    return added | {bundle: widen(bundle, len(entry).to_bytes(2) + entry)}


def subtree(start: int, end: int, size: int, read: Callable[[Tile], bytes]) -> bytes:
    """The root of the leaves from `start` up to `end`: one node, or a prefix of one."""
    count = end - start
    if count & (count - 1):
        middle = merkle.split(start, end)
        return merkle.node_hash(
            subtree(start, middle, size, read), subtree(middle, end, size, read)
        )
    if count == 0:
        return merkle.EMPTY_ROOT
    level, height = divmod(count.bit_length() - 1, HEIGHT)
    number, first = divmod(start >> (HEIGHT * level), WIDTH)
    data = read(Tile.at(level, number, size))
    return merkle.root(hashes(data[first * HASH_SIZE : (first + (1 << height)) * HASH_SIZE]))
