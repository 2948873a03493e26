"""Differential privacy for the numbers that requests change.

Rounding and delay are not enough. A relay can send requests of its own until a count is one short
of its next step, let one user's request through, and see if the count moves. With noise, that
request changes the odds of anything that is shown by a small factor, whatever else was sent.
"""

import math
import random

STEP = 128  # A count moves once about so many have gathered.
COUNT_SCALE = 8.0  # A request meets three draws, so it changes the odds by e^(3/8) at most.
LEVEL_STEP = 32
LEVEL_SCALE = 4.0  # One draw for each reading: e^(1/4).

_SYSTEM = random.SystemRandom()


class Count:
    """Shows a growing count late and roughly, but loses none of it.

    This is the sparse vector technique (Dwork and Roth, "The Algorithmic Foundations of
    Differential Privacy", section 3.6), begun anew after each step, so an event is in one run only.
    """

    def __init__(self, source: random.Random = _SYSTEM) -> None:
        self._source = source
        self._shown = 0
        self._covered = 0  # The true count at the last step.
        self._threshold = STEP + self._noise()

    def show(self, true_count: int) -> int:
        gathered = true_count - self._covered
        if gathered + self._noise() >= self._threshold:
            self._shown += max(0, gathered + self._noise())
            self._covered = true_count
            self._threshold = STEP + self._noise()
        return self._shown

    def _noise(self) -> int:
        return _laplace(COUNT_SCALE, self._source)


def level(true_level: int, source: random.Random = _SYSTEM) -> int:
    """Returns one reading of a gauge. Each call spends privacy, so it is for a slow clock."""
    return max(0, true_level + _laplace(LEVEL_SCALE, source)) // LEVEL_STEP * LEVEL_STEP


def _laplace(scale: float, source: random.Random) -> int:
    """Draws from the discrete Laplace distribution, as the difference of two geometric ones."""
    return math.floor(source.expovariate(1 / scale)) - math.floor(source.expovariate(1 / scale))
