"""The tree of one checkpoint, read from tiles that nobody has signed."""

from collections.abc import Callable, Mapping
from functools import partial

from underseal_core.errors import FormatError
from underseal_core.tlog import merkle, tiles
from underseal_core.tlog.merkle import HASH_SIZE
from underseal_core.tlog.tiles import WIDTH, Tile


class Tree:
    """Reads a tree from its tiles. One that does not lie under the root is a `FormatError`."""

    def __init__(self, size: int, root: bytes, read: Callable[[Tile], bytes]) -> None:
        self.size = size
        self._read = read
        # Every hash of every partial tile goes into the root.
        self._known = {tile: self._unverified(tile) for tile in tiles.edge(size)}
        self._subtree = partial(tiles.subtree, size=size, read=self.tile)
        if self.root_at(size) != root:
            raise FormatError("the log's tiles do not give the checkpoint's root")

    @classmethod
    def of(cls, size: int, root: bytes, by_path: Mapping[str, bytes]) -> "Tree":
        return cls(size, root, lambda tile: by_path.get(tile.path, b""))

    def tile(self, tile: Tile) -> bytes:
        """A tile of this tree, as `Tile.at` gives it."""
        if tile not in self._known:
            data = self._unverified(tile)
            leaves = WIDTH ** (tile.level + 1)
            expected = self._subtree(tile.number * leaves, (tile.number + 1) * leaves)
            if merkle.root(tiles.hashes(data)) != expected:
                raise FormatError(f"{tile.path} is not part of the checkpoint's tree")
            self._known[tile] = data
        return self._known[tile]

    def edge(self) -> dict[str, bytes]:
        return {tile.path: self._known[tile] for tile in tiles.edge(self.size)}

    def entries(self, number: int, bundle: bytes) -> list[bytes]:
        """The entries of a bundle, which may be wider than this tree needs."""
        tile = Tile.at(0, number, self.size)
        found = tiles.entries(bundle)[: tile.width]
        if b"".join(map(merkle.leaf_hash, found)) != self.tile(tile):
            raise FormatError(f"the entries under {tile.path} are not the checkpoint's")
        return found

    def root_at(self, size: int) -> bytes:
        """Returns the root at an earlier size. It reads `tiles.above(size, self.size)`."""
        return self._subtree(0, size)

    def inclusion_proof(self, index: int) -> tuple[bytes, ...]:
        return tuple(merkle.inclusion_proof(index, self.size, self._subtree))

    def consistency_proof(self, old_size: int) -> tuple[bytes, ...]:
        return tuple(merkle.consistency_proof(old_size, self.size, self._subtree))

    def _unverified(self, tile: Tile) -> bytes:
        data = self._read(tile)
        if len(data) != tile.width * HASH_SIZE:
            raise FormatError(f"{tile.path} is missing or has the wrong length")
        return data
