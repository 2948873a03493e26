"""Servers on a Python or a kernel that lacks a socket option."""

import asyncio
import errno
import socket
import sys

import pytest
from aiohttp import web

from support import wire
from support.loops import on_both_loops
from underseal_net import server, sockets
from underseal_net.process.events import ServerEvent
from underseal_net.server import listener

GET = wire.request("GET /")
OPTIONS = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 18, "TCP_NOTSENT_LOWAT": 25}


async def options(request):
    sock = server.connection_of(request).sock
    values = [sock.getsockopt(socket.IPPROTO_TCP, number) for number in OPTIONS.values()]
    return web.Response(text=str(values))


async def hello(request):
    return web.Response(text="hello")


def serve(handler, **limits):
    return server.serve(handler, "127.0.0.1:0", None, drain_time=0, limits=server.Limits(**limits))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's socket options")
@pytest.mark.parametrize("name", OPTIONS)
async def test_an_option_that_python_has_no_name_for_is_set_all_the_same(monkeypatch, name):
    monkeypatch.delattr(socket, name, raising=False)
    async with serve(options, stall_time=40) as running, asyncio.timeout(5):
        answer = await wire.ask(running.url, GET)
    assert answer.content == b"[10, 10, 40000, 262144]"


async def test_a_kernel_that_refuses_the_options_still_serves(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOPROTOOPT, "Protocol not available")

    async with serve(hello) as running, asyncio.timeout(5):
        with socket.create_connection(("127.0.0.1", running.port)) as peer:
            monkeypatch.setattr(socket.socket, "setsockopt", refuse)
            assert (await reply(peer)).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("error", [AttributeError, OSError])
@on_both_loops
async def test_a_connection_that_cannot_be_set_up_is_ended(monkeypatch, error):
    held, events = [], []

    def fail(sock, _):
        held.append(sock)  # So that no collection closes it.
        raise error

    monkeypatch.setattr(sockets, "drop_when_stalled", fail)
    monkeypatch.setattr(listener, "emit", events.append)
    async with serve(hello) as running, asyncio.timeout(5):
        for _ in range(2):
            with socket.create_connection(("127.0.0.1", running.port)) as peer:
                assert await reply(peer) == b""
        assert not running.idle
    assert events == ([] if error is OSError else [ServerEvent.INTERNAL_ERROR])


async def reply(peer):
    peer.sendall(GET)
    peer.setblocking(False)
    return await asyncio.get_running_loop().sock_recv(peer, 1000)
