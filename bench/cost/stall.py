"""How long a gateway keeps covered streams waiting while it checks the costliest requests."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import uvloop

from cost.load import Request, Server
from cost.measure import Row, require
from cost.model import MIB, Job
from cost.rig import Rig, gateway_of
from underseal_core.cover import TICK, Mode
from underseal_net.upstream.pool import Pool

STREAMS = 20


@dataclass(frozen=True)
class Repeating(Job):
    """A request whose messages are so many copies of one."""

    message: bytes = b""
    copies: int = 1

    @cached_property
    def body(self) -> bytes:
        messages = b'"messages":[' + (self.message + b",") * self.copies
        return Job().body.replace(b'"messages":[', messages)


@dataclass(frozen=True)
class Refused(Repeating):
    """One that the gateway must parse to find it too long."""

    def check(self, status: int, content: bytes) -> None:
        require(status == 413, f"the answer has status {status}, not 413")


def stall(rig: Rig) -> Iterator[Row]:
    text = b'{"role":"user","content":"%b"}'
    requests = {
        "30 MiB of prose": Job(up=rig.scaled(30 * MIB)),
        "30 MiB of escapes": Repeating(message=text % (b"\\u00eb" * rig.scaled(5 * MIB))),
        "160,000 messages": Refused(message=text % b"a", copies=rig.scaled(160_000)),
    }
    for name, job in requests.items():
        samples = (partial(_delay, gateway_of(each), job) for each in rig.services.values())
        delays = rig.medians(*samples, count=3, warm=False)
        for build, delay in zip(rig.services, delays, strict=True):
            work = f"gateway ({build}), a stream's delay behind {name}"
            yield Row(work, delay, "a tick", TICK, 1)


def _delay(gateway: Server, job: Job) -> float:
    streams = gateway.sealed(Job(events=1000, rate=10), STREAMS, mode=Mode.STREAM)
    return (
        uvloop.run(_longest_gap(gateway, streams, *gateway.sealed(job, 1, mode=Mode.HOLD))) - TICK
    )


async def _longest_gap(gateway: Server, streams: list[Request], costly: Request) -> float:
    pool = Pool(gateway.origin)
    arrivals: list[list[float]] = [[] for _ in streams]

    async def read(request: Request, times: list[float]) -> tuple[int, bytes]:
        fields, pieces = [("content-type", request.content_type)], []
        with await pool.request("POST", gateway.path, fields, request.body) as response:
            while piece := await response.read():
                times.append(time.monotonic())
                pieces.append(piece)
        return response.status, b"".join(pieces)

    async with asyncio.timeout(120), asyncio.TaskGroup() as group:
        readers = [group.create_task(read(*each)) for each in zip(streams, arrivals, strict=True)]
        while not all(arrivals):
            await asyncio.sleep(TICK)
        answer = await read(costly, [])
        await asyncio.sleep(2 * TICK)
        for reader in readers:
            reader.cancel()
    pool.close()
    ended = time.monotonic()  # A stream that was refused or cut shows as one long gap.
    costly.check(*answer)
    return max(b - a for times in arrivals for a, b in pairwise([*times, ended]))
