"""The publisher withdraws a release or a node, and nobody tells the apps that are running."""

import asyncio
import time

import pytest

import underseal
from stress.load import ask_sdk, sdk
from stress.model import Prompt
from stress.watch import PATIENCE, ran
from support.deployment import BIN

pytestmark = pytest.mark.timeout(3600)

PROMISED = 30  # Seconds.


async def publish(service, *words):
    command = [BIN / "underseal-publisher", *words, "--dir", "publisher"]
    process = await asyncio.create_subprocess_exec(
        *command, cwd=service.folder, env=service.environment
    )
    assert await process.wait() == 0


@pytest.mark.parametrize(
    ("command", "check"), [("revoke sandbox", "release"), ("node remove node-1 --force", "node")]
)
async def test_a_running_app_stops(deploy, timed, report, command, check):
    service, whole = deploy(), []

    async def ask():
        await ask_sdk(client, prompt := Prompt())
        whole.append(prompt.name)

    async def until_refused():
        async with asyncio.timeout(PATIENCE):
            while True:
                await ask()
                await asyncio.sleep(0.1)

    async with sdk(service) as client:
        await ask()
        await publish(service, *command.split())
        began = time.monotonic()
        for asking in (until_refused, ask):
            with pytest.raises(underseal.VerificationError) as caught:
                await asking()
            assert caught.value.check == check
        took = time.monotonic() - began
    report(f"stopped after {took:.1f} s")
    assert list(ran(service)) == whole  # No refused prompt reached the model.
    assert took < PROMISED or not timed


async def test_a_running_app_leaves_a_removed_node_and_loses_nothing(deploy, timed, report):
    service = deploy(nodes=3)
    async with sdk(service) as client, asyncio.timeout(PATIENCE):
        while await ask_sdk(client, Prompt()) != "node-2":
            pass
        await publish(service, "node", "remove", "node-2")
        began = last = time.monotonic()
        others = 0
        while others < 60:  # Chance alone does that once in 10^10 tries.
            others += 1
            if await ask_sdk(client, Prompt()) == "node-2":
                others, last = 0, time.monotonic()
    report(f"its last answer came after {last - began:.1f} s")
    assert last - began < PROMISED or not timed
