"""Keeps a wallet filled from the background, at times that no prompt chooses."""

import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from underseal._state.token_source import BATCH, MAX_TOKENS, ShortBatch, TokenSource
from underseal_core.errors import Error
from underseal_core.protocol.token_keys import TokenKeys

TICK = (60, 180)  # Seconds between two looks at the wallet.
LATE = 1  # Seconds. A look that is later than this is skipped.
LOW = 64

Keys = Callable[[], TokenKeys | None]  # Gives those of a fresh, verified manifest.


class Refill:
    """Decides when to fetch. Whoever owns it calls `begin` once, and `tick` by the clock."""

    def __init__(self, source: TokenSource, keys: Keys) -> None:
        self.stopped = threading.Event()
        self._source = source
        self._keys = keys
        self._taken = 0
        self._wanted = 0

    def begin(self) -> None:
        """Fills an empty wallet. From another, a prompt could leave beside the fetch unseen."""
        with self._unattended():
            if self._source.balance():
                return
            if (keys := self._keys()) and self._source.may_fetch(keys):
                self._fill(keys, 1)

    def tick(self) -> None:
        """Fetches what the last tick found wanting, so never just after the prompt behind it."""
        spent, self._taken = self._source.taken - self._taken, self._source.taken
        with self._unattended():
            if (keys := self._keys()) is None:
                return
            low = min(max(LOW, 4 * spent), MAX_TOKENS - 2 * BATCH)
            if self._wanted:
                # It stays wanted until all has come. Otherwise an issuer could top the wallet up
                # to just the mark, and have each prompt cause a fetch.
                self._fill(keys, self._wanted)
                self._wanted = 0
            elif self._source.lasting(keys) < low:
                self._wanted = low + BATCH

    def _fill(self, keys: TokenKeys, count: int) -> None:
        while not self.stopped.is_set() and self._source.fetch(keys, count):
            pass

    @contextmanager
    def _unattended(self) -> Iterator[None]:
        try:
            yield
        except ShortBatch as error:
            self._source.complaint = error
        except Error:
            pass  # If this goes on, the prompt that finds the wallet empty says why.


class RefillThread:
    """Runs a `Refill` until it is closed or dropped. A fetch that exit cuts short is resumed."""

    def __init__(self, refill: Refill) -> None:
        self._pid, self._stopped = os.getpid(), refill.stopped
        self._thread = threading.Thread(target=_run, args=(refill,), name="refill", daemon=True)
        self._thread.start()
        weakref.finalize(self, _stop, self._pid, self._stopped)

    def close(self) -> None:
        """Waits for the request that is under way, if any."""
        if _stop(self._pid, self._stopped):
            self._thread.join()


def _run(refill: Refill) -> None:
    refill.begin()
    while True:
        began, pause = time.time(), secrets.SystemRandom().uniform(*TICK)
        if refill.stopped.wait(pause):
            return
        # A frozen program, such as a serverless function, wakes for its next prompt.
        if time.time() <= began + pause + LATE:
            refill.tick()


def _stop(pid: int, stopped: threading.Event) -> bool:
    # A forked child has no such thread, and may have inherited the event's lock held.
    if own := os.getpid() == pid:
        stopped.set()
    return own
