"""A whole service in a background thread of this process."""

import asyncio
import tempfile
import threading
from collections.abc import Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

from underseal_publisher.log.publisher import Publisher
from underseal_sandbox.parties.running import party
from underseal_sandbox.plan import Fault, SandboxOptions, Workload
from underseal_sandbox.prepare import prepared, rehearsing
from underseal_sandbox.served import served

T = TypeVar("T")


class Sandbox:
    """Runs a service in a `with` block. Give `service` to a client. It takes `SandboxOptions`.

    `parties` holds what is running, by name: "model" is the `StandIn`, "node-1" a gateway's `Node`,
    "backend" the `SimulatedSecretVm`. They live on another thread's loop; `call` runs code there.
    """

    def __init__(
        self,
        *,
        fault: str | None = None,
        workload: str = "secretvm",
        node_file: Path | None = None,
        **options: Any,
    ) -> None:
        if options.get("backend") and not (node_file or options.get("server")):
            options = served(options["backend"], options.get("model"), None)._asdict() | options
        self._options = SandboxOptions(
            fault=Fault(fault) if fault else None, workload=Workload(workload), **options
        )
        if node_file:
            self._options = rehearsing(self._options, node_file)
        self.model = self._options.model
        self.parties: dict[str, Any] = {}
        self._running: dict[str, tuple[asyncio.Event, asyncio.Task[None]]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="underseal-sandbox-"))
            self.plan = stack.enter_context(prepared(Path(folder), self._options))
            self.publisher = Publisher(self.plan.path("publisher"))
            self.service = self.publisher.service_path
            self.api_key = self.plan.api_key

            self._loop = asyncio.new_event_loop()
            stack.callback(self._loop.close)
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            stack.callback(self._stop_all)
            for stage in self.plan.stages:
                self.start(*stage)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def start(self, *names: str) -> None:
        for name in names:
            self.parties[name] = self.call(self._start(name))

    def stop(self, *names: str) -> None:
        for name in names:
            self.call(self._stop(name))
            self.parties.pop(name, None)

    def _stop_all(self) -> None:
        # The relay goes first, or each gateway would wait for it to let go of its connections.
        self.stop(*self._running.keys() & {"relay"})
        self.stop(*reversed(self._running))

    async def _start(self, name: str) -> object:
        ready, stop = self._loop.create_future(), asyncio.Event()

        # A party's block must begin and end in one task.
        async def run() -> None:
            async with party(self.plan, name) as running:
                ready.set_result(running)
                await stop.wait()

        task = asyncio.create_task(run())
        await asyncio.wait([ready, task], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
        self._running[name] = stop, task
        return ready.result()

    async def _stop(self, name: str) -> None:
        stop, task = self._running.pop(name)
        stop.set()
        await task
