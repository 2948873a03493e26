"""A curious relay: the real one, in a process of its own, noting all that the gateway sends it.

Each lane is a relay for one call at a time, which is how a trace finds its prompt. A real relay
has the client's address for that.
"""

import asyncio
import multiprocessing
import time
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import h11
import uvloop

from underseal_core.protocol import challenge
from underseal_core.protocol.constants import GATEWAY_PATH
from underseal_relay import relay
from underseal_relay.config import RelayConfig
from underseal_sandbox.cli.recording import chunk_sizes


class Trace(NamedTuple):
    request: int  # Its sealed size.
    times: list[float]  # Of each of the gateway's writes, in seconds from the request.
    writes: list[int]  # Their sizes. HTTP's chunked coding shows them however they arrive.
    chunks: list[int]  # The size of each sealed chunk but the final one.


class Exchange(NamedTuple):
    lane: int
    began: float
    request: bytearray
    pieces: list[tuple[float, bytes]]

    @property
    def sealed_request(self):
        return self.request.partition(b"\r\n\r\n")[2]

    def trace(self):
        http = h11.Connection(h11.CLIENT)
        http.send(h11.Request(method="POST", target="/", headers=[("host", "gateway")]))
        times, writes, body, noted = [], [], bytearray(), 0
        for at, piece in self.pieces:
            http.receive_data(piece)
            while (event := http.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                if isinstance(event, h11.Data):
                    body += event.data
                    if event.chunk_end:
                        times.append(at - self.began)
                        writes.append(len(body) - noted)
                        noted = len(body)
        return Trace(len(self.sealed_request), times, writes, chunk_sizes(bytes(body)))


@contextmanager
def observing(plan, lanes):
    """Gives each lane's address, and a function that takes the prompts' exchanges so far."""
    processes = multiprocessing.get_context("spawn")
    near, far = processes.Pipe()
    process = processes.Process(target=_main, args=(plan.ports["node-1"], lanes, far))
    process.start()
    far.close()

    def take():
        near.send(None)
        return [each for each in near.recv() if each.sealed_request[0] != challenge.KEY_ID]

    try:
        yield near.recv(), take
    finally:
        process.kill()
        process.join()


def _main(*arguments):
    uvloop.run(_observe(*arguments))


async def _observe(gateway_port, lanes, pipe):
    exchanges, urls = [], []
    async with AsyncExitStack() as stack:
        for lane in range(lanes):
            join = partial(_join, gateway_port, lane, exchanges)
            tap = await stack.enter_async_context(await asyncio.start_server(join, "127.0.0.1", 0))
            url = f"http://127.0.0.1:{tap.sockets[0].getsockname()[1]}{GATEWAY_PATH}"
            config = RelayConfig(1, {"node-1": url}, "127.0.0.1:0")
            urls.append((await stack.enter_async_context(relay.running(config))).url)
        pipe.send(urls)
        while True:
            await asyncio.to_thread(pipe.recv)
            pipe.send(exchanges)
            exchanges.clear()


async def _join(gateway_port, lane, exchanges, from_relay, to_relay):
    from_gateway, to_gateway = await asyncio.open_connection("127.0.0.1", gateway_port)
    current = None

    def asked(piece):
        nonlocal current
        if current is None or current.pieces:
            exchanges.append(current := Exchange(lane, time.monotonic(), bytearray(), []))
        current.request.extend(piece)

    await asyncio.gather(
        _copy(from_relay, to_gateway, asked),
        _copy(from_gateway, to_relay, lambda got: current.pieces.append((time.monotonic(), got))),
    )


async def _copy(source, sink, note):
    with suppress(ConnectionError):
        while (piece := await source.read(1 << 20)) and not sink.is_closing():
            note(piece)
            sink.write(piece)
    sink.close()
