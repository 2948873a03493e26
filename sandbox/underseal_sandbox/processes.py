"""A whole service with each party in a process of its own. Run as a module, it is one party."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from underseal_core.errors import Error
from underseal_net import server
from underseal_sandbox.parties.running import party
from underseal_sandbox.plan import Plan

_STOP_TIME = 5


class Processes:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        try:
            for stage in self.plan.stages:
                self.start(*stage)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.running.values():
            process.terminate()
        deadline = time.monotonic() + _STOP_TIME
        for name in list(self.running):
            with suppress(subprocess.TimeoutExpired):
                self.running[name].wait(max(deadline - time.monotonic(), 0))
            self.kill(name)

    def start(self, *names: str) -> None:
        for name in names:
            with self.plan.path(f"{name}.log").open("ab") as log:
                self.running[name] = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, self.plan.folder, name],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
        for name in names:
            output = self.running[name].stdout
            if output is None or not output.readline():
                said = self.plan.path(f"{name}.log").read_text().strip()
                raise Error(f"the sandbox's {name} did not start: {said}")

    def kill(self, name: str) -> None:
        with self.running.pop(name) as process:
            process.kill()


async def _be(plan: Plan, name: str) -> None:
    # Standard input closes when the sandbox is gone, even if it was killed.
    asyncio.get_running_loop().add_reader(sys.stdin.fileno(), os._exit, 1)
    terminated = asyncio.create_task(server.terminated())
    async with party(plan, name):
        print("ready", flush=True)
        await terminated


if __name__ == "__main__":
    try:
        server.run(_be(Plan.load(Path(sys.argv[1])), sys.argv[2]))
    except Error as error:
        sys.exit(f"error: {error}")
