"""Plays the recorded answers through a real gateway and relay, to our client or a standard one."""

import asyncio
import json
import random
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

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


class Stream(NamedTuple):
    trace: Trace
    delays: list[float]  # For each token, from the model's write to the app's read.


class Model:
    """Writes one event at each beat of `rate`, once it has read the prompt."""

    def __init__(self, answers, rate):
        self._answers = {p.text: events for p, events in zip(PROMPTS, answers, strict=True)}
        self._rate = rate
        self.written = {}

    async def handle(self, request):
        text = (await request.json())["messages"][0]["content"]
        role, *tokens, finish, done = self._answers[text]
        read = json.loads(finish.removeprefix(b"data: "))["timings"]["prompt_n"]
        response = await begin_stream(request)
        first = time.monotonic() + read / PREFILL / self._rate
        written = self.written[text] = []
        for beat, event in enumerate(tokens):
            await asyncio.sleep(first + beat / self._rate - time.monotonic())
            written.append(time.monotonic())
            await response.write(event if beat else role + event)
        await response.write_eof(finish + done)
        return response

    def delays(self, text, read):
        """`read` has the time of every event, of which the first and last two hold no token."""
        return [at - sent for sent, at in zip(self.written[text], read[1:-2], strict=True)]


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


async def replay(sandbox, answers, client, *, rate, lanes, prompts=PROMPTS):
    """Returns a stream for each prompt. They go in a random order, whatever their topics."""
    model, calls = Model(answers, rate), {}
    waiting = iter(random.sample(prompts, len(prompts)))

    async def run(lane, ask):
        for prompt in waiting:
            await asyncio.sleep(random.uniform(0, 0.1))  # Or calls would start on a tick.
            began, read, answer = time.monotonic(), [], b""
            async for data in ask(chat(prompt.text, stream=True)):
                answer += data
                read += [time.monotonic()] * (answer.count(b"\n\n") - len(read))
            calls[prompt] = lane, began, time.monotonic(), model.delays(prompt.text, read)

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(server.serve(model.handle, sandbox.plan.listen("model")))
        asks = [await stack.enter_async_context(client(sandbox, u)) for u in sandbox.urls[:lanes]]
        await asyncio.gather(*(run(lane, ask) for lane, ask in enumerate(asks)))

    exchanges, streams = sandbox.take(), []
    for lane, began, ended, delays in map(calls.get, prompts):
        [exchange] = (
            each for each in exchanges if each.lane == lane and began < each.began < ended
        )
        streams.append(Stream(exchange.trace(), delays))
    return streams


@asynccontextmanager
async def our_client(sandbox, url):
    async def ask(document):
        async with client.stream("POST", CHAT, json=document) as response:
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

    async def ask(document):
        request, decoder = ohttp.ClientRequest(key, chunked=True), bhttp.ResponseDecoder()
        sealed = request.seal(padding.pad(message(document)), final=True)
        opener = request.response()
        with await pool.request("POST", "/node-1", fields, sealed) as response:
            while piece := await response.read():
                yield decoder.feed(opener.feed(piece))
        yield decoder.feed(opener.finish())
        decoder.finish()

    yield ask
    pool.close()
