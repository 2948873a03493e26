import asyncio
import gzip
import json
import logging
import socket
import sys

import h11
import pytest
from aiohttp import web

from support import wire
from support.loops import on_both_loops
from support.wire import CHUNKED, ask, chunk, connect, request
from underseal_core.errors import ConfigError, Refusal
from underseal_net import server, sockets
from underseal_net.process import events

LIMIT = 1000
ECHO = request("POST /echo", body=b"hello")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's socket options")


class App:
    def __init__(self):
        self.started = self.cancelled = self.written = 0
        self.release = asyncio.Event()

    async def __call__(self, request):
        self.started += 1
        try:
            return await getattr(self, request.path[1:])(request)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise

    async def echo(self, request):
        return web.Response(body=await server.Body(request, LIMIT).read_all())

    async def count(self, request):
        sizes = [len(piece) async for piece in server.Body(request, 1 << 20).starting_with(b"")]
        return web.Response(text=str(sum(sizes)))

    async def hold(self, request):
        await self.release.wait()
        return web.Response(text="held")

    async def large(self, request):
        return web.Response(body=bytes(16 << 20))

    async def endless(self, request):
        response = await self._begin(request)
        while True:
            await response.write(bytes(1 << 16))
            self.written += 1

    async def crash(self, request):
        raise ValueError("SECRET")

    async def refuse(self, request):
        raise Refusal(403, "no_way", "not today")

    async def late_crash(self, request):
        await self._begin(request)
        await self.release.wait()
        raise ValueError("SECRET")

    async def late_refusal(self, request):
        await self._begin(request)
        await self.release.wait()
        raise web.HTTPForbidden

    async def aborts(self, request):
        response = await self._begin(request)
        await self.release.wait()
        server.abort(request)
        return response

    async def _begin(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first")
        return response


def serve(app, secure=False, drain_time=0, **limits):
    tls = wire.identity().server if secure else None
    return server.serve(
        app, "127.0.0.1:0", tls, limits=server.Limits(**limits), drain_time=drain_time
    )


def trust(secure):
    return wire.identity().client if secure else None


@pytest.mark.parametrize("secure", [False, True])
@on_both_loops
async def test_serves_several_requests_on_a_connection_with_no_banner(secure):
    async with serve(App(), secure) as listener:
        assert listener.url == f"{'https' if secure else 'http'}://127.0.0.1:{listener.port}"
        end = await connect(listener.url, tls=trust(secure))
        for _ in range(2):
            end.send(ECHO)
            assert (await end.message()).content == b"hello"
            assert set(end.headers) == {"content-length", "content-type", "date"}


async def test_does_not_decompress():
    body = gzip.compress(bytes(100))
    async with serve(App()) as listener:
        data = request("POST /echo", "Content-Encoding: gzip", body=body)
        assert (await ask(listener.url, data)).content == body


BAD_REQUESTS = {
    "not HTTP": (b"SECRET\0\r\n\r\n", 400),
    "a bad field": (request("GET /echo", "SECRET SECRET"), 400),
    "a long field": (request("GET /echo", "A: " + "SECRET" * 2000), 400),
    "many fields": (request("GET /echo", *["A: SECRET"] * 100), 400),
    "a long target": (request("GET /" + "SECRET" * 2000), 400),
    "two framings": (request("POST /echo", CHUNKED, body=b"SECRET"), 400),
    "a bad chunk": (request("POST /echo", CHUNKED) + b"SECRET\r\n", 400),
    "a bad absolute target": (request("GET http://[SECRET/"), 400),
    "a length past the limit": (request("POST /echo", f"Content-Length: {LIMIT + 1}"), 413),
    "chunks past the limit": (request("POST /echo", CHUNKED) + chunk(b"SECRET") * 200, 413),
    "a refusal": (request("GET /refuse"), 403),
    "a crash": (request("GET /crash", "Accept: text/html"), 500),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
async def test_errors_quote_and_log_nothing(name, capfd, caplog):
    data, status = BAD_REQUESTS[name]
    caplog.set_level(logging.DEBUG, "aiohttp")
    async with serve(App()) as listener:
        for _ in range(2):
            end = await ask(listener.url, data)
    assert end.status == json.loads(end.content)["status"] == status
    assert end.headers["content-type"] == "application/problem+json"
    assert "server" not in end.headers
    assert b"SECRET" not in end.content
    assert capfd.readouterr() == ("", "internal_error\n" if status == 500 else "")
    assert not caplog.records


async def test_aiohttp_itself_logs_nothing(caplog):
    async with serve(lambda _: asyncio.sleep(0, "SECRET")) as listener:
        end = await ask(listener.url, request("GET /"))
    assert (end.status, caplog.records) == (500, [])


async def test_a_chunk_that_breaks_later_never_completes_the_body():
    async with serve(app := App(), body_time=0.1) as listener:
        end = await connect(listener.url, request("POST /echo", CHUNKED) + chunk(b"a"))
        await wire.until(lambda: app.started)
        end.send(b"SECRET\r\n" + chunk(b""))
        assert (await end.message()).status in (400, 408)


async def test_a_body_at_the_limit_passes_after_100_continue():
    async with serve(App()) as listener:
        head = request("POST /echo", "Expect: 100-continue", f"Content-Length: {LIMIT}")
        end = await connect(listener.url, head)
        assert (await end.head()).status == 100
        end.send(bytes(LIMIT))
        assert (await end.message()).content == bytes(LIMIT)


@pytest.mark.parametrize("path", ["late_crash", "late_refusal", "aborts"])
@pytest.mark.parametrize(("version", "secure"), [("1.1", False), ("1.1", True), ("1.0", False)])
@on_both_loops
async def test_a_failure_after_the_head_never_ends_the_body(path, version, secure):
    async with serve(app := App(), secure) as listener:
        data = wire.message(f"GET /{path} HTTP/{version}", "Host: test")
        end = await (await connect(listener.url, data, trust(secure))).head()
        assert await end.piece() == b"first"
        app.release.set()
        if version == "1.1":
            assert await end.closed() == b""
        else:
            with pytest.raises(ConnectionResetError):
                await end.body()


@pytest.mark.parametrize("secure", [False, True])
@on_both_loops
async def test_hanging_up_cancels_the_handler(secure):
    async with serve(app := App(), secure) as listener:
        end = await connect(listener.url, request("GET /hold"), trust(secure))
        await wire.until(lambda: app.started)
        end.close()
        await wire.until(lambda: app.cancelled)


async def drip(end):
    closed = asyncio.create_task(end.reader.read(999))
    while not (await asyncio.wait([closed], timeout=0.01))[0]:
        end.send(b"a")
    return b"" if closed.exception() else closed.result()


@on_both_loops
async def test_a_head_or_a_handshake_has_a_deadline_that_dripping_does_not_move():
    async with serve(App(), head_time=0.1) as plain, serve(App(), True, head_time=0.1) as secure:
        silent = await connect(secure.url)
        assert await drip(await connect(plain.url, b"GET /")) == b""
        assert await asyncio.wait_for(silent.closed(), 30) == b""


async def test_an_idle_connection_is_closed_but_not_a_quiet_request():
    async with serve(app := App(), idle_time=0.1) as listener:
        quiet = await connect(listener.url, request("GET /hold"))
        idle = await (await connect(listener.url, ECHO)).message()
        assert await idle.closed() == b""
        app.release.set()
        assert (await quiet.message()).content == b"held"


async def test_a_dripped_body_times_out():
    async with serve(App(), body_time=0.1) as listener:
        end = await connect(listener.url, request("POST /count", "Content-Length: 999999"))
        assert (await drip(end)).startswith(b"HTTP/1.1 408")


async def test_a_fast_start_does_not_buy_a_long_silence():
    async with serve(App(), body_time=0.05) as listener:
        data = request("POST /count", "Content-Length: 999999") + bytes(999000)
        assert (await asyncio.wait_for(ask(listener.url, data), 30)).status == 408


@linux_only
@pytest.mark.parametrize("secure", [False, True])
async def test_a_reader_that_stops_holds_the_handler_back_and_is_dropped(secure):
    async with serve(app := App(), secure, stall_time=0.3) as listener:
        end = await connect(listener.url, request("GET /endless"), trust(secure))
        await wire.until(lambda: app.cancelled)
        assert app.written < 512
        end.close()


@linux_only
@pytest.mark.parametrize("secure", [False, True])
async def test_a_slow_reader_is_not_idle(secure):
    async with serve(App(), secure, idle_time=0.05) as listener:
        end = await (await connect(listener.url, request("GET /large"), trust(secure))).head()
        await asyncio.sleep(0.2)
        assert len(await end.body()) == 16 << 20


HOGS = {
    "silent": b"",
    "half a head": b"GET /echo HTTP/1.1\r\n",
    "idle": ECHO,
    "half a body": ECHO[:-1],
    "not reading": request("GET /endless"),
}


@pytest.mark.parametrize("name", HOGS)
@on_both_loops
async def test_holding_connections_starves_nobody(name):
    async with serve(app := App(), connections=4, requests=3, grace_time=0) as listener:
        honest = await connect(listener.url, request("GET /hold"))
        await wire.until(lambda: app.started)
        hogs = [await connect(listener.url, HOGS[name]) for _ in range(8)]
        await wire.settled(lambda: app.started + app.written)
        assert len(listener.idle) + len(listener.active) <= 4
        assert (await ask(listener.url, ECHO)).content == b"hello"
        app.release.set()
        assert (await honest.message()).content == b"held"
        for hog in hogs:
            hog.close()


@on_both_loops
async def test_unfinished_handshakes_count_as_connections():
    async with serve(App(), True, connections=4, head_time=600) as listener:
        hogs = [await connect(listener.url) for _ in range(8)]
        assert (await ask(listener.url, ECHO, tls=trust(True))).content == b"hello"
        assert await asyncio.wait_for(hogs[0].closed(), 30) == b""


async def test_too_many_honest_requests_get_a_clear_refusal():
    async with serve(app := App(), requests=2, grace_time=600) as listener:
        held = await connect(listener.url, request("GET /hold"))
        uploading = await connect(listener.url, ECHO[:-1])
        await wire.until(lambda: app.started == 2)
        assert json.loads((await ask(listener.url, ECHO)).content)["code"] == "overloaded"
        app.release.set()
        uploading.send(ECHO[-1:])
        assert (await held.message()).status == (await uploading.message()).status == 200
        assert (await ask(listener.url, ECHO)).status == 200


@pytest.mark.parametrize("secure", [False, True])
@on_both_loops
async def test_drains(secure):
    serving = serve(app := App(), secure, drain_time=600)
    listener = await serving.__aenter__()
    idle = await (await connect(listener.url, ECHO, trust(secure))).message()
    uploading = await connect(listener.url, ECHO[:-1], trust(secure))
    await wire.until(lambda: app.started == 2)
    leaving = asyncio.create_task(serving.__aexit__(None, None, None))
    await idle.closed()
    with pytest.raises(ConnectionRefusedError):
        await connect(listener.url)
    uploading.send(ECHO[-1:])
    assert (await uploading.message()).content == b"hello"
    assert uploading.headers["connection"] == "close"
    await leaving


async def test_a_request_that_crosses_a_drain_still_reaches_the_handler():
    serving = serve(app := App(), drain_time=600, linger_time=600)
    listener = await serving.__aenter__()
    end = await (await connect(listener.url, ECHO)).message()
    assert end.headers["keep-alive"] == "timeout=75"
    leaving = asyncio.create_task(serving.__aexit__(None, None, None))
    assert await end.reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    end.send(ECHO)
    assert (await end.message()).content == b"hello"
    assert (end.status, end.headers["connection"], app.started) == (200, "close", 2)
    end.close()
    await leaving


async def test_only_so_many_stalled_readers_hold_buffers():
    async with serve(App(), backed_up=2, drain_time=0) as listener:
        first, *others = [
            await (await connect(listener.url, request("GET /large"))).head() for _ in range(3)
        ]
        assert [len(await end.body()) for end in others] == [16 << 20] * 2
        with pytest.raises((h11.RemoteProtocolError, ConnectionResetError)):
            await first.body()


async def test_draining_waits_for_an_answer_that_is_still_being_sent():
    async with serve(App(), drain_time=600) as listener:
        end = await (await connect(listener.url, request("GET /large"))).head()
        reading = asyncio.create_task(end.body())
    assert len(await reading) == 16 << 20


@on_both_loops
async def test_what_outlasts_the_drain_is_cut():
    async with serve(app := App(), drain_time=0.05) as listener:
        end = await (await connect(listener.url, request("GET /aborts"))).head()
    assert app.cancelled == 1
    with pytest.raises((h11.RemoteProtocolError, ConnectionResetError)):
        await end.body()


@pytest.mark.parametrize("listen", ["8080", ":80", "a:b", "::1:80", "a:65536", "http://a:1"])
def test_names_a_bad_address(listen):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        sockets.bind(listen)


async def test_shares_a_port_only_when_asked():
    async with server.serve(App(), sockets.bind("127.0.0.1:0", reuse_port=True)) as first:
        address = f"127.0.0.1:{first.port}"
        with pytest.raises(ConfigError, match="already in use"):
            sockets.bind(address)
        with sockets.bind(address, reuse_port=True) as second:
            assert second.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT)


def test_refuses_an_unusable_certificate_or_key():
    one, other = wire.identity(), wire.identity("other")
    for pair in [(one.certificate, other.key), (one.key, one.certificate), (b"", b"")]:
        with pytest.raises(ConfigError, match="cannot be used"):
            server.tls_context(*pair)
    with pytest.raises(ConfigError, match="too large"):
        server.tls_context(wire.identity().certificate, bytes(1 << 20))


def test_only_fixed_words_are_logged():
    with pytest.raises(TypeError):
        events.emit("free text")


@pytest.mark.parametrize(
    "excess",
    [
        b"GET / HTTP/1.1\r\n" + b"x: %b\r\n" % (b"y" * 8000) * 8,
        request("GET /hold") + request("GET /", *["x: " + "y" * 8000] * 4) * 8,
        request("POST /echo", "Transfer-Encoding: chunked") + b"1\r\na\r\n" + b"\1" * (4 << 20),
    ],
    ids=["an unfinished head", "requests sent ahead", "garbage for a body"],
)
async def test_bytes_that_belong_to_no_body_are_bounded(excess):
    async with serve(App(), head_time=600, drain_time=0) as listener:
        end = await connect(listener.url, excess[:100])
        await wire.until(lambda: listener.idle or listener.active)
        await asyncio.sleep(0.05)
        end.send(excess[100:])
        async with asyncio.timeout(20):  # Sooner than any other limit would end it.
            await wire.until(lambda: not (listener.idle or listener.active))


@pytest.mark.parametrize(
    "first",
    [
        request("CONNECT test:1", body=ECHO),
        b"POST /echo HTTP/1.0\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n"
        + b"0\r\n\r\n"
        + ECHO,
    ],
)
async def test_nothing_after_doubtful_framing_is_taken_for_a_request(first):
    async with serve(App(), drain_time=0) as listener:
        assert b"hello" not in await (await connect(listener.url, first)).closed()


async def test_a_length_of_thousands_of_zeros_is_a_bad_request():
    async with serve(App(), drain_time=0) as listener:
        sent = request("POST /echo", "Content-Length: " + "0" * 5000 + "1") + b"x"
        assert (await wire.ask(listener.url, sent)).status == 400


async def test_large_bodies_back_to_back_are_not_taken_for_surplus():
    sent = request("POST /count", body=bytes(100_000))
    async with serve(App(), drain_time=0) as listener:
        end, until = await connect(listener.url), asyncio.get_running_loop().time() + 0.6
        while asyncio.get_running_loop().time() < until:
            end.send(sent)
            assert (await end.message()).content == b"100000"
