"""A fleet of real processes hangs, restarts and loses its relay, and no app may notice."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from stress.load import ask_sdk, outcome, sdk
from stress.model import Prompt
from stress.watch import until
from support.service import edited_service

pytestmark = pytest.mark.timeout(3600)


@asynccontextmanager
async def losing_nothing(service, report, users=4):
    """Gives a function that waits for so many more answers. They are held, so none is ever cut."""
    ended, times, stop = Counter(), [], asyncio.Event()

    async def ask():
        while not stop.is_set():
            began = time.monotonic()
            ended[await outcome(ask_sdk(client, Prompt(stream=False, gap=0.02)))] += 1
            times.append(time.monotonic() - began)

    async def more(count):
        goal = ended.total() + count
        await until(lambda: ended.total() >= goal)

    async with sdk(service) as client, asyncio.TaskGroup() as tasks:
        for _ in range(users):
            tasks.create_task(ask())
        await more(20)
        yield more
        stop.set()
    report(f"{dict(ended)}; the slowest took {max(times):.1f} s")
    assert ended.keys() == {"whole"}


async def test_a_node_hangs(deploy, size, report):
    service = deploy(nodes=3, reruns=True)
    async with losing_nothing(service, report) as more:
        service.running["node-2"].send_signal(signal.SIGSTOP)
        await more(size(60, 600))
    async with sdk(service) as client:
        began, nodes = time.monotonic(), (await client.verify()).nodes
    report(f"verify took {time.monotonic() - began:.1f} s")
    assert [(node.ok, bool(node.unreachable)) for node in nodes] == [(1, 0), (0, 1), (1, 0)]


async def test_a_rolling_restart(deploy, size, report):
    service = deploy(nodes=3)
    service.service = edited_service(service, min_nodes=2)
    async with losing_nothing(service, report):
        for name in service.plan.nodes:
            process = service.running[name]
            process.terminate()
            await asyncio.to_thread(process.wait)
            service.kill(name)
            await asyncio.to_thread(service.start, name)
            await asyncio.sleep(size(0.5, 2))


async def test_the_relay_is_away(deploy, size, report):
    service = deploy(nodes=3, reruns=True)
    async with losing_nothing(service, report) as more:
        service.kill("relay")
        await asyncio.sleep(size(1, 4))
        await asyncio.to_thread(service.start, "relay")
        await more(20)
