"""What an app pays: sealing alone, whole requests, and a real model's speed."""

import asyncio
import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from functools import partial

import httpx

import underseal
from cost import model
from cost.load import JSON
from cost.measure import Row, own_cpu, require
from cost.model import KIB, Job
from cost.rig import PEER, Rig, service_file
from cost.servers import LARGE, SMALL
from support import llama
from underseal_core import cover
from underseal_core.ohttp import hpke
from underseal_core.ohttp.exchange import ClientRequest, ClientResponse, ServerRequest
from underseal_core.ohttp.keyconfig import GatewayKey

_HEADERS = {"content-type": JSON}


def seal(rig: Rig) -> Iterator[Row]:
    for name, kem, count in (("X25519", hpke.X25519, 500), ("X-Wing", hpke.XWING, 100)):
        command, pipe = [*PEER, "client", str(kem)], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as node:
            ours, peer = rig.medians(
                partial(_seal_and_open, GatewayKey.generate(1, kem), rig.scaled(count)),
                partial(_ask, node, rig.scaled(count)),
            )
        yield Row(f"client, seal and open 1 KiB, {name}", ours, "ohttp-ts", peer, 1 / 8)


def _ask(node: subprocess.Popen[str], count: int) -> float:
    assert node.stdin is not None
    assert node.stdout is not None
    print(count, file=node.stdin, flush=True)
    return float(node.stdout.readline())


def _seal_and_open(key: GatewayKey, count: int) -> float:
    message, requests, echoes = b"x" * KIB, [], []
    answers: list[tuple[bytes, ClientResponse]] = []

    def send() -> None:
        request = ClientRequest(key.config, chunked=False)
        requests.append((request.seal(message, final=True), request.response()))

    def receive() -> None:
        answer, opener = answers.pop()
        echoes.append(opener.feed(answer) + opener.finish())

    sealing = own_cpu(send, count)
    for sealed, opener in requests:
        server = ServerRequest({1: key}, chunked=False, limit=len(sealed))
        echo = server.feed(sealed) + server.finish()
        answers.append((server.response().seal(echo, final=True), opener))
    opening = own_cpu(receive, count)
    require(echoes == [message] * count, "a wrong echo")
    return sealing + opening


def sdk(rig: Rig) -> Iterator[Row]:
    path, direct = service_file(rig.service), rig.model.origin
    with (
        underseal.Client(path) as sealed,
        httpx.Client(base_url=direct, trust_env=False) as bare,
        asyncio.Runner() as runner,
    ):
        suspending = (
            underseal.AsyncClient(path),
            httpx.AsyncClient(base_url=direct, trust_env=False),
        )
        for name, job, count, target in [
            ("1 KiB each way", SMALL, 200, 2),
            ("an event at 100 a second", Job(events=rig.scaled(100)), 1, 2),
            *((name, job, 10, 4 if job.up > KIB else None) for name, job in LARGE.items()),
        ]:
            count = min(count, rig.scaled(count))
            figures = rig.medians(
                *(partial(_blocking, client, job, count) for client in (sealed, bare)),
                *(partial(_suspending, runner, client, job, count) for client in suspending),
                count=3 if job.events else 5,
                warm=not job.events,
            )
            ours, plain, ours_async, plain_async = (cost / (job.events or 1) for cost in figures)
            yield Row(f"`Client`, {name}", ours, "httpx", plain, target)
            yield Row(f"`AsyncClient`, {name}", ours_async, "httpx", plain_async, target)
        for client in suspending:
            runner.run(client.aclose())


def _blocking(client: httpx.Client, job: Job, count: int) -> float:
    answers = []

    def post() -> None:
        with client.stream("POST", model.PATH, content=job.body, headers=_HEADERS) as response:
            answers.append((response.status_code, list(response.iter_bytes())))

    return _checked(own_cpu(post, count), job, answers)


def _suspending(runner: asyncio.Runner, client: httpx.AsyncClient, job: Job, count: int) -> float:
    answers = []

    async def post_all() -> None:
        for _ in range(count):
            async with client.stream("POST", model.PATH, content=job.body, headers=_HEADERS) as r:
                answers.append((r.status_code, [piece async for piece in r.aiter_bytes()]))

    return _checked(own_cpu(lambda: runner.run(post_all())) / count, job, answers)


def _checked(cost: float, job: Job, answers: list[tuple[int, list[bytes]]]) -> float:
    for status, pieces in answers:
        job.check(status, b"".join(pieces))
    return cost


def real_model(rig: Rig) -> Iterator[Row]:
    """By the wall clock, at the app."""
    with (
        llama.serve() as origin,
        rig.new_service(backend=origin, model=llama.MODEL) as service,
        underseal.Client(service_file(service)) as sealed,
        httpx.Client(base_url=origin, trust_env=False, timeout=120) as direct,
    ):
        sealed.verify()

        def arrivals(tokens: int, rounds: int) -> list[list[list[float]]]:
            samples = (partial(_arrivals, client, tokens) for client in (sealed, direct))
            return rig.rounds(*samples, count=rounds, warm=False)

        firsts = arrivals(2, 11)
        ours, theirs = (
            statistics.median((len(times) - 1) / (times[-1] - times[0]) for times in rounds)
            for rounds in arrivals(16 if rig.quick else 200, 3)
        )
        yield Row("llama.cpp, tokens", ours, "direct", theirs, at_least=0.98, unit="a second")
        ours, theirs = (statistics.median(times[0] for times in rounds) for rounds in firsts)
        yield Row("llama.cpp, first token", ours, "direct plus a tick", theirs + cover.TICK, 1)


def _arrivals(client: httpx.Client, tokens: int) -> list[float]:
    """The seconds from asking until each token."""
    messages = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
    asked = {"model": llama.MODEL, "messages": messages, "max_tokens": tokens, "temperature": 0}
    began, times = time.monotonic(), []
    with client.stream("POST", model.PATH, json=asked | {"stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                choices = json.loads(line.removeprefix("data: "))["choices"]
                if choices and choices[0]["delta"].get("content"):
                    times.append(time.monotonic() - began)
    require(len(times) == tokens, f"{len(times)} tokens of {tokens} came")
    return times
