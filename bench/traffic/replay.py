"""Plays the recorded answers through a real gateway and relay, to our client or a standard one."""

import asyncio
import random
import re
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from aiohttp import web

import underseal
from support.service import CHAT, Standard, begin_stream, chat, edited_service, message
from underseal_core import bhttp
from underseal_core.cover import padding
from underseal_core.ohttp import exchange as ohttp
from underseal_core.ohttp import media
from underseal_net import server
from underseal_net.upstream.pool import Pool
from underseal_sandbox.plan import SandboxOptions
from underseal_sandbox.prepare import prepared
from underseal_sandbox.processes import Processes

from .observer import Trace, observing
from .prompts import PROMPTS

PREFILL = 10  # The model reads a prompt this many times faster than it writes.
FIRST_SEED = 100_000  # A request's seed tells the model which call it is.


class Stream(NamedTuple):
    trace: Trace
    delays: list[float]  # For each token, from the model's write to the app's read.


class Model:
    """Writes each event after its recorded gap, scaled so that all answers average `rate`."""

    def __init__(self, answers, rate):
        self._answers = answers
        self._rate = rate
        gaps = sum(len(set(answer.times)) - 1 for answer in answers)
        self._scale = gaps / rate / sum(answer.times[-1] - answer.times[0] for answer in answers)
        self.written = {}

    async def handle(self, request):
        if request.method == "GET":
            return web.Response()
        number = (await request.json())["seed"] - FIRST_SEED
        events, times = self._answers[number % len(self._answers)]
        read = int(re.search(rb'"(?:prompt_n|input_tokens)":(\d+)', b"".join(events[-2:]))[1])
        response = await begin_stream(request)
        first = time.monotonic() + read / PREFILL / self._rate
        written = self.written[number] = []
        for event, at in zip(events, times, strict=True):
            if (wait := first + (at - times[0]) * self._scale - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            written.append(time.monotonic())
            # Recording was slower, so its clock moved on more often.
            await response.write(re.sub(rb'"created":\d+', b'"created":%d' % time.time(), event))
        await response.write_eof()
        return response

    def delays(self, number, read):
        """`read` has the time of every event, of which the last four may hold no token."""
        return [at - sent for sent, at in zip(self.written[number], read, strict=True)][:-4]


def _request(number):
    prompt, more = PROMPTS[number % len(PROMPTS)], {"stream": True, "seed": FIRST_SEED + number}
    if prompt.kind == "responses":
        return "/v1/responses", {"model": chat()["model"], "input": prompt.text, **more}
    return CHAT, chat(prompt.text, **more)


@contextmanager
def service(lanes):
    with (
        tempfile.TemporaryDirectory() as folder,
        prepared(Path(folder), SandboxOptions()) as plan,
        Processes(plan) as processes,
        observing(plan, lanes) as (urls, take),
    ):
        processes.kill("model")
        path = plan.path("publisher/service.toml")
        yield SimpleNamespace(plan=plan, service=path, urls=urls, take=take)


async def replay(sandbox, answers, client, *, rate, lanes, times):
    """Returns a stream for each prompt, so many times over. They go in a random order."""
    model, calls, count = Model(answers, rate), {}, times * len(answers)
    waiting = iter(random.sample(range(count), count))

    async def run(lane, ask):
        for number in waiting:
            await asyncio.sleep(random.uniform(0, 0.1))  # Or calls would start on a tick.
            began, read, rest = time.monotonic(), [], b""
            async for data in ask(*_request(number)):
                *events, rest = (rest + data).split(b"\n\n")
                read += [time.monotonic()] * len(events)
            calls[number] = lane, began, time.monotonic(), model.delays(number, read)

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(server.serve(model.handle, sandbox.plan.listen("model")))
        asks = [await stack.enter_async_context(client(sandbox, u)) for u in sandbox.urls[:lanes]]
        await asyncio.gather(*(run(lane, ask) for lane, ask in enumerate(asks)))

    exchanges, streams = sandbox.take(), []
    for lane, began, ended, delays in map(calls.get, range(count)):
        [exchange] = (
            each for each in exchanges if each.lane == lane and began < each.began < ended
        )
        streams.append(Stream(exchange.trace(), delays))
    return streams


@asynccontextmanager
async def our_client(sandbox, url):
    async def ask(path, document):
        async with client.stream("POST", path, json=document) as response:
            async for data in response.raise_for_status().aiter_bytes():
                yield data

    async with underseal.AsyncClient(edited_service(sandbox, relay=url)) as client:
        await client.verify()
        yield ask


@asynccontextmanager
async def standard_client(sandbox, url):
    """Chunked Oblivious HTTP that pads its requests, and asks for no cover."""
    pool, key = Pool(url), Standard(sandbox).key()
    fields = [("content-type", media.CHUNKED_REQUEST)]

    async def ask(path, document):
        request, decoder = ohttp.ClientRequest(key, chunked=True), bhttp.ResponseDecoder()
        sealed = request.seal(padding.pad(message(document, path=path)), final=True)
        opener = request.response()
        with await pool.request("POST", "/node-1", fields, sealed) as response:
            while piece := await response.read():
                yield decoder.feed(opener.feed(piece))
        yield decoder.feed(opener.finish())
        decoder.finish()

    yield ask
    pool.close()
