"""The path as it is deployed: TLS on both hops, the images' OpenSSL, pauses and distance."""

import asyncio
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import httpx

import underseal
from cost import model
from cost.links import link
from cost.load import JSON, Request, Server
from cost.measure import Row, cpu
from cost.model import Job
from cost.rig import Rig
from cost.servers import plain
from support import wire
from support.containers import inputs
from support.deployment import Deployment
from support.service import edited_service
from underseal_core import cover
from underseal_core.ohttp import hpke
from underseal_net import server
from underseal_net.upstream.pool import Pool

ROUND_TRIP = 0.1
PAUSE = 3.0  # Between bursts, and between the requests of light traffic.
TARGET = 2.5


class Spent(NamedTuple):
    """CPU seconds for each request."""

    gateway: float
    relay: float


def deployed(rig: Rig) -> Iterator[Row]:
    with _service(rig) as service:
        yield from _cpu_rows(rig, service)
        yield _nginx_row(rig)
        yield from asyncio.run(_first_token_rows(rig, service))


@contextmanager
def _service(rig: Rig) -> Iterator[Deployment]:
    """Runs gateway and relay on this Python, with the C libraries of their images."""
    system = rig.folder()
    for deb in inputs.debs(inputs.ROOT / inputs.DEBIAN_LOCK, inputs.CACHE):
        if inputs.run("dpkg-deb", "--field", deb, "Package").strip() in inputs.NEWER:
            inputs.run("dpkg-deb", "--extract", deb, system)
    libraries = system / "usr/lib/x86_64-linux-gnu"
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    service = Deployment(
        rig.folder(),
        model.__name__,
        prefix=lambda name: loader if name in ("relay", "node-1") else [],
        backend=rig.model.origin,
        model_name=model.NAME,
    )
    del service.commands["model"]
    service.commands["relay"][:1] = sys.executable, "-m", "underseal_relay"
    with service:
        yield service


def _cpu_rows(rig: Rig, service: Deployment) -> Iterator[Row]:
    pids = [service.running[name].pid for name in ("node-1", "relay")]
    relay, tls = Server(pids[1], service.relay_url, "/node-1", service.tls()), service.tls()
    kept = Pool(relay.origin, tls=tls)

    async def spend(count: int, at_once: int, *, pause: float = 0, new: bool = False) -> Spent:
        requests = relay.sealed(Job(), count, kem=hpke.XWING, mode=cover.Mode.HOLD)
        pool, room = Pool(relay.origin, tls=tls) if new else kept, asyncio.Semaphore(at_once)

        async def ask(request: Request) -> tuple[int, bytes]:
            async with room:
                return await _send(pool, relay.path, request)

        await asyncio.sleep(0 if rig.quick else pause)
        before = list(map(cpu, pids))
        answers = await asyncio.gather(*map(ask, requests))
        spent = Spent(*((cpu(pid) - was) / count for pid, was in zip(pids, before, strict=True)))
        if new:
            pool.close()
        for request, answer in zip(requests, answers, strict=True):
            request.check(*answer)
        return spent

    async def after_a_reload() -> Spent:
        """The relay has one connection to the gateway, and the session that came with it."""
        await asyncio.to_thread(service.reload_relay)
        await spend(1, 1)
        return await spend(burst, burst)

    burst = rig.scaled(100)
    loads = {
        "warm": partial(spend, rig.scaled(1000), 32),
        "in turn": partial(spend, rig.scaled(100), 1),
        "100 at once that need new connections to the gateway": after_a_reload,
        "100 at once after a pause": partial(spend, burst, burst, pause=PAUSE),
        "100 at once after a pause, from new devices": partial(
            spend, burst, burst, pause=PAUSE, new=True
        ),
        "one request every 3 s": partial(spend, 1, 1, pause=PAUSE),
    }
    # The devices keep their connections, so that the rows show the relay's own hop.
    with patch("underseal_net.upstream.connection.IDLE_TIME", 60), asyncio.Runner() as runner:
        samples = (lambda load=load: runner.run(load()) for load in loads.values())
        warm, in_turn, *others = (
            Spent(*map(statistics.median, zip(*rounds, strict=True)))
            for rounds in rig.rounds(*samples, count=5)
        )
        kept.close()
    for work, spent in zip(list(loads)[2:], others, strict=True):
        for party, ours, theirs in zip(Spent._fields, spent, warm, strict=True):
            yield Row(f"{party} with TLS, {work}", ours, "warm", theirs, TARGET)
    for party, ours, theirs in zip(Spent._fields, others[-1], in_turn, strict=True):
        yield Row(f"{party} with TLS, one request every 3 s", ours, "warm, one at a time", theirs)


