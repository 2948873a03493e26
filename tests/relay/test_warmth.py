"""Connections and TLS sessions: kept on the hop to a gateway, and never on a device's."""

import asyncio
import ssl
import time
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from support import wire
from support.loops import on_both_loops
from support.wire import answer, connect, request
from underseal_net import server
from underseal_net.upstream import warmth
from underseal_net.upstream.pool import Pool, UpstreamError
from underseal_relay.config import RelayConfig, TlsFiles
from underseal_relay.relay import running


class Gateway:
    """Notes each request's connection, and whether that was resumed."""

    def __init__(self):
        self.seen = []

    async def handle(self, request):
        tls = request.transport.get_extra_info("ssl_object")
        self.seen.append((server.connection_of(request), tls.session_reused))
        return web.Response(body=b"ok")

    def serve(self, listen="127.0.0.1:0"):
        identity = wire.identity()
        tls = server.tls_context(identity.certificate, identity.key, resumable=True)
        limits = server.Limits(idle_time=600, linger_time=600)
        return server.serve(self.handle, listen, tls, limits=limits, drain_time=600)


def warm_pool(url, spares=None):
    return Pool(url, tls=wire.identity().client, spares=spares or warmth.Spares(8))


async def post(pool):
    return await (await pool.request("POST", "/", (), b"x")).read_all(2)


@on_both_loops
async def test_a_connection_is_kept_only_as_long_as_its_server_promises(monkeypatch):
    monkeypatch.setattr("underseal_net.upstream.connection.IDLE_TIME", 0.001)
    async with (gateway := Gateway()).serve() as listener:
        pool = warm_pool(listener.url)
        for _ in range(2):
            await post(pool)
            time.sleep(0.002)
    assert len(set(gateway.seen)) == 1

    async with wire.origin() as silent:
        pool = warm_pool(silent.url)
        pending = asyncio.create_task(post(pool))
        (end := await (await silent.accept()).message()).send(answer(200, body=b"ok"))
        await pending
        assert await end.closed() == b""


@on_both_loops
async def test_a_burst_resumes_until_the_session_is_old_or_the_gateway_restarts(port, monkeypatch):
    gateway, listen = Gateway(), f"127.0.0.1:{port}"
    pool = warm_pool(f"https://{listen}")
    for seconds, resumed in ((warmth.RESUME_TIME, 3), (0, 0)):
        monkeypatch.setattr(warmth, "RESUME_TIME", seconds)
        async with gateway.serve(listen):
            await post(pool)
            await asyncio.gather(*(post(pool) for _ in range(4)))
        assert Counter(dict(gateway.seen).values()) == Counter({False: 4 - resumed, True: resumed})
        gateway.seen.clear()


@pytest.mark.parametrize("crossing", [False, True])
@on_both_loops
async def test_a_drain_closes_warm_connections_and_loses_no_request(crossing):
    async with (gateway := Gateway()).serve() as listener:
        pool = warm_pool(listener.url)
        await post(pool)
        if crossing:  # The request leaves after the dismissal, but before that has arrived.
            gateway.seen[0][0].dismiss()
            assert await post(pool) == b"ok"
            assert len(set(gateway.seen)) == 1
    with pytest.raises(UpstreamError) as caught:  # The drain did not take its ten minutes.
        await post(pool)
    assert not caught.value.maybe_sent


async def test_pools_share_one_limit_on_idle_connections():
    async with (gateway := Gateway()).serve() as listener:
        spares = warmth.Spares(2)
        for pool in [warm_pool(listener.url, spares) for _ in range(3)]:
            await post(pool)
        await wire.until(lambda: list(listener.idle) == [each for each, _ in gateway.seen[1:]])


async def test_one_dead_connection_costs_one_request():
    async with wire.origin() as origin:
        pool = warm_pool(origin.url)
        pending = asyncio.gather(post(pool), post(pool))
        for end in [await (await origin.accept()).message() for _ in range(2)]:
            end.send(answer(200, "Keep-Alive: timeout=600", body=b"ok"))
        await pending
        lost = asyncio.create_task(post(pool))
        heads = [asyncio.create_task(end.head()) for end in origin.ends]
        (used,), (other,) = await asyncio.wait(heads, return_when=asyncio.FIRST_COMPLETED)
        other.cancel()
        used.result().close()
        with pytest.raises(UpstreamError):
            await lost
        assert await origin.ends[heads.index(other)].closed() == b""


@asynccontextmanager
async def relay_with_tls(folder):
    (folder / "crt").write_bytes(wire.identity().certificate)
    (folder / "key").write_bytes(wire.identity().key)
    tls = TlsFiles(f"{folder}/crt", f"{folder}/key")
    async with running(RelayConfig(1, {}, "127.0.0.1:0", tls=tls)) as relay:
        yield relay


async def test_the_relay_offers_a_device_no_ticket(tmp_path):
    async with relay_with_tls(tmp_path) as relay, Gateway().serve() as gateway:
        for url, offered in ((relay.url, False), (gateway.url, True)):
            end = await (await connect(url, request("GET /"), wire.identity().client)).message()
            assert end.writer.get_extra_info("ssl_object").session.has_ticket == offered
            end.close()


async def test_only_a_gateway_takes_tls_1_2_where_a_session_id_can_be_shown_again(tmp_path):
    old = ssl.create_default_context(cadata=wire.identity().authority.decode())
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    async with relay_with_tls(tmp_path) as relay, Gateway().serve() as gateway:
        await wire.ask(gateway.url, request("GET /"), tls=old)
        with pytest.raises((ssl.SSLError, ConnectionResetError)):
            await connect(relay.url, tls=old)
