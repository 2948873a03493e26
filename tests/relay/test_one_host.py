"""One node's host must not use up what the relay needs for the other nodes."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from support import wire
from support.loops import on_both_loops
from support.wire import answer, ask, connect, request
from underseal_core.ohttp import media
from underseal_net.upstream import pool
from underseal_relay.config import RelayConfig
from underseal_relay.relay import running

SEALED = answer(200, f"Content-Type: {media.RESPONSE}", body=b"answer")
ROOM = 8


def post(node):
    return request(f"POST /{node}", f"Content-Type: {media.REQUEST}", body=b"sealed")


@asynccontextmanager
async def relay_to(**nodes):
    async with running(RelayConfig(version=1, listen="127.0.0.1:0", nodes=nodes)) as relay:
        relay.limits = replace(relay.limits, requests=ROOM, grace_time=0)
        yield relay
        for connection in list(relay.active):  # Or the relay would wait for their answers.
            connection.drop()


async def hold(relay, node, gateway):
    """Returns a client whose request has reached a gateway, and the gateway's end of it."""
    client = await connect(relay.url, post(node))
    return client, await (await gateway.accept()).message()


async def is_served(relay, node, gateway):
    client, end = await hold(relay, node, gateway)
    end.send(SEALED)
    status = (await client.message()).status
    client.close()
    return status == 200


@pytest.mark.parametrize("others", ["b", "bcd"])
@on_both_loops
async def test_a_node_that_never_answers_gets_half_of_the_room(others):
    async with (
        wire.origin() as deaf,
        wire.origin() as good,
        relay_to(a=deaf.url, **dict.fromkeys(others, good.url)) as relay,
    ):
        held = [await hold(relay, "a", deaf) for _ in range(ROOM // 2)]
        refused = await ask(relay.url, post("a"))
        # Not `overloaded`, which a client would wait out.
        assert json.loads(refused.content)["code"] == "gateway_unreachable"
        assert await is_served(relay, "b", good)
        held.pop()[0].close()
        await wire.until(lambda: len(relay.active) == len(held))
        assert await is_served(relay, "a", deaf)


@pytest.mark.parametrize("names", ["a", "ab"])
async def test_an_even_load_gets_all_of_the_room(names):
    async with wire.origin() as gateway, relay_to(**dict.fromkeys(names, gateway.url)) as relay:
        held = [await hold(relay, names[n % len(names)], gateway) for n in range(ROOM)]
        assert len(relay.active) == len(held)


@pytest.mark.parametrize("slow", ["a", "b"])
async def test_a_lagging_client_makes_room_at_its_own_node_alone(slow):
    async with wire.origin() as gateway, relay_to(a=gateway.url, b=gateway.url) as relay:
        held = [await hold(relay, "a", gateway) for _ in range(ROOM // 2 - (slow == "a"))]
        laggard = await connect(relay.url, post(slow)[: -len(b"sealed")])
        await wire.until(lambda: relay.lagging)
        if slow == "a":
            assert await is_served(relay, "a", gateway)
        else:
            assert (await ask(relay.url, post("a"))).status == 503
        assert len(relay.lagging) == (slow == "b")
        for client in (laggard, *(client for client, _ in held)):
            client.close()


async def test_a_full_relay_of_one_node_cuts_one_lagging_client():
    async with wire.origin() as gateway, relay_to(a=gateway.url) as relay:
        laggards = [await connect(relay.url, post("a")[: -len(b"sealed")]) for _ in range(ROOM)]
        await wire.until(lambda: len(relay.lagging) == len(laggards))
        assert await is_served(relay, "a", gateway)
        assert len(relay.lagging) == ROOM - 1


@on_both_loops
async def test_a_name_that_never_resolves_holds_only_its_own_thread(monkeypatch):
    freed, asked, resolve = threading.Event(), [], socket.getaddrinfo

    def name_server(host, *arguments, **options):
        asked.append(host)
        if host == "a.invalid":
            freed.wait()
            raise socket.gaierror
        # As with `localhost`, nothing listens at the first address.
        return [
            each for at in ("127.0.0.2", "127.0.0.1") for each in resolve(at, *arguments, **options)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    deaf = pool.Pool("http://a.invalid", connect_time=0.01)
    try:
        for _ in range(4):
            with pytest.raises(pool.UpstreamError, match="took too long"):
                await deaf.reach()
        async with wire.origin() as gateway:
            good = pool.Pool(gateway.url.replace("127.0.0.1", "b.invalid"))
            await good.reach()
            good.close()
    finally:
        freed.set()
    assert asked.count("a.invalid") == 1


@on_both_loops
async def test_a_certificate_is_checked_for_the_name_and_not_its_address():
    identity = wire.identity()  # For 127.0.0.1.
    async with wire.origin(identity.server) as gateway:
        named = pool.Pool(gateway.url.replace("127.0.0.1", "localhost"), tls=identity.client)
        with pytest.raises(pool.UpstreamError, match="certificate is not trusted"):
            await named.reach()