def _nginx_row(rig: Rig) -> Row:
    """Shows what a pause costs any server on this machine, which wakes with cold caches."""
    nginx = rig.nginx("/proxy")

    async def after_a_pause() -> float:
        (request,), pool = nginx.plain(Job(), 1), Pool(nginx.origin)
        await pool.reach()
        await asyncio.sleep(0 if rig.quick else PAUSE)
        before = cpu(nginx.pid)
        answer = await _send(pool, nginx.path, request)
        spent = cpu(nginx.pid) - before
        pool.close()
        request.check(*answer)
        return spent

    warm = plain(nginx, Job(), rig.scaled(4000), 32)
    with patch("underseal_net.upstream.pool.IDLE_TIME", 60):
        light, busy = rig.medians(lambda: asyncio.run(after_a_pause()), warm)
    return Row("nginx without TLS, one request every 3 s", light, "warm", busy)


async def _send(pool: Pool, path: str, request: Request) -> tuple[int, bytes]:
    fields = [("content-type", request.content_type)]
    response = await pool.request("POST", path, fields, request.body)
    return response.status, await response.read_all(1 << 20)


async def _first_token_rows(rig: Rig, service: Deployment) -> list[Row]:
    job, direct_tls, relay_tls = Job(events=5), wire.identity(), service.tls()
    distant = partial(link, bits=math.inf, round_trip=ROUND_TRIP)

    async def first_tokens(new_client: Callable[[], httpx.AsyncClient]) -> tuple[float, float]:
        """Times a new device's first prompt, from before its client is made, and its second."""
        os.environ["UNDERSEAL_STATE_DIR"] = str(rig.folder())
        began = time.monotonic()
        async with new_client() as client:
            cold = await _first_token(client, job) - began
            # An answer ends on a tick, so the next would always begin at one phase.
            await asyncio.sleep(random.uniform(0, cover.TICK))
            began = time.monotonic()
            return cold, await _first_token(client, job) - began

    async with (
        server.serve(model.handle, "127.0.0.1:0", direct_tls.server, drain_time=0) as direct,
        distant(direct.url) as (model_url, _),
        distant(service.relay_url) as (relay_url, _),
    ):
        file = edited_service(service, relay=relay_url)
        clients = (
            partial(underseal.AsyncClient, file, tls=relay_tls),
            partial(
                httpx.AsyncClient, base_url=model_url, verify=direct_tls.client, trust_env=False
            ),
        )
        with patch.dict(os.environ):
            rounds = [[await first_tokens(new) for new in clients] for _ in range(rig.scaled(11))]
    (cold, warm), (plain_cold, plain_warm) = (
        map(statistics.median, zip(*side, strict=True)) for side in zip(*rounds, strict=True)
    )
    work, peer = "first token over a round trip of 100 ms", "the model directly, plus a tick"
    return [
        Row(f"{work}, warm", warm, peer, plain_warm + cover.TICK, 1),
        Row(f"{work}, cold", cold, f"{peer} and a trip", plain_cold + cover.TICK + ROUND_TRIP, 1),
    ]


async def _first_token(client: httpx.AsyncClient, job: Job) -> float:
    """Returns when the answer's first bytes came."""
    headers, arrivals, content = {"content-type": JSON}, [], b""
    async with client.stream("POST", model.PATH, content=job.body, headers=headers) as response:
        async for piece in response.aiter_bytes():
            arrivals.append(time.monotonic())
            content += piece
    job.check(response.status_code, content)
    return arrivals[0]
