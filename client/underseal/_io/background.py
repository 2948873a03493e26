"""Work that must go on after the app has left, and that only closing the client waits for."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from underseal._io.blocking import complete

Worker = Callable[[], Coroutine[Any, Any, None]]
Deadline = Callable[[], float]  # In monotonic time. It can move.


class Background(Protocol):
    async def run(self, worker: Worker, deadline: Deadline, *, wait: bool) -> None:
        """Runs `worker` to its end, even if a caller that waits for it is cancelled.

        It is then cancelled at `deadline`, as it may be in a wait that began with a later one.
        """

    async def join(self) -> None: ...


class Threads:
    def __init__(self) -> None:
        self._running: set[threading.Thread] = set()

    async def run(self, worker: Worker, deadline: Deadline, *, wait: bool) -> None:
        if wait:
            await worker()
            return

        def work() -> None:
            try:
                complete(worker())
            finally:
                self._running.discard(thread)

        # No daemon, so that a program's end waits for it too.
        thread = threading.Thread(target=work, name="underseal-filler", daemon=False)
        self._running.add(thread)
        try:
            thread.start()
        except RuntimeError:  # The interpreter is ending, or has no thread to spare.
            work()

    async def join(self) -> None:
        for thread in self._running.copy():
            if thread.is_alive():
                thread.join()


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    async def run(self, worker: Worker, deadline: Deadline, *, wait: bool) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # Trio lets no task outlive its caller.
            await worker()
            return
        task = loop.create_task(worker())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        if wait:
            try:
                await asyncio.shield(task)
            except asyncio.CancelledError:
                loop.call_soon(_cancel_at, deadline, task)
                raise

    async def join(self) -> None:
        if self._running:
            await asyncio.wait(self._running)


def _cancel_at(deadline: Deadline, task: asyncio.Task[None]) -> None:
    if (left := deadline() - time.monotonic()) > 0 and not task.done():
        task.get_loop().call_later(left, _cancel_at, deadline, task)
    else:
        task.cancel()
