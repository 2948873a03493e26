"""Clients that hold on to what they can, beside honest ones."""

import asyncio
import os
from contextlib import ExitStack, suppress

import pytest

from stress.load import Light, a_few_at_once, honest_requests
from stress.model import UNTIL_RELEASED, Prompt
from stress.watch import cpu_seconds, model_state, peaks, relay_metric, until
from underseal_core.ohttp import media
from underseal_core.protocol import challenge

pytestmark = pytest.mark.timeout(3600)

MEMORY = 400  # MiB.


async def test_slow_senders(deploy, size, report):
    # With few files the servers take few requests. Two cores could not fill all 4,096 places
    # before the first senders timed out.
    slots, files = size((96, 320), (1536, 4160))
    service = deploy(prefix=lambda _: ["prlimit", f"--nofile={files}"])
    crowd, tls = slots + slots // 8, service.tls()
    relay = service.relay_host, service.plan.ports["relay"]
    async with Light(service) as light:
        sealed = light.seal(Prompt(padding=100_000), covered=True)[0]
    head = f"POST /node-1 HTTP/1.1\r\nHost: x\r\nContent-Type: {media.CHUNKED_REQUEST}\r\n"
    start = f"{head}Content-Length: {len(sealed)}\r\n\r\n".encode() + sealed[:2000]

    with ExitStack() as stack:

        async def hold(text, tls):
            with suppress(ConnectionError):  # Some are let go as they arrive.
                loop = asyncio.get_running_loop()
                transport, _ = await loop.create_connection(asyncio.Protocol, *relay, ssl=tls)
                stack.callback(transport.abort)
                transport.write(text)

        async def full():
            # Those that timed out, or came too early to take another's place, are made up for.
            missing = slots - int(await relay_metric(service, "requests_in_flight"))
            await a_few_at_once(hold(start, tls) for _ in range(missing))
            return missing <= 0

        await a_few_at_once(hold(start, tls) for _ in range(crowd))  # Part of a body.
        await a_few_at_once(hold(b"\x16\x03\x01", None) for _ in range(crowd))  # Of a handshake.
        for _ in range(size(3, 10)):
            await until(full)
            await asyncio.sleep(1)  # The grace that every sender gets.
            await honest_requests(service, 1)
    report(f"{crowd:,} bodies and {crowd:,} handshakes; peak MiB {peaks(service)}")


async def test_large_unfinished_uploads(deploy, report):
    service, transports = deploy(), []
    relay = service.relay_host, service.plan.ports["relay"]
    head = f"POST /node-1 HTTP/1.1\r\nHost: x\r\nContent-Type: {media.CHUNKED_REQUEST}\r\n"
    async with Light(service) as light:
        with ExitStack() as stack:
            for _ in range(4):  # Together they leave less than 1 MiB of the budget.
                sealed = light.seal(Prompt(padding=33 << 20), covered=True)[0]
                loop, tls = asyncio.get_running_loop(), service.tls()
                transport, _ = await loop.create_connection(asyncio.Protocol, *relay, ssl=tls)
                stack.callback(transport.abort)
                transport.write(f"{head}Content-Length: {len(sealed)}\r\n\r\n".encode())
                transport.write(sealed[: 32 << 20])
                transports.append(transport)
            await until(lambda: not any(each.get_write_buffer_size() for each in transports))
            await asyncio.sleep(2)  # For what the relay and the kernel still hold.
            for padding in (1_500_000, 32 << 20):
                await light.ask(Prompt(stream=False, padding=padding), covered=True)
    report(f"prompts of 1.5 MB and 32 MiB pass; peak MiB {peaks(service)}")


async def test_slow_readers(deploy, size, report):
    service, crowd = deploy(), size(40, 400)
    counts = []

    async def model_waits():
        counts.append((await model_state(service))["pieces"])
        return counts[-3:] == counts[-1:] * 3

    async with Light(service) as light:
        endless = {"pieces": UNTIL_RELEASED, "width": 16_000}
        answers = []
        for number in range(crowd):
            answers.append(await light.begin(Prompt(**endless), covered=number % 2))
        # Its answers have no end, so only the readers can bring the model to a halt.
        await until(model_waits, 0.5)
        active = (await model_state(service))["active"]
        await honest_requests(service, size(3, 10))
        report(f"{crowd:,} that read nothing, {active:,} kept; peak MiB {peaks(service)}")
        for answer in answers:
            answer.close()

    async def model_stopped():
        return not (await model_state(service))["active"]

    await until(model_stopped)
    assert max(peaks(service).values()) < MEMORY


async def test_a_challenge_flood(deploy, size, report):
    # At a quote for each challenge, the last of them would wait for minutes.
    service, crowd = deploy(environment={"QUOTE_SECONDS": "0.5"}), size(200, 1000)
    sealed = challenge.seal(os.urandom(challenge.NONCE_SIZE), 0)[0]
    answered, stop = 0, asyncio.Event()

    async def ask():
        nonlocal answered
        await (await light.post(sealed, chunked=False)).read_all(1 << 22)
        answered += 1

    async def flood():
        while not stop.is_set():
            await ask()

    async with Light(service) as light, asyncio.TaskGroup() as tasks:
        before = cpu_seconds(service, "node-1")
        for _ in range(crowd // 100):  # In waves, so that it is no flood of handshakes.
            for _ in range(100):
                tasks.create_task(flood())
            await until(lambda goal=answered + 100: answered >= goal)
        cost = 1000 * (cpu_seconds(service, "node-1") - before) / answered
        report(f"{crowd:,} at once, at {cost:.1f} ms of the gateway's CPU each")
        await honest_requests(service, size(3, 10))
        stop.set()
    report(f"{answered:,} answered; peak MiB {peaks(service)}")
    assert max(peaks(service).values()) < MEMORY
