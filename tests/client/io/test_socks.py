"""The hops to the relay and the issuer, through a SOCKS5 proxy such as Tor's."""

import asyncio
import sys
from contextlib import asynccontextmanager, suppress

import pytest

import underseal
from support.service import CHAT, chat
from underseal_sandbox import Sandbox


@pytest.fixture(scope="module")
def paid():
    with Sandbox(tokens=True, relay_rate=0) as sandbox:
        yield sandbox


async def pipe(reader, writer):
    with suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)
    writer.close()


@asynccontextmanager
async def socks(ports):
    """Hangs up on a client that asks for any other port of loopback."""

    async def serve(reader, writer):
        await reader.readexactly(3)
        writer.write(b"\5\0")
        port = int.from_bytes((await reader.readexactly(10))[-2:])
        if port in ports:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"\5\0\0\1" + bytes(6))
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
        writer.close()

    listener = await asyncio.start_server(serve, "127.0.0.1", 0)
    yield f"socks5://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    listener.close()


async def ask(sandbox, blocking, *reachable):
    async with socks([sandbox.plan.ports[name] for name in reachable]) as proxy:
        options = {"proxy": proxy, "api_key": sandbox.api_key}
        if blocking:
            with underseal.Client(sandbox.service, **options) as client:
                return await asyncio.to_thread(client.post, CHAT, json=chat())
        async with underseal.AsyncClient(sandbox.service, **options) as client:
            return await client.post(CHAT, json=chat())


@pytest.mark.parametrize("blocking", [False, True])
async def test_both_hops_go_through_it_and_its_failures_are_typed(paid, blocking):
    with pytest.raises(underseal.RelayError, match="SOCKS"):
        await ask(paid, blocking)
    with pytest.raises(underseal.TokenError, match="SOCKS"):
        await ask(paid, blocking, "relay")
    assert (await ask(paid, blocking, "relay", "issuer")).status_code == 200


def test_it_names_the_package_that_it_needs(paid, monkeypatch, port):
    monkeypatch.setitem(sys.modules, "socksio", None)
    with pytest.raises(underseal.ConfigError, match="pip install socksio"):
        underseal.Client(paid.service, proxy=f"socks5://127.0.0.1:{port}")
