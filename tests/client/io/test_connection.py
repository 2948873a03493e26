"""HTTP with the relay, directly and through each kind of proxy, on real sockets."""

import asyncio
import itertools
import socket
import ssl
import time
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import httpcore
import pytest
import trustme

from underseal._io.blocking import complete
from underseal._io.connection import Request
from underseal._io.pool import FAILURES
from underseal._io.runtime import Blocking, Suspending
from underseal._io.sockets import BlockingSocket

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi"
AUTHORITY = trustme.CA()


def serving_as(host):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.issue_cert(host).configure_cert(context)
    return context


def trusting():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    AUTHORITY.configure_trust(context)
    return context


@asynccontextmanager
async def listening(serve, tls=None):
    async def quietly(reader, writer):
        with suppress(OSError, EOFError):
            await serve(reader, writer)
        writer.close()

    async with await asyncio.start_server(quietly, "127.0.0.1", 0, ssl=tls) as server:
        yield server.sockets[0].getsockname()[1]


def answering(heads, answer=OK):
    async def serve(reader, writer):
        while True:
            heads.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(answer)

    return serve


async def joined(reader, writer, port):
    async def pipe(source, sink):
        while data := await source.read(1 << 16):
            sink.write(data)
        sink.close()

    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))


@pytest.fixture(params=[Blocking, Suspending])
def get(request):
    async def exchanges(url, proxy, times):
        runtime, deadline = (
            request.param(ssl_context=trusting(), proxy=proxy),
            time.monotonic() + 60,
        )
        try:
            for _ in range(times):
                reply = await runtime.send(Request(url), deadline)
                content = await reply.read_past(100, deadline)
                await reply.close()
                assert (content, reply.resent) == (b"hi", False)
        finally:
            await runtime.close()

    def run(url, proxy=None, times=1):
        work = exchanges(url, proxy, times)
        return asyncio.to_thread(complete, work) if request.param is Blocking else work

    return run


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_tunnel_is_made_once_and_its_login_stays_with_the_proxy(get, scheme, monkeypatch):
    async def tunnel(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await joined(reader, writer, relay)

    monkeypatch.setattr(httpcore, "default_ssl_context", trusting)
    asked, heads, tls = [], [], serving_as("127.0.0.1") if scheme == "https" else None
    async with (
        listening(answering(heads), serving_as("relay.invalid")) as relay,
        listening(tunnel, tls) as port,
    ):
        proxy = httpcore.Proxy(f"{scheme}://127.0.0.1:{port}", ("me", "pw"))
        await get("https://relay.invalid/a", proxy, times=2)
        assert asked == [
            b"CONNECT relay.invalid:443 HTTP/1.1\r\nhost: relay.invalid:443\r\n"
            b"Proxy-Authorization: Basic bWU6cHc=\r\n\r\n"
        ]
        with pytest.raises(httpcore.ConnectError, match="certificate"):
            await get("https://another.invalid/a", proxy)
    assert heads == [b"GET /a HTTP/1.1\r\nhost: relay.invalid\r\n\r\n"] * 2


async def test_a_socks_proxy_gets_the_login_and_looks_up_the_name(get):
    async def socks(reader, writer):
        assert await reader.readexactly(3) == b"\5\1\2"
        writer.write(b"\5\2")
        writer.write(b"\1\0" if await reader.readexactly(7) == b"\1\2me\2pw" else b"\1\1")
        assert await reader.readexactly(20) == b"\5\1\0\3\x0drelay.invalid\1\xbb"
        writer.write(b"\5\0\0\1" + bytes(6))
        await joined(reader, writer, relay)

    async with (
        listening(answering([]), serving_as("relay.invalid")) as relay,
        listening(socks) as port,
    ):
        url, address = "https://relay.invalid/a", f"socks5://127.0.0.1:{port}"
        await get(url, httpcore.Proxy(address, ("me", "pw")))
        with pytest.raises(httpcore.ProxyError, match="password"):
            await get(url, httpcore.Proxy(address, ("me", "no")))


async def test_a_refused_tunnel_is_named(get):
    async with listening(answering([], b"HTTP/1.1 407 Visit us\r\n\r\n")) as port:
        with pytest.raises(httpcore.ProxyError, match=r"^the proxy answered 407$"):
            await get("https://relay.invalid/a", httpcore.Proxy(f"http://127.0.0.1:{port}"))


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK,
        OK + b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nno",  # It must not answer the next.
        OK.replace(b"OK", b"OK\r\nconnection: close"),
    ],
)
async def test_each_request_gets_its_own_answer(get, answer):
    async with listening(answering([], answer)) as port:
        await get(f"http://127.0.0.1:{port}/", times=2)


