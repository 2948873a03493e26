"""HTTP with the relay, directly and through each kind of proxy, on real sockets."""

import asyncio
import ssl
import time
from contextlib import asynccontextmanager, suppress

import httpcore
import pytest
import trustme

from underseal._io.blocking import complete
from underseal._io.connection import Request
from underseal._io.pool import FAILURES
from underseal._io.runtime import Blocking, Suspending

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
