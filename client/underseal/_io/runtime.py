"""The two ways to wait: by blocking a thread, or by suspending a task.

The client's logic is written once, as coroutines over a `Runtime`. Under `Blocking` none of them
ever suspends, so `blocking.complete` runs one to its end without an event loop.

Every wait has a deadline in monotonic time, and raises `TimeoutError` past it. A timeout for each
read would not do: a relay could send a byte, or a 1xx head, just often enough.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from functools import cached_property
from typing import Any, Protocol, TypeVar

import anyio

from underseal._io.background import Background, Tasks, Threads, Worker
from underseal._io.blocking import complete
from underseal._io.connection import Request
from underseal._io.pool import Connections, HttpReply
from underseal._io.sockets import AsyncSocket, BlockingSocket

T = TypeVar("T")

_WAITING_THREADS = 64


class Lock(Protocol):
    async def acquire(self, deadline: float) -> None: ...
    def release(self) -> None: ...


class Runtime(Protocol):
    async def send(self, request: Request, deadline: float) -> HttpReply: ...
    async def call(self, blocking: Callable[[], T]) -> T: ...
    async def wait_for(self, blocking: Callable[[], T], deadline: float) -> T:
        """Calls what waits for another party. Past the deadline, that goes on unheeded."""

    async def sleep(self, seconds: float) -> None: ...
    def lock(self) -> Lock: ...
    def background(self) -> Background: ...
    async def together(self, worker: Worker, copies: int) -> None: ...
    def expire_idle(self) -> None: ...
    async def close(self) -> None: ...


async def side_by_side(
    runtime: Runtime, job: Callable[[T], Coroutine[Any, Any, None]], items: Iterable[T], width: int
) -> None:
    """Runs `job` on each item, `width` at a time. After an error none starts, and it is raised."""
    waiting = deque(items)
    errors: list[Exception] = []

    async def work() -> None:
        while not errors:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                await job(item)
            except Exception as error:
                errors.append(error)

    try:
        await (runtime.together(work, min(width, len(waiting))) if len(waiting) > 1 else work())
    finally:
        waiting.clear()
    if errors:
        raise errors[0]


class Blocking(Connections):
    _socket = BlockingSocket

    async def call(self, blocking: Callable[[], T]) -> T:
        return blocking()

    async def wait_for(self, blocking: Callable[[], T], deadline: float) -> T:
        def run() -> None:
            try:
                outcome.set_result(blocking())
            except BaseException as error:
                outcome.set_exception(error)

        outcome = Future[T]()
        try:
            threading.Thread(target=run, name="underseal-wait", daemon=True).start()
        except RuntimeError:  # The program is ending, or has too many threads.
            run()
        return outcome.result(_seconds_until(deadline))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def lock(self) -> Lock:
        return _ThreadLock()

    def background(self) -> Background:
        return Threads()

    async def together(self, worker: Worker, copies: int) -> None:
        # Daemons, so that Ctrl-C or the program's end need not wait for a silent node.
        threads = [
            threading.Thread(target=lambda: complete(worker()), name="underseal-ask", daemon=True)
            for _ in range(copies)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


class Suspending(Connections):
    _socket = AsyncSocket

    async def call(self, blocking: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(blocking, abandon_on_cancel=True)

    async def wait_for(self, blocking: Callable[[], T], deadline: float) -> T:
        with anyio.fail_after(deadline - time.monotonic()):
            return await anyio.to_thread.run_sync(
                blocking, abandon_on_cancel=True, limiter=self._waiting
            )

    @cached_property
    def _waiting(self) -> anyio.CapacityLimiter:
        """Not the app's own threads, which a silent party could then take up."""
        return anyio.CapacityLimiter(_WAITING_THREADS)

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    def lock(self) -> Lock:
        return _TaskLock()

    def background(self) -> Background:
        return Tasks()

    async def together(self, worker: Worker, copies: int) -> None:
        async with anyio.create_task_group() as tasks:
            for _ in range(copies):
                tasks.start_soon(worker)


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def acquire(self, deadline: float) -> None:
        if not self._lock.acquire(timeout=_seconds_until(deadline)):
            raise TimeoutError

    def release(self) -> None:
        self._lock.release()


class _TaskLock:
    def __init__(self) -> None:
        self._lock = anyio.Lock()

    async def acquire(self, deadline: float) -> None:
        with anyio.fail_after(deadline - time.monotonic()):
            await self._lock.acquire()

    def release(self) -> None:
        self._lock.release()


def _seconds_until(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