@pytest.mark.parametrize(
    "answer", [b"", OK[:-1], b"HTTP/1.1 101 Switching\r\n\r\n", OK[:17] + b"x" * 300_000], ids=len
)
async def test_a_broken_answer_fails(get, answer):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)

    async with listening(serve) as port:
        with pytest.raises(FAILURES):
            await get(f"http://127.0.0.1:{port}/")


@pytest.fixture
def hurrying(monkeypatch):
    """A blocking socket whose deadline passes at its `looks`-th look at the clock from now."""

    def hurry(looks):
        clock = itertools.chain([0] * (looks - 1), itertools.repeat(60))
        monkeypatch.setattr("underseal._io.sockets.time", SimpleNamespace(monotonic=clock.__next__))
        blocking.limits.deadline = 60

    blocking = BlockingSocket()
    yield blocking, hurry
    complete(blocking.close())


def in_a_thread(coroutine):
    return asyncio.to_thread(complete, coroutine)


async def test_a_write_that_trickles_ends_at_the_deadline(hurrying, monkeypatch):
    (blocking, hurry), send = hurrying, socket.socket.send
    with socket.create_server(("127.0.0.1", 0)) as server:
        await blocking.connect(*server.getsockname())
        monkeypatch.setattr(socket.socket, "send", lambda near, data: send(near, data[:1]))
        hurry(10)
        with pytest.raises(TimeoutError):
            await blocking.write(bytes(100))


async def test_much_data_passes_whole_through_tls_in_tls(hurrying):
    async def echo(reader, writer):
        writer.write(await reader.readexactly(len(data)))

    (blocking, _), tls, data = hurrying, serving_as("127.0.0.1"), bytes(range(251)) * 1000
    async with (
        listening(echo, tls) as relay,
        listening(lambda *near: joined(*near, relay), tls) as proxy,
    ):
        await in_a_thread(blocking.connect("127.0.0.1", proxy))
        for _ in range(2):
            await in_a_thread(blocking.start_tls(trusting(), "127.0.0.1"))
        await in_a_thread(blocking.write(data))
        echoed = b""
        while piece := await in_a_thread(blocking.read()):
            echoed += piece
        await blocking.close()
    assert echoed == data


@pytest.mark.parametrize("proxied", [False, True])
async def test_a_record_that_trickles_ends_at_the_deadline(hurrying, monkeypatch, proxied):
    async def trickle(reader, writer):
        await reader.read(1)
        writer.write(b"\x16\3\3\0\x64" + bytes(100))
        await reader.read()

    blocking, hurry = hurrying
    monkeypatch.setattr("underseal._io.sockets._PIECE", 1)  # As if each byte came alone.
    async with listening(trickle, serving_as("127.0.0.1") if proxied else None) as port:
        await in_a_thread(blocking.connect("127.0.0.1", port))
        if proxied:
            await in_a_thread(blocking.start_tls(trusting(), "127.0.0.1"))
        hurry(10)
        with pytest.raises(TimeoutError):
            await in_a_thread(blocking.start_tls(trusting(), "relay.invalid"))
        await blocking.close()


async def test_an_answer_may_end_with_a_bare_hang_up(get):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\nhi")
        writer.get_extra_info("socket").shutdown(socket.SHUT_WR)  # With no word of it in TLS.
        await reader.read()

    async with listening(serve, serving_as("127.0.0.1")) as port:
        await get(f"https://127.0.0.1:{port}/")


async def test_no_tls_session_is_resumed(get):
    async def serve(reader, writer):
        resumed.append(writer.get_extra_info("ssl_object").session_reused)
        await answering([], OK.replace(b"OK", b"OK\r\nconnection: close"))(reader, writer)

    resumed = []
    async with listening(serve, serving_as("127.0.0.1")) as port:
        await get(f"https://127.0.0.1:{port}/", times=2)
    assert resumed == [False, False]


async def test_each_address_is_tried_but_none_after_the_deadline(hurrying, monkeypatch):
    blocking, hurry = hurrying
    with socket.socket() as deaf, socket.create_server(("127.0.0.1", 0)) as server:
        deaf.bind(("127.0.0.1", 0))
        found = [(each.family, each.type, 0, "", each.getsockname()) for each in (deaf, server)]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
        hurry(2)
        with pytest.raises(TimeoutError):
            await blocking.connect("relay.invalid", 443)
        hurry(3)
        await blocking.connect("relay.invalid", 443)
