"""RFC 6962 Merkle trees over SHA-256."""

from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256

from underseal_core.errors import FormatError

HASH_SIZE = 32
EMPTY_ROOT = sha256().digest()

Subtree = Callable[[int, int], bytes]  # The root of the leaves from `start` up to `end`.


def leaf_hash(entry: bytes) -> bytes:
    return sha256(b"\x00" + entry).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


def root(leaf_hashes: Sequence[bytes]) -> bytes:
    level = leaf_hashes
    while len(level) > 1:
        level = _parents(level)
    return level[0] if level else EMPTY_ROOT


def inclusion_proofs(leaf_hashes: Sequence[bytes]) -> tuple[bytes, list[tuple[bytes, ...]]]:
    """Returns the root, and the path of every leaf."""
    if len(leaf_hashes) <= 1:
        return root(leaf_hashes), [()] * len(leaf_hashes)
    top, above = inclusion_proofs(_parents(leaf_hashes))
    # The slice is empty for an odd node out, which moves up without a sibling.
    return top, [
        (*leaf_hashes[i ^ 1 : (i ^ 1) + 1], *above[i // 2]) for i in range(len(leaf_hashes))
    ]


def inclusion_proof(index: int, size: int, subtree: Subtree, width: int = 1) -> list[bytes]:
    """Returns the path from a leaf, or from the node of `width` leaves that starts at it."""
    path = []
    start, end = 0, size
    while end - start > width:
        middle = split(start, end)
        if index < middle:
            path.append(subtree(middle, end))
            end = middle
        else:
            path.append(subtree(start, middle))
            start = middle
    return path[::-1]


def consistency_proof(old_size: int, size: int, subtree: Subtree) -> list[bytes]:
    """Returns the old tree's last complete node, and the path from it in the new tree."""
    if not 0 < old_size < size:
        return []
    start = old_size & (old_size - 1)
    path = inclusion_proof(start, size, subtree, old_size - start)
    # A node that starts at 0 is the old root, which the verifier has.
    return [subtree(start, old_size), *path] if start else path


def root_from_inclusion(leaf_hash: bytes, index: int, size: int, path: Sequence[bytes]) -> bytes:
    """Returns the root that a path leads to. The caller compares it with one that it trusts."""
    if not 0 <= index < size:
        raise FormatError("the proof's index is outside the tree")
    result = _sized(leaf_hash)
    for sibling, on_left in _walk(index, size - 1, path):
        result = node_hash(sibling, result) if on_left else node_hash(result, sibling)
    return result


def verify_consistency(
    old_size: int, old_root: bytes, size: int, new_root: bytes, path: Sequence[bytes]
) -> None:
    if not 0 < old_size <= size:
        raise FormatError("no consistency proof joins trees of these sizes")
    if old_size & (old_size - 1) == 0 or old_size == size:
        path = [old_root, *path]
    if not path:
        raise FormatError("the consistency proof is empty")
    position, last = (old_size - 1, size - 1) if old_size < size else (0, 0)
    while position & 1:
        position, last = position >> 1, last >> 1
    old = new = _sized(path[0])
    for sibling, on_left in _walk(position, last, path[1:]):
        if on_left:
            old, new = node_hash(sibling, old), node_hash(sibling, new)
        else:
            new = node_hash(new, sibling)
    if (old, new) != (old_root, new_root):
        raise FormatError("the consistency proof does not join the two roots")


def split(start: int, end: int) -> int:
    """Where a range of two or more leaves divides."""
    return start + (1 << ((end - start - 1).bit_length() - 1))


def _parents(level: Sequence[bytes]) -> list[bytes]:
    parents = list(map(node_hash, level[::2], level[1::2]))
    if len(level) % 2:
        parents.append(level[-1])
    return parents


def _walk(position: int, last: int, path: Sequence[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Each hash of a proof, and whether it is a left sibling (RFC 9162, section 2.1.3.2)."""
    for sibling in path:
        if last == 0:
            raise FormatError("the proof is too long for its tree")
        on_left = bool(position & 1) or position == last
        yield _sized(sibling), on_left
        while on_left and position and not position & 1:
            position, last = position >> 1, last >> 1
        position, last = position >> 1, last >> 1
    if last:
        raise FormatError("the proof is too short for its tree")


def _sized(value: bytes) -> bytes:
    if len(value) != HASH_SIZE:
        raise FormatError(f"a hash of the proof is not {HASH_SIZE} bytes long")
    return value
