"""A compact memory of the requests that a key has opened."""

import secrets
from hashlib import blake2b

_INDEX_SIZE = 2
MARK_SIZE = 4


class SeenRequests:
    """A set that never forgets, and takes about four bytes for each member.

    Two bytes of a keyed hash pick a bucket, and the next four are appended to it. The search
    ignores their alignment, so with n members it takes a new value for one of them with a chance
    of at most n / 2**46. The hash has a secret key so that nobody can aim at a mark or a bucket.
    """

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)
        self._buckets = [b""] * (1 << 8 * _INDEX_SIZE)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, value: bytes) -> bool:
        """Remembers `value`, and returns whether it was new."""
        digest = blake2b(value, key=self._key, digest_size=_INDEX_SIZE + MARK_SIZE).digest()
        index, mark = int.from_bytes(digest[:_INDEX_SIZE]), digest[_INDEX_SIZE:]
        if mark in self._buckets[index]:
            return False
        self._buckets[index] += mark
        self._count += 1
        return True
