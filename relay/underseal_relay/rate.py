"""A rate limit for each address that stores no address.

A keyed hash picks two cells of a fixed table. A cell holds the time at which its allowance will be
whole again (the generic cell rate algorithm), and the fuller allowance decides, so sharing one cell
with a busy address costs nothing. Key and table are replaced every minute.

The memory is anonymous and shared with forked workers. It has no lock, which a killed worker could
leave held: two workers that count one address in the same microsecond may count it once.
"""

import mmap
import os
import struct
from hashlib import blake2s

BURST_SECONDS = 10
KEY_SECONDS = 60.0

_CELLS = 1 << 17
_two_numbers = struct.Struct("II").unpack


class RateTable:
    def __init__(self) -> None:
        self._key = mmap.mmap(-1, 32)
        self._table = mmap.mmap(-1, 8 * _CELLS)
        self._cells = memoryview(self._table).cast("d")
        self._period = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._period[0] = -1

    def rotate(self, now: float) -> None:
        """Call this often, and before the first `admit`: it acts once in each period."""
        period = int(now // KEY_SECONDS)
        if period > self._period[0]:
            self._period[0] = period
            self._key[:] = os.urandom(len(self._key))
            self._table[:] = bytes(len(self._table))

    def admit(self, subscriber: bytes, rate: float, now: float) -> bool:
        one, two = _two_numbers(blake2s(subscriber, key=self._key[:], digest_size=8).digest())
        one %= _CELLS
        two %= _CELLS
        cells = self._cells
        if cells[one] > cells[two]:
            one, two = two, one
        before = cells[one]
        if before >= now + BURST_SECONDS:
            return False
        after = cells[one] = (before if before > now else now) + 1 / rate
        if cells[two] < after:
            cells[two] = after
        return True
