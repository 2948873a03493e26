"""Verifies nodes before prompts need them, on a thread of its own.

It has its own connections, so one thread serves the blocking and the async client alike. It first
runs once the first prompt has left. From then on its times are random, and follow no prompt.
"""

import os
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from underseal._io.blocking import complete
from underseal._io.pool import Interrupted
from underseal._io.runtime import Blocking
from underseal._io.settings import ConnectionSettings
from underseal._session.relay import Relay, Route
from underseal._session.roster import Candidates, Roster, shuffled
from underseal._session.verification import AT_ONCE, CHALLENGE_TIMEOUT, NodeCache, Verifier
from underseal_core.errors import Error, VerificationError
from underseal_core.verify.log import Head

MEAN_WAIT = 30.0  # Seconds between rounds.
MEAN_LOOK = 0.25  # Seconds between looks at whether a round is needed sooner.
IDLE = 600.0  # The thread ends this long after the last prompt.
_RENEW = 180  # Seconds before a verification ends.
_RECHECK = 4  # One round in so many also challenges a verified node, so that twins may show.


class Ahead:
    def __init__(
        self, roster: Roster, cache: NodeCache, relays: Sequence[tuple[str, ConnectionSettings]]
    ) -> None:
        self._roster = roster
        self._cache = cache
        self._runtimes = [Blocking(**settings._asdict()) for _, settings in relays]
        routes = [Route(url, each) for (url, _), each in zip(relays, self._runtimes, strict=True)]
        self._verifier = Verifier(cache, Relay(routes), outage=0)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._warm = False
        self._used = 0.0
        self._missed: set[tuple[str, int]] = set()
        self._missed_since = 0.0

    def used(self) -> None:
        """Notes that a prompt has left, and starts the thread if it is not running."""
        with self._lock:
            self._used = time.monotonic()
            if self._thread is None and not self._stopped.is_set():
                self._thread = threading.Thread(
                    target=self._run, args=(self._warm,), name="underseal-ahead", daemon=True
                )
                self._warm = True
                self._thread.start()

    def stop(self) -> None:
        """Breaks off what the thread is doing."""
        if os.getpid() == self._pid:  # A forked child must leave its parent's sockets alone.
            self._stopped.set()
            for runtime in self._runtimes:
                runtime.interrupt()

    def abandon(self) -> None:
        """Ends the thread of a client that nobody closed. The collector may call this anywhere."""
        if os.getpid() != self._pid:
            return
        if threading.main_thread().is_alive():
            self._stopped.set()
        else:  # The program is ending, and must not pull native code from under the thread.
            self.stop()
            self.join()

    def join(self) -> None:
        thread = self._thread
        if thread and thread is not threading.current_thread() and os.getpid() == self._pid:
            thread.join(1)  # Only connecting cannot be interrupted, and nothing is sent after it.

    def _rest(self) -> bool:
        """Waits for the next round, and returns whether the thread was stopped instead.

        While a machine is missed, the wait is at most an eighth of the time that it has been.
        """
        random, began = secrets.SystemRandom(), time.monotonic()
        now, due = began, began + random.expovariate(1 / MEAN_WAIT)
        while not self._stopped.wait(min(random.expovariate(1 / MEAN_LOOK), due - now)):
            now, missed = time.monotonic(), self._roster.missed()
            if missed - self._missed:
                self._missed_since = now
            self._missed = missed
            if now >= due or (missed and now - began >= (now - self._missed_since) / 8):
                return False
        return True

    def _run(self, warm: bool) -> None:
        while not (self._rest() if warm else self._stopped.is_set()):
            with self._lock:
                if time.monotonic() > self._used + IDLE:
                    self._thread = None
                    return
            try:
                with suppress(Error, Interrupted):  # A prompt that meets the same will report it.
                    complete(self._round(recheck=warm and not secrets.randbelow(_RECHECK)))
            finally:
                complete(self._verifier.relay.close())
            warm = True

    async def _round(self, *, recheck: bool) -> None:
        for model in self._roster.models():
            if (newest := self._cache.history.newest()) is None:
                return
            try:
                candidates = self._roster.candidates(newest, model)
            except VerificationError:  # It has been withdrawn, which must not hold up the others.
                continue
            names, began = self._wanted(model, candidates, newest, recheck), time.monotonic()
            results = await self._verifier.check_all(names, began, began + 2 * CHALLENGE_TIMEOUT)
            for name, result in results.items():
                machine = candidates.machine_of[name]
                if not isinstance(result, Error) and self._roster.serves(result, model):
                    self._roster.passed(candidates, machine)
                elif len(candidates.groups[machine]) == 1:
                    self._roster.fail(candidates, machine, absent=True)

    def _wanted(self, model: str, candidates: Candidates, newest: Head, recheck: bool) -> list[str]:
        """Returns all of a small fleet, or a large one's next draws, less the verified."""
        with self._roster.lock:
            machines = list(range(candidates.fleet.size))
            if len(machines) > AT_ONCE:
                machines = self._roster.choice(model).draw_ahead(candidates.fleet)
            absent = [candidates.groups[machine][0] for machine in candidates.absent]
        names = [name for machine in machines for name in candidates.groups[machine][:AT_ONCE]]
        due = [name for name in names if not self._cache.valid(name, newest, _RENEW)]
        return list(dict.fromkeys([*due, *shuffled(absent, 4), *shuffled(names, recheck)]))
