"""Tunes glibc's heap for a long-running process. With any other C library this does nothing."""

import asyncio
import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_INTERVAL = 5.0

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


@contextmanager
def trimmed_on_a_timer() -> Iterator[None]:
    """Gives free pages back to the kernel every few seconds, and not after each large buffer.

    By default glibc unmaps each such buffer and faults the next one in, which costs more than the
    work on it. Yet it keeps the free pages amid its heap, and their old contents, for ever.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_ARENA_MAX, 1)  # So that threads reuse each other's buffers.
    trimming = asyncio.create_task(_trim(libc))
    try:
        yield
    finally:
        trimming.cancel()


async def _trim(libc: ctypes.CDLL) -> None:
    while True:
        libc.malloc_trim(ctypes.c_size_t(0))
        await asyncio.sleep(TRIM_INTERVAL)
