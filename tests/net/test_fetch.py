import asyncio
import gzip
import ssl
from contextlib import aclosing, asynccontextmanager

import certifi
import pytest
import trustme

from underseal_core.errors import NetworkError, TooLarge
from underseal_net.fetch import public_roots
from underseal_net.httpx_fetcher import HttpxFetcher
from underseal_net.upstream.fetcher import PoolFetcher

pytestmark = pytest.mark.parametrize("form", [PoolFetcher, HttpxFetcher])
BOUNDS = {"limit": 100, "seconds": 30}


@asynccontextmanager
async def serving(handle, tls=None):
    async with await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls) as server:
        yield f"http{'s' if tls else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def answering(body, fields=b"", status=200):
    """Sends one chunked answer, and then closes without having said that it would."""

    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 %d X\r\nTransfer-Encoding: chunked\r\n%b\r\n" % (status, fields))
        writer.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))
        writer.close()

    return handle


async def test_long_fields_chunks_and_a_server_that_closes_when_idle(form):
    chain = "%2B" * 5000
    handle = answering(bytes(100), f"TCB-Info-Issuer-Chain: {chain}\r\n".encode())
    async with serving(handle) as url, aclosing(form()) as fetcher:
        for _ in range(2):
            answer = await fetcher.fetch(f"{url}/tcb?fmspc=00", **BOUNDS)
            assert (answer.body, answer.headers["tcb-info-issuer-chain"]) == (bytes(100), chain)
            await asyncio.sleep(0.05)


async def test_the_limit_counts_unpacked_bytes_and_only_cuts_an_error_page(form):
    packed, coding = gzip.compress(bytes(20_000)), b"Content-Encoding: gzip\r\n"
    async with aclosing(form()) as fetcher:
        async with serving(answering(packed, coding)) as url:
            with pytest.raises(TooLarge):
                await fetcher.fetch(url, gzip=True, **BOUNDS)
        async with serving(answering(packed, coding)) as url:
            assert (await fetcher.fetch(url, **BOUNDS)).body == packed
        async with serving(answering(b"not gzip", coding)) as url:
            with pytest.raises(NetworkError):
                await fetcher.fetch(url, gzip=True, **BOUNDS)
        async with serving(answering(bytes(101), status=404)) as url:
            answer = await fetcher.fetch(url, **BOUNDS)
            assert (answer.status, answer.body) == (404, bytes(100))


async def test_the_roots_are_those_in_certifis_file(form, tmp_path, monkeypatch, request):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "cacert.pem")
    monkeypatch.setattr(certifi, "where", lambda: str(tmp_path / "cacert.pem"))
    public_roots.cache_clear()
    request.addfinalizer(public_roots.cache_clear)
    async with serving(answering(b"ok"), tls) as url, aclosing(form()) as fetcher:
        assert (await fetcher.fetch(url, **BOUNDS)).body == b"ok"


async def test_a_cancelled_handshake_leaves_no_socket(form):
    greeted, ended = asyncio.Event(), asyncio.Event()

    async def silent(reader, writer):
        while await reader.read(4096):
            greeted.set()
        writer.close()
        ended.set()

    async with asyncio.timeout(30), serving(silent) as url:
        async with aclosing(form()) as fetcher:
            task = asyncio.create_task(fetcher.fetch(url.replace("http", "https"), **BOUNDS))
            await greeted.wait()
            task.cancel()
            await asyncio.wait([task])
        await ended.wait()
