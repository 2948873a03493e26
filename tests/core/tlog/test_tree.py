from base64 import b64encode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.tlog import MemoryLog
from underseal_core.errors import FormatError, TooLarge
from underseal_core.tlog import merkle, tiles
from underseal_core.tlog.tiles import ENTRIES, Tile
from underseal_core.tlog.tree import Tree


def numbers(count):
    return MemoryLog(b"%d" % n for n in range(count))


@pytest.fixture(scope="module")
def large():
    return numbers(70_000)


def test_every_leaf_gets_its_proof_in_one_pass():
    assert merkle.inclusion_proofs([]) == (merkle.EMPTY_ROOT, [])
    for size in range(1, 40):
        leaves = numbers(size).leaves
        root, paths = merkle.inclusion_proofs(leaves)
        assert root == merkle.root(leaves)
        assert len(paths) == size
        for index, path in enumerate(paths):
            assert merkle.root_from_inclusion(leaves[index], index, size, path) == root


def test_a_tree_of_three_levels_agrees_with_go(large):
    assert b64encode(large.root) == b"Gkzfy2Y3SgwNy+9JrL1JdtE+6GT7PLJB/JQ8rQTwL34="
    edge = Tree.of(large.size, large.root, large.tiles).edge()
    assert list(edge) == ["tile/0/273.p/112", "tile/1/001.p/17", "tile/2/000.p/1"]


@pytest.mark.parametrize("old", [1, 255, 256, 257, 4096, 65535, 65536, 65537, 69999])
def test_the_tiles_above_a_leaf_give_all_its_proofs(large, old):
    needed = [*tiles.edge(large.size), *tiles.above(old, large.size)]
    tree = Tree.of(large.size, large.root, {tile.path: large.tiles[tile.path] for tile in needed})
    old_root = merkle.root(large.leaves[:old])
    assert tree.root_at(old) == old_root
    path = tree.inclusion_proof(old)
    assert merkle.root_from_inclusion(large.leaves[old], old, large.size, path) == large.root
    path = Tree.of(large.size, large.root, large.tiles).consistency_proof(old)
    merkle.verify_consistency(old, old_root, large.size, large.root, path)


@pytest.mark.parametrize(
    "path", ["tile/0/000", "tile/1/000", "tile/0/273.p/112", "tile/1/001.p/17", "tile/2/000.p/1"]
)
@pytest.mark.parametrize(
    "damage", [lambda t: t[:-1] + bytes([t[-1] ^ 1]), lambda t: t[:-32], lambda t: t + bytes(32)]
)
def test_a_changed_tile_is_never_used(large, path, damage):
    with pytest.raises(FormatError):
        Tree.of(large.size, large.root, large.tiles | {path: damage(large.tiles[path])}).root_at(1)


@pytest.mark.parametrize("size", [0, 1, 255, 256, 511, 65535])
def test_appending_writes_what_the_larger_tree_has_anew(size):
    before, after = numbers(size).files({}), numbers(size + 1).files({})
    added = tiles.append(size, b"%d" % size, lambda tile: before[tile.path])
    assert {tile.path: data for tile, data in added.items()} == {
        path: data for path, data in after.items() if path not in before
    }
    assert list(added)[-1].level == ENTRIES


def test_entries():
    entries = [b"", bytes(65535), b"c"]
    log = MemoryLog(entries)
    tree, bundle = Tree.of(3, log.root, log.tiles), log.files()["tile/entries/000.p/3"]
    assert tree.entries(0, bundle) == tree.entries(0, bundle + b"\0\1d") == entries
    for bad in (bundle[:-1], bundle[:-3], bundle + b"\0", bundle[:-1] + b"d", bundle + bytes(600)):
        with pytest.raises(FormatError):
            tree.entries(0, bad)
    with pytest.raises(TooLarge):
        tiles.append(0, bytes(65536), None)


def test_paths():
    assert Tile(0, 5).path == "tile/0/005"
    assert Tile(ENTRIES, 1234067, 8).path == "tile/entries/x001/x234/067.p/8"


@given(st.integers(-1, 63), st.integers(0, 2**55), st.integers(1, 256))
def test_a_path_names_its_tile(level, number, width):
    tile = Tile(level, number, width)
    assert Tile.parse(tile.path) == tile


@pytest.mark.parametrize(
    "path",
    [
        "tile/0/5",
        "tile/00/005",
        "tile/64/000",
        "tile/0/x000/005",
        "tile/0/001/002",
        "tile/0/000.p/0",
        "tile/0/000/",
        "tile/0/000.p/256",
        "tile/0/000.p/01",
        "tile/0/000.p/999",
        "tile/../checkpoint",
        "/tile/0/000",
        "checkpoint",
        "tile/0/000?a",
        "tile/-1/000",
        "tile/0/" + "\u0660" * 3,
        "tile/0/000\n",
        "",
    ],
)
def test_any_other_path_is_refused(path):
    with pytest.raises(FormatError):
        Tile.parse(path)


@pytest.mark.parametrize("old", [0, 255, 256, 65535, 65536, (1 << 24) - 1])
@pytest.mark.parametrize("more", [0, 1, 256, 70000])
def test_the_tiles_that_growth_fills(old, more):
    ends = range(old // 256 * 256 + 256, old + more + 1, 256)
    full = {tile for end in ends for tile in tiles.above(end - 1, end) if tile.width == 256}
    assert sorted(tiles.filled(old, old + more)) == sorted(full)
