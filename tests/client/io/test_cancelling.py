"""A cancellation, wherever it lands, closes the socket and so stops the model."""

import asyncio
import gc
import itertools
import os
import ssl
import time
import types
from contextlib import asynccontextmanager, suppress
from unittest import mock

import anyio
import pytest
import trustme

import underseal
from support.service import CHAT, begin_stream, chat, event, scripted_model, wait_until
from underseal._io.connection import Connection, Request
from underseal._io.runtime import Suspending

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n"


@pytest.fixture(autouse=True)
def no_collector():
    """It would close what the client forgot."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


@types.coroutine
def watched(coroutine, suspended):
    """Runs a coroutine, and calls `suspended` each time that it waits."""
    step, value = coroutine.send, None
    while True:
        try:
            waits_for = step(value)
        except StopIteration:
            return
        suspended()
        try:
            step, value = coroutine.send, (yield waits_for)
        except BaseException as error:
            step, value = coroutine.throw, error


async def cancelled_at(point, how, coroutine):
    """Returns whether the coroutine got as far as its wait number `point`."""
    waits, scope, loop = itertools.count(), anyio.CancelScope(), asyncio.get_running_loop()
    reached = False

    def cancel():
        nonlocal reached
        reached |= not task.done()
        (scope if how == "scope" else task).cancel()

    def after(turns):
        """Of the loop. So it can come together with whatever ends a wait."""
        loop.call_soon(*((after, turns - 1) if turns else (cancel,)))

    def suspended():
        number = next(waits)
        if how == "between turns":
            if number == 0:
                after(point)
        elif number == point or (how == "again and again" and number > point):
            cancel()

    async def run():
        with scope:
            await watched(coroutine, suspended)
            assert how == "scope" or not reached, f"the cancellation at wait {point} was lost"

    task = asyncio.create_task(run())
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return reached


@asynccontextmanager
async def peer(tls):
    """Answers /whole wholly, and anything else without end."""

    async def answer(reader, writer):
        answering.add(writer)
        with suppress(OSError, EOFError):
            while True:
                whole = b"/whole" in await reader.readuntil(b"\r\n\r\n")
                writer.write(HEAD + b"0\r\n\r\n" * whole)
        writer.transport.abort()

    answering = set()
    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server:
        yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}", answering


@pytest.fixture(scope="module")
def contexts():
    authority = trustme.CA()
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return server, client


def open_files():
    return len(os.listdir("/dev/fd"))  # noqa: PTH208


async def fetch(runtime, url):
    deadline = time.monotonic() + 60
    reply = await runtime.send(Request(url), deadline)
    try:
        assert await reply.read(deadline) == b"hi"
        if url.endswith("/whole"):
            assert await reply.read(deadline) == b""
    finally:
        await reply.close()


@pytest.mark.parametrize("how", ["once", "between turns", "again and again", "scope"])
async def test_no_socket_outlasts_a_cancellation_at_any_wait(contexts, how):
    async def three_exchanges():
        for path in ("/whole", "/endless", "/endless"):  # The second reuses a connection.
            await fetch(runtime, url + path)

    async with peer(contexts[0]) as (url, _):
        before = open_files()
        for point in itertools.count():
            runtime = Suspending(ssl_context=contexts[1])
            if not await cancelled_at(point, how, three_exchanges()):
                break
            await fetch(runtime, url + "/endless")  # It takes the idle connection, if there is one.
            await until(lambda: open_files() <= before)
    assert point > 10


@pytest.mark.parametrize("how", ["once", "scope"])
async def test_a_cancelled_closing_still_closes_every_connection(contexts, how):
    async with peer(contexts[0]) as (url, _):
        before, runtime = open_files(), Suspending(ssl_context=contexts[1])
        await asyncio.gather(*(fetch(runtime, url + "/whole") for _ in range(3)))
        assert await cancelled_at(0, how, runtime.close())
        await until(lambda: open_files() <= before)


async def test_a_connection_is_used_again_after_a_whole_answer(contexts):
    async with peer(contexts[0]) as (url, connections):
        runtime = Suspending(ssl_context=contexts[1])
        for _ in range(3):
            await fetch(runtime, url + "/whole")
        await runtime.close()
    assert len(connections) == 1


class Endless:
    running = 0

    async def __call__(self, request):
        self.running += 1
        try:
            await (await begin_stream(request)).write(event("one"))
            await asyncio.Future()
        finally:
            self.running -= 1


async def test_the_model_stops_and_the_client_lives_on_after_a_cancellation_at_any_wait(shared):
    async def first_token():
        async with client.stream("POST", CHAT, json=chat(stream=True)) as response:
            assert await anext(response.aiter_raw()) == event("one")

    model = Endless()
    with scripted_model(shared, model):
        async with underseal.AsyncClient(shared.service) as client:
            for point in itertools.count():  # The first rounds end inside the node's challenge.
                if not await cancelled_at(point, "again and again", first_token()):
                    break
                await until(lambda: not model.running)
            for point in range(4):  # Now inside the closing.
                request = client.build_request("POST", CHAT, json=chat(stream=True))
                response = await client.send(request, stream=True)
                await cancelled_at(point, "once", response.aclose())
                await until(lambda: not model.running)


def test_the_model_stops_when_ctrl_c_meets_the_closing(shared):
    model = Endless()
    with scripted_model(shared, model), underseal.Client(shared.service) as client:
        request = client.build_request("POST", CHAT, json=chat(stream=True))
        response = client.send(request, stream=True)
        with (
            mock.patch.object(Connection, "renew", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            response.close()
        wait_until(lambda: not model.running)
