"""Tells a slow model from a relay that stalls an answer until the app gives up."""

import time

from underseal_core import cover

STALLED = 1.0  # Seconds.

# However slow its model, a live gateway sends a frame this often. Half of that pace will do.
_BEAT = {cover.Mode.STREAM: cover.TICK, cover.Mode.HOLD: cover.SECOND * cover.TICK}
_UPLINK = 64 << 10  # Bytes a second. Sending the prompt at this pace is nobody's fault.


class Lag:
    """Measures the waiting that no frames account for, to tell a slow model from a slow relay."""

    def __init__(self, sent: int, mode: cover.Mode) -> None:
        self._beat = _BEAT[mode]
        self._settled = -sent / _UPLINK
        self._since: float | None = None

    @property
    def stalled(self) -> bool:
        return self._seconds() > STALLED + self._beat

    def wait(self) -> None:
        self._since = time.monotonic()

    def got(self, size: int) -> None:
        """Ends a wait. A burst pays for the wait before it, but buys no silence after it."""
        paid = 2 * self._beat * size / cover.FRAME
        self._settled, self._since = max(self._seconds() - paid, 0), None

    def _seconds(self) -> float:
        return self._settled + (0 if self._since is None else time.monotonic() - self._since)
