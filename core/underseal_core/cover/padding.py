"""Rounds a size or a count up to a class, which hides it among its neighbours."""

import bisect
from collections.abc import Iterator, Sequence

from underseal_core import varint

# A chat request spends a few hundred bytes on its head and JSON, and about 500 on a token. This
# leaves room for some 200 words, and still costs less than the TLS handshake that precedes it.
FLOOR = 2048


class Classes:
    """Multiples of `step` from `floor` up, each as far above the last as `percent` allows."""

    def __init__(self, floor: int, step: int, percent: int = 12) -> None:
        self._classes = [floor]
        while (last := self._classes[-1]) < varint.MAX:
            self._classes.append(last + max(1, last * percent // 100 // step) * step)

    def round_up(self, count: int) -> int:
        return self._classes[bisect.bisect_left(self._classes, count)]


_SIZES = Classes(FLOOR, 16)


def size_class(size: int) -> int:
    return _SIZES.round_up(size)


def pad(*parts: bytes | memoryview) -> bytes:
    """Join a complete Binary HTTP message, and fill it with zeros up to its class."""
    size = sum(map(len, parts))
    return b"".join((*parts, bytes(size_class(size) - size)))


def windows(parts: Sequence[bytes | memoryview], size: int) -> Iterator[tuple[bytes, bool]]:
    """Yields what `pad` returns, `size` bytes at a time, and whether each piece is the last."""
    length = sum(map(len, parts))
    window: list[bytes | memoryview] = []
    room = size
    for part in (*parts, bytes(size_class(length) - length)):
        while len(part) > room:
            view = memoryview(part)
            yield b"".join((*window, view[:room])), False
            window, part, room = [], view[room:], size
        window.append(part)
        room -= len(part)
    yield b"".join(window), True
