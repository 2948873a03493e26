"""Work that must go on after the app has left, and that only closing the client waits for."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from underseal._io.blocking import complete

Worker = Callable[[], Coroutine[Any, Any, None]]


class Background(Protocol):
    async def run(self, worker: Worker, *, wait: bool) -> None:
        """Runs `worker` to its end, even if a caller that waits for it is cancelled."""

    async def join(self) -> None: ...


class Threads:
    def __init__(self) -> None:
        self._running: set[threading.Thread] = set()

    async def run(self, worker: Worker, *, wait: bool) -> None:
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

    async def run(self, worker: Worker, *, wait: bool) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # Trio lets no task outlive its caller.
            await worker()
            return
        task = loop.create_task(worker())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        if wait:
            await asyncio.shield(task)

    async def join(self) -> None:
        if self._running:
            await asyncio.wait(self._running)
