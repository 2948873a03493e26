"""How many frames leave in each tick of a stream. It sees sizes and ticks, and never any data."""

from underseal_core.cover.padding import Classes

TICK = 0.04  # Seconds.
FRAME = 128  # Bytes of plaintext.
DEFAULT_RATE = 200  # The tokens a second that one frame in each tick has room for.

SECOND = round(1 / TICK)
_MAX_STEADY = 64  # Frames in a tick.
_BULK = 256  # Frames.
_LARGE_BURSTS = Classes(128, 1)


class Pace:
    """Keeps one rate for as long as less than a second of data waits.

    More than that is an overflow, and leaves in one burst. A second overflow soon after doubles the
    rate, until a while has passed in which a third of it would have done. So a single large event
    buys no filler, and filler never outweighs data by much.
    """

    def __init__(self) -> None:
        self._extra = 0  # Frames in all, beyond the starting rate.
        self._least = self._steady = 1
        self._calm = 0  # Ticks since the last overflow or review.
        self._warned = False
        self._used = 0  # Bytes of data in those ticks.

    @property
    def bulky(self) -> bool:
        """Whether so much has overflowed that the data alone could fill a link's buffers."""
        return self._extra > _BULK

    def start_at(self, rate: int) -> None:
        self._least = self._steady = -(-rate // DEFAULT_RATE)

    def frames(self, waiting: int, *, ended: bool, last_of_class: bool) -> int:
        """Takes the bytes that wait. After the end nothing changes before the class is full."""
        needed, frames = -(-waiting // FRAME), self._steady
        if needed > SECOND * frames and (last_of_class or not ended):
            frames = _burst(needed)
            if self._warned:
                self._steady = min(2 * self._steady, _MAX_STEADY)
            self._warned, self._calm, self._used = True, 0, 0
        else:
            self._calm += 1
            self._used += min(waiting, frames * FRAME)
            if self._calm == 2 * SECOND and not ended:
                self._review()
        self._extra += frames - self._least
        return frames

    def _review(self) -> None:
        while self._steady > self._least and 3 * self._used <= self._steady * self._calm * FRAME:
            self._steady = max(self._steady // 2, self._least)
        self._warned, self._calm, self._used = False, 0, 0


def _burst(needed: int) -> int:
    """The next power of two, or for a large burst the next class."""
    return 1 << (needed - 1).bit_length() if needed < 128 else _LARGE_BURSTS.round_up(needed)
