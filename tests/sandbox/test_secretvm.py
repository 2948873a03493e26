import asyncio
from contextlib import aclosing

import pytest
from aiohttp import web

from support.backends import ANY_PORT, factory, machine
from support.backends import rig as rig
from underseal_core.errors import NetworkError
from underseal_net import server
from underseal_net.remote.secretvm import Origin, tls_context
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_net.upstream.pool import Pool
from underseal_sandbox.parties.secretvm import SimulatedSecretVm


async def in_front_of(rig, url):
    vm = SimulatedSecretVm(machine(), factory(), model_url=url)
    await rig.stack.enter_async_context(vm.running(ANY_PORT, ANY_PORT))
    pool = Pool(vm.api_url, tls=tls_context())
    rig.stack.callback(pool.close)
    return vm, pool


@pytest.mark.parametrize("end", ["hang-up", "reboot", "model fails"])
async def test_a_stream_is_forwarded_as_it_comes_and_so_is_its_end(rig, end):
    fail, stopped = asyncio.Event(), asyncio.Event()

    async def model(request):
        response = web.StreamResponse(status=201, headers={"x-asked": request.raw_path})
        await response.prepare(request)
        await response.write(await request.read())
        try:
            await fail.wait()
            raise ConnectionError
        finally:
            stopped.set()

    listener = await rig.stack.enter_async_context(server.serve(model, ANY_PORT))
    vm, pool = await in_front_of(rig, listener.url)
    answer = await pool.request("POST", "/a?b=c", [], b"x")
    assert (answer.status, answer.headers["x-asked"], await answer.read()) == (201, "/a?b=c", b"x")
    {"hang-up": answer.close, "reboot": vm.reboot, "model fails": fail.set}[end]()
    await stopped.wait()
    with pytest.raises(NetworkError):
        await answer.read()


async def test_an_absent_model_is_a_bad_gateway(rig):
    _, pool = await in_front_of(rig, f"http://127.0.0.1:{rig.dead_port()}")
    with await pool.request("GET", "/v1/models", []) as answer:
        assert answer.status == 502


async def test_alone_it_is_an_attest_server():
    vm = SimulatedSecretVm(machine(), factory(), model_url=None, gpu=False)
    async with vm.running(None, ANY_PORT), aclosing(PoolFetcher(tls_context())) as fetcher:
        transport = Origin(vm.attest_url, fetcher)
        assert (await transport.get("/.well-known/cpu")).body == vm.quote.hex().encode() + b"\n"
        assert (await transport.get("/gpu")).status == 404
