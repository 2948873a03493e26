"""Parties die under load. The test restarts them, as a supervisor would; clients get no help."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import pytest
from msgspec.structs import replace

from stress.load import Light, ask_sdk, outcome, sdk
from stress.model import UNTIL_RELEASED, Prompt
from stress.watch import model_state, ran, tell_model, until
from underseal._session import relay

pytestmark = pytest.mark.timeout(3600)

MAX_AGE = 40  # Of a cosignature, so that an outage of the log can outlast one.


class User:
    """Asks again and again, whatever happened last time."""

    def __init__(self, ask, stream, pieces):
        self.ended = []
        self._ask = ask
        self._prompt = partial(Prompt, stream, pieces, gap=0.05)

    async def run(self, stop):
        while not stop.is_set():
            self.ended.append(await outcome(self._ask(self._prompt())))
            if self.ended[-1] != "whole":
                await asyncio.sleep(0.2)


async def ask_plainly(light, prompt):
    await light.fetch_keys()
    await light.ask(prompt, covered=False)


@asynccontextmanager
async def under_load(service):
    """Gives the users of the SDK, and those of a standard client, who each keep to one node."""
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(sdk(service, hold=hold)) for hold in (0, 0, 1)]
        lights = [await stack.enter_async_context(Light(service, n)) for n in service.plan.nodes]
        kinds = [(stream, pieces) for stream in (True, False) for pieces in (1, 4, 9)]
        apps = [User(partial(ask_sdk, client), *kind) for client in clients for kind in kinds]
        plain = [User(partial(ask_plainly, light), *kind) for light in lights for kind in kinds]
        stop = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            for user in apps + plain:
                tasks.create_task(user.run(stop))
            await each_gets(apps + plain, "whole")
            yield apps, plain
            stop.set()


async def each_gets(users, ending=None):
    """Waits for two requests in a row that each user began from now on, and that ended so."""
    counts = {user: len(user.ended) for user in users}
    await until(
        lambda: all(
            len(user.ended) >= count + 3 and (not ending or user.ended[-2:] == [ending] * 2)
            for user, count in counts.items()
        )
    )


async def restart(service, name):
    service.spawn(name)
    await until(lambda: service.ready(name))


def tally(users):
    return Counter(ending for user in users for ending in user.ended)


async def survive_kills(service, victims, report):
    async with under_load(service) as (apps, plain):
        for name in victims:
            before = tally(apps + plain)
            service.kill(name)
            # The second node's turn also shows that clients have gone back to the first.
            await each_gets(apps, "whole" if name in service.plan.nodes else None)
            await restart(service, name)
            await each_gets(apps + plain, "whole")
            ended = tally(apps + plain) - before
            report(f"{name}: {dict(ended)}")
            assert ended.keys() > {"whole"}
    assert len(ran(service)) >= tally(apps + plain)["whole"]


async def test_killing_a_node_the_relay_or_the_model(deploy, size, report, monkeypatch):
    # The relay stays down until every app has given up on it.
    monkeypatch.setattr(relay, "OUTAGE", size(1, relay.OUTAGE))
    victims = ["node-1", "node-2", "relay", "model"] * size(1, 3)
    await survive_kills(deploy(nodes=2, reruns=True), victims, report)


async def test_killing_a_remote_backend(deploy, size, report):
    service = deploy(nodes=2, remote_backend=True, reruns=True)
    await survive_kills(service, ["backend"] * size(1, 3), report)


async def test_killing_the_log_server_or_a_witness(deploy, size, report):
    service = deploy(nodes=2, witness=True, max_age=MAX_AGE)

    def extend(manifest):
        (release,) = manifest.releases
        return replace(manifest, releases=(replace(release, expires=release.expires + 1),))

    async def stapled_by_all(manifest):
        for node in service.plan.nodes:
            async with Light(service, node) as light:
                entry = (await light.evidence()).log.manifest
            if entry != manifest.encode()[0]:
                return False
        return True

    async with under_load(service) as (apps, plain):
        for victims in size([["log", "witness"]], [["log"], ["witness"]]):
            before = tally(apps + plain)
            for name in victims:
                service.kill(name)
            # Only a live log server and a live witness can put this in force.
            manifest = await asyncio.to_thread(service.publisher.append, extend)
            # The long form waits until the last cosignature is stale, and clients refuse.
            await each_gets(apps, size(None, "VerificationError"))
            assert not await stapled_by_all(manifest)
            for name in reversed(victims):
                await restart(service, name)
            await until(partial(stapled_by_all, manifest), 0.5)
            await each_gets(apps + plain, "whole")
            report(f"{' and '.join(victims)}: {dict(tally(apps + plain) - before)}")


@pytest.mark.parametrize("name", ["node-1", "relay"])
async def test_sigterm_lets_answers_finish(deploy, report, name):
    service, count = deploy(), 40
    process = service.running[name]

    async def model_has(answers):
        return (await model_state(service))["active"] == answers

    async with Light(service) as light, asyncio.TaskGroup() as tasks:
        for number in range(count):
            prompt = Prompt(stream=number % 4 < 2, pieces=UNTIL_RELEASED, gap=0.1)
            tasks.create_task(light.ask(prompt, covered=number % 2))
            if number % 10 == 9:
                await until(partial(model_has, number + 1))
        process.terminate()
        await until(lambda: b"draining" in service.output(name))
        assert await outcome(light.ask(Prompt(), covered=True)) != "whole"
        assert await model_has(count)
        await tell_model(service, "release")
    await until(lambda: process.poll() is not None)
    report(f"{count} whole; exit status {process.returncode}")
    assert process.returncode == 0
    assert len(ran(service)) == count
