"""A fleet of real processes hangs, restarts and loses its relay, and no app may notice."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from stress.load import ask_sdk, sdk
from stress.model import Prompt
from stress.watch import PATIENCE, tell_model, until
from support.service import CHAT, edited_service

pytestmark = pytest.mark.timeout(3600)


@asynccontextmanager
async def losing_nothing(service, report, streams=False):
    """Gives a function that waits for so many more answers, from one node if it is named.

    Without `streams` they are all held, so a party that is killed cuts none.
    """
    answered, times, stop = Counter(), [], asyncio.Event()

    async def ask(stream):
        while not stop.is_set():
            began = time.monotonic()
            async with asyncio.timeout(PATIENCE):
                answered[await ask_sdk(client, Prompt(stream, gap=0.02))] += 1
            times.append(time.monotonic() - began)

    async def more(count, node=None):
        counted = (lambda: answered[node]) if node else answered.total
        goal = counted() + count
        await until(lambda: counted() >= goal)

    async with sdk(service) as client, asyncio.TaskGroup() as tasks:
        for stream in (False, False, streams, streams):
            tasks.create_task(ask(stream))
        await more(20)
        yield more
        stop.set()
    report(f"{answered.total():,} whole; the slowest took {max(times):.1f} s")


async def test_a_node_hangs(deploy, size, report):
    service = deploy(nodes=3, reruns=True)
    async with losing_nothing(service, report) as more:
        service.running["node-2"].send_signal(signal.SIGSTOP)
        await more(size(60, 600))
    async with sdk(service) as client:
        began, nodes = time.monotonic(), (await client.verify()).nodes
    report(f"verify took {time.monotonic() - began:.1f} s")
    assert [(node.ok, bool(node.unreachable)) for node in nodes] == [(1, 0), (0, 1), (1, 0)]


async def test_a_model_is_dead(deploy, size, report):
    service = deploy(nodes=3, own_models=True, reruns=True)
    async with losing_nothing(service, report) as more:
        service.kill("model-2")
        await more(size(60, 600))


async def test_models_say_429(deploy, size, report):
    service = deploy(nodes=3, own_models=True)
    async with losing_nothing(service, report, streams=True) as more:
        await tell_model(service, "full", "model-2")
        await more(size(60, 600))
    for name in ("model-1", "model-3"):
        await tell_model(service, "full", name)
    async with sdk(service) as client:
        response = await client.post(CHAT, json=Prompt().document())
    assert (response.status_code, response.headers["retry-after"]) == (429, "5")


async def test_a_rolling_restart(deploy, size, timed, report):
    service = deploy(nodes=3)
    service.service = edited_service(service, min_nodes=2)
    async with losing_nothing(service, report, streams=True) as more:
        for name in service.plan.nodes * size(2, 5):
            process = service.running[name]
            process.terminate()
            await until(lambda process=process: process.poll() is not None)
            assert process.returncode == 0
            service.kill(name)
            service.spawn(name)
            await until(lambda name=name: service.ready(name))
            # On a busy machine, 2 s may be too few answers to pay for the next restart.
            await (asyncio.sleep(2) if timed else more(10, name))
        await more(20)


async def test_the_relay_is_away(deploy, size, report):
    service = deploy(nodes=3, reruns=True)
    async with losing_nothing(service, report) as more:
        service.kill("relay")
        await asyncio.sleep(size(1, 4))
        service.spawn("relay")
        await until(lambda: service.ready("relay"))
        await more(20)
