"""What cover costs in bytes, and in time on a slow link."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx

import underseal
from cost import model
from cost.load import JSON
from cost.measure import Row
from cost.model import Job
from cost.rig import Rig, service_file
from support.service import edited_service

ROUND_TRIP = 0.15
SEGMENT = 1400
HEADERS = 74  # Of IP, TCP and a TLS record, in each segment.


class Wire:
    """One direction of a link. All connections share its queue, which has no limit."""

    def __init__(self, bits: float, delay: float) -> None:
        self.carried = 0
        self._bits = bits
        self._delay = delay
        self._free = 0.0

    async def carry(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                sink.write(item[1])
            sink.close()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(deliver())
            with suppress(ConnectionError):
                while segment := await source.read(SEGMENT):
                    self.carried += len(segment)
                    sending = 8 * (len(segment) + HEADERS) / self._bits
                    self._free = max(self._free, time.monotonic()) + sending
                    queue.put_nowait((self._free + self._delay, segment))
            queue.put_nowait((0, b""))


@asynccontextmanager
async def link(
    origin: str, bits: float, round_trip: float = ROUND_TRIP
) -> AsyncIterator[tuple[str, Wire]]:
    """Gives an origin that leads to `origin` at `bits` a second, and its downward wire."""
    up, down, far = Wire(bits, round_trip / 2), Wire(bits, round_trip / 2), urlsplit(origin)

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(far.hostname, far.port)
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(round_trip)  # TCP's own handshake.
            await asyncio.gather(up.carry(reader, far_writer), down.carry(far_reader, writer))

    listener = await asyncio.start_server(join, "127.0.0.1", 0)
    try:
        yield f"{far.scheme}://127.0.0.1:{listener.sockets[0].getsockname()[1]}", down
    finally:
        listener.close()


class Case(NamedTuple):
    name: str
    job: Job
    bits: float = math.inf  # With no limit, the row is about bytes.
    at_most: float = 1.1
    calls: int = 1


class Taken(NamedTuple):
    seconds: float
    kilobytes: float


def links(rig: Rig) -> Iterator[Row]:
    def stream(seconds: int, rate: int) -> Job:
        return Job(events=rig.scaled(seconds * rate), rate=rate)

    def call(seconds: int) -> Job:
        return Job(wait=rig.scaled(1000 * seconds))

    cases = [
        Case("bytes of a 10 s stream at 20 events a second", stream(10, 20)),
        Case("bytes of a 10 s stream at 200 events a second", stream(10, 200), at_most=0.5),
        Case("bytes of an unstreamed call of 20 s", call(20), at_most=1),
        Case("100 kbit/s: a 30 s stream at 20 events a second", stream(30, 20), 100e3),
        Case("100 kbit/s: an unstreamed call of 60 s", call(60), 100e3),
        Case("256 kbit/s: four unstreamed calls of 20 s at once", call(20), 256e3, calls=4),
        Case("256 kbit/s: four 20 s streams at once", stream(20, 20), 256e3, calls=4),
        Case("256 kbit/s: a 12 s stream at 130 events a second", stream(12, 130), 256e3),
    ]
    sandbox = SimpleNamespace(plan=rig.service.plan, service=service_file(rig.service))

    async def covered(case: Case) -> Taken:
        async with (
            link(sandbox.plan.url("relay"), case.bits) as (origin, down),
            underseal.AsyncClient(edited_service(sandbox, relay=origin)) as client,
        ):
            await client.verify()
            return await _take(client, case, down)

    async def plain(case: Case) -> Taken:
        async with (
            link(rig.model.origin, case.bits) as (origin, down),
            httpx.AsyncClient(base_url=origin, trust_env=False, timeout=600) as client,
        ):
            return await _take(client, case, down)

    async def side_by_side() -> list[Taken]:
        return await asyncio.gather(*(way(case) for case in cases for way in (covered, plain)))

    taken = asyncio.run(side_by_side())
    for case, ours, theirs in zip(cases, taken[::2], taken[1::2], strict=True):
        if case.bits < math.inf:
            yield Row(case.name, ours.seconds, "plain", theirs.seconds, case.at_most)
        else:
            peer, more = ("plain", 0) if case.job.events else ("plain plus 10 KB", 10)
            allowed = theirs.kilobytes + more
            yield Row(case.name, ours.kilobytes, peer, allowed, case.at_most, unit="KB")


async def _take(client: httpx.AsyncClient, case: Case, down: Wire) -> Taken:
    began, before, headers = time.monotonic(), down.carried, {"content-type": JSON}
    posts = (
        client.post(model.PATH, content=case.job.body, headers=headers) for _ in range(case.calls)
    )
    for answer in await asyncio.gather(*posts):
        case.job.check(answer.status_code, answer.content)
    return Taken(time.monotonic() - began, (down.carried - before) / 1000)
