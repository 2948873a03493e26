import asyncio
import socket
import time
from contextlib import asynccontextmanager, suppress

import h11
import pytest
from aiohttp import web

from support import wire
from support.loops import on_both_loops
from support.wire import CHUNKED, answer, chunk
from underseal_core.errors import FormatError, NetworkError, TooLarge
from underseal_net import server, sockets
from underseal_net.upstream.pool import Pool, UpstreamError

OK = answer(200, body=b"ok")


@pytest.fixture(autouse=True)
def patient_connections(monkeypatch):
    """Whether a connection is used again must not depend on this machine's speed."""
    monkeypatch.setattr("underseal_net.upstream.connection.IDLE_TIME", 600)


def start(pool, body=b"", headers=(), **options):
    return asyncio.create_task(pool.request("POST", "/x", headers, body, **options))


async def pieces(*items):
    for item in items:
        yield item


@asynccontextmanager
async def asked(body=b"", secure=False, **options):
    """One request under way, whose head the server has read."""
    identity = wire.identity()
    async with wire.origin(identity.server if secure else None) as origin:
        pool = origin.pool = Pool(origin.url, tls=identity.client)
        pending = start(pool, body, **options)
        yield origin, await (await origin.accept()).head(), pending
        pool.close()


async def next_request_gets_a_new_connection(origin):
    pending = start(origin.pool)
    (await (await origin.accept()).message()).send(OK)
    return await (await pending).read_all(2) == b"ok"


@on_both_loops
async def test_adds_only_host_and_framing_and_keeps_no_state():
    async with asked(b"one", headers=[("X-A", "\xe9")]) as (origin, end, pending):
        host = ("host", origin.url.removeprefix("http://"))
        assert (end.line, await end.body()) == ("POST /x", b"one")
        assert end.fields == [host, ("x-a", "\xe9"), ("content-length", "3")]
        fields = "Set-Cookie: a=1", "Set-Cookie: b=2", "Location: /y", "Content-Encoding: gzip"
        end.send(answer(307, *fields, body=b"raw"))
        response = await pending
        assert (response.status, response.headers["set-cookie"]) == (307, "a=1, b=2")
        assert not response.done
        assert await response.read_all(3) == b"raw"
        assert response.done

        pending = asyncio.create_task(origin.pool.request("GET", "/z?q", []))
        await end.message()
        assert (end.line, end.fields) == ("GET /z?q", [host])
        response.close()  # The connection is no longer this answer's to close.
        end.send(OK)
        assert await (await pending).read_all(2) == b"ok"


@pytest.mark.parametrize(
    ("method", "target", "field"),
    [
        *(("GET", "/", ("a", value)) for value in ("1\r\nb: 2", "1\n", "\r", "\0", "\u010a")),
        *(("GET", "/", (name, "1")) for name in ("", "a b", "a:", "a\n", "Host", "CONTENT-LENGTH")),
        *(("GET", target, ("a", "1")) for target in ("", "/a b", "/\n", "http://b/", "/\xe9")),
        ("GET / HTTP/1.1\r\n", "/", ("a", "1")),
    ],
)
async def test_nothing_can_inject_a_line(method, target, field):
    async with wire.origin() as origin:
        with pytest.raises(FormatError):
            await asyncio.wait_for(Pool(origin.url).request(method, target, [field]), 10)
        assert not origin.ends


@pytest.mark.parametrize(
    ("length", "framing"), [(None, ("transfer-encoding", "chunked")), (3, ("content-length", "3"))]
)
async def test_streams_a_body(length, framing):
    async with asked(pieces(b"a", b"", b"bc"), length=length) as (_, end, pending):
        assert end.fields[1:] == [framing]
        assert await end.body() == b"abc"
        end.send(OK)
        assert (await pending).status == 200


@pytest.mark.parametrize("length", [2, 4])
async def test_a_body_of_the_wrong_length_is_cut(length):
    async with asked(pieces(b"a", b"bc"), length=length) as (_, end, pending):
        with pytest.raises(FormatError, match="stated length"):
            await pending
        with pytest.raises(h11.RemoteProtocolError):
            await end.body()


@on_both_loops
async def test_a_failing_body_never_looks_complete():
    go = asyncio.Event()

    async def body():
        yield b"a"
        await go.wait()
        raise KeyError

    async with asked(body()) as (_, end, pending):
        go.set()
        with pytest.raises(KeyError):
            await pending
        with pytest.raises(h11.RemoteProtocolError):
            await end.body()


@on_both_loops
async def test_skips_interim_answers_and_trailers_at_any_split():
    data = answer(100) + answer(103, "Link: x") + answer(200, CHUNKED)
    data += chunk(b"ab") + chunk(b"c") + b"0\r\nLate: 1\r\n\r\n"
    async with asked() as (_, end, pending):
        for byte in data:
            end.send(bytes([byte]))
            await asyncio.sleep(0)
        response = await pending
        assert await response.read_all(3) == b"abc"
        assert (response.status, response.headers) == (200, {"transfer-encoding": "chunked"})


@pytest.mark.parametrize("secure", [False, True])
@on_both_loops
async def test_reads_a_body_that_the_close_ends(secure):
    async with asked(secure=secure) as (_, end, pending):
        end.send(answer(200) + b"abc")
        response = await pending
        assert await response.read() == b"abc"
        assert (response.read_nowait(), response.done) == (b"", False)
        end.close()
        assert (await response.read(), response.done) == (b"", True)


@pytest.mark.parametrize(
    "data",
    [
        answer(200, "Content-Length: 4") + b"abc",
        answer(200, CHUNKED) + chunk(b"abc"),
        answer(200, CHUNKED) + chunk(b"abc") + b"nonsense\r\n",
    ],
)
@pytest.mark.parametrize("secure", [False, True])
@on_both_loops
async def test_a_cut_is_raised_after_what_arrived(data, secure):
    async with asked(secure=secure) as (_, end, pending):
        end.send(data)
        end.close()
        response = await pending
        assert await response.read() == b"abc"
        with pytest.raises(NetworkError):
            await response.read()
        with pytest.raises(NetworkError):
            response.read_nowait()
        assert not response.done


@on_both_loops
async def test_a_reset_does_not_end_a_body():
    async with asked() as (_, end, pending):
        end.send(answer(200) + b"abc")
        response = await pending
        sockets.reset_on_close(end.writer.get_extra_info("socket"))
        end.writer.transport.abort()
        with pytest.raises(NetworkError):
            await response.read_all(9)


@pytest.mark.parametrize("framing", [CHUNKED, "Content-Length: 9999999"])
@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("polling", [False, True])
@on_both_loops
async def test_a_reader_that_lags_gets_all_that_came_before_a_cut(framing, reset, secure, polling):
    frame = chunk if framing == CHUNKED else bytes
    async with asked(secure=secure) as (_, end, pending):
        end.send(answer(200, framing))
        response, sock = await pending, end.writer.get_extra_info("socket")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("underseal_net.upstream.connection.MAX_UNREAD", 1000)
            for piece in (b"a" * 2000, b"b" * 20_000):  # The first makes the connection pause.
                end.send(frame(piece))
                await asyncio.sleep(0.005)
            await wire.until(lambda: not sockets.has_unsent(sock))
            if reset:
                sockets.reset_on_close(sock)
            end.writer.transport.abort()
            await asyncio.sleep(0.01)
            got = b""
            with suppress(NetworkError):
                while not response.done:
                    got += await (polled(response) if polling else response.read())
        assert (len(got), response.done) == (22_000, False)


TOO_LONG = "http_response_header_section_size"
BAD_ANSWERS = {
    "not HTTP": (b"SECRET\r\n\r\n", "http_protocol_error"),
    "two lengths": (answer(200, "Content-Length: 1", body=b"ab"), "http_protocol_error"),
    "two framings": (answer(200, CHUNKED, body=b"ab"), "http_protocol_error"),
    "a coding": (answer(200, "Transfer-Encoding: gzip"), "http_protocol_error"),
    "an upgrade": (answer(101, "Connection: upgrade", "Upgrade: x"), "http_protocol_error"),
    "a strange status": (answer(999, body=b""), "http_protocol_error"),
    "a large head": (answer(200, *["A: SECRET"] * 7000, body=b""), TOO_LONG),
    "an endless field": (b"HTTP/1.1 200 OK\r\nA: " + b"a" * 70000, TOO_LONG),
    "endless interim answers": (answer(100) * 4000, TOO_LONG),
    "an endless trailer": (answer(200, CHUNKED) + b"0\r\nA: " + b"a" * 400000, TOO_LONG),
}


@pytest.mark.parametrize("name", BAD_ANSWERS)
async def test_refuses_a_bad_answer_without_quoting_it(name):
    data, failure = BAD_ANSWERS[name]
    async with asked() as (_, end, pending):
        end.send(data)
        with pytest.raises(UpstreamError) as caught:
            await (await pending).read()
        assert caught.value.failure == failure
        assert "SECRET" not in repr(caught.value)
        await end.closed()


@on_both_loops
async def test_never_retries():
    async with asked() as (origin, end, pending):
        end.send(OK)
        await (await pending).read_all(2)
        pending = start(origin.pool)
        await end.message()
        end.close()
        with pytest.raises(UpstreamError) as caught:
            await pending
        assert caught.value.maybe_sent
        assert len(origin.ends) == 1


SPENT = {
    "close": answer(200, "Connection: close", body=b"ok"),
    "HTTP/1.0": wire.message("HTTP/1.0 200 OK", body=b"ok"),
    "the last request": answer(200, "Keep-Alive: timeout=5, max=1", body=b"ok"),
    "no idle time": answer(200, "Keep-Alive: timeout=0", body=b"ok"),
    "llama.cpp's stream": answer(200, "Keep-Alive: timeout=5, max=100", CHUNKED)
    + chunk(b"ok")
    + chunk(b""),
    "a server error": answer(500, body=b"ok"),
    "a second answer": OK + answer(200, body=b"no"),
    "half a second answer": OK + b"HTTP/1.1 200",
}


@pytest.mark.parametrize("name", SPENT)
async def test_does_not_reuse_a_connection_after(name):
    async with asked() as (origin, end, pending):
        end.send(SPENT[name])
        assert await (await pending).read_all(2) == b"ok"
        assert await asyncio.wait_for(next_request_gets_a_new_connection(origin), 10)


async def test_drops_an_idle_connection_before_the_server_would():
    async with asked() as (origin, end, pending):
        end.send(answer(200, "Keep-Alive: timeout=1", body=b"ok"))
        await (await pending).read_all(2)
        assert await end.closed() == b""
        assert await next_request_gets_a_new_connection(origin)


async def test_a_stalled_loop_does_not_revive_an_expired_connection(monkeypatch):
    monkeypatch.setattr("underseal_net.upstream.connection.IDLE_TIME", 0.01)
    async with asked() as (origin, end, pending):
        end.send(OK)
        await (await pending).read_all(2)
        time.sleep(0.02)
        assert await next_request_gets_a_new_connection(origin)


@on_both_loops
async def test_drops_an_idle_connection_that_speaks():
    async with asked() as (origin, end, pending):
        end.send(OK)
        await (await pending).read_all(2)
        end.send(answer(408, body=b""))
        await end.closed()
        assert await next_request_gets_a_new_connection(origin)


@pytest.mark.parametrize("secure", [False, True])
@on_both_loops
async def test_a_server_that_does_not_read_holds_the_body_back_and_can_answer_early(secure):
    taken = 0

    async def endless():
        nonlocal taken
        while taken < 1024:
            taken += 1
            yield bytes(1 << 16)

    async with asked(endless(), secure) as (origin, end, pending):
        assert await wire.settled(lambda: taken) < 512
        end.send(answer(413, body=b"no"))
        assert await (await pending).read_all(2) == b"no"
        assert await next_request_gets_a_new_connection(origin)


@on_both_loops
async def test_a_slow_reader_holds_the_server_back():
    data = bytes(24 << 20)
    async with asked() as (origin, end, pending):
        end.send(answer(200, body=data))
        response = await pending
        await wire.settled(end.writer.transport.get_write_buffer_size)
        first = response.read_nowait()
        assert len(first) < 1 << 20
        assert first + await response.read_all(len(data)) == data
        pending = start(origin.pool)
        (await end.message()).send(OK)
        assert (await pending).status == 200


@on_both_loops
async def test_cancelling_closes_the_connection():
    async with asked() as (_, end, pending):
        pending.cancel()
        assert await end.closed() == b""


async def test_read_all_has_a_limit_and_closes_the_connection():
    async with asked() as (_, end, pending):
        end.send(answer(200, CHUNKED) + chunk(b"abc"))
        with pytest.raises(TooLarge):
            await (await pending).read_all(2)
        assert await end.closed() == b""


async def test_closing_the_pool_cuts_no_answer():
    async with asked() as (origin, end, pending):
        origin.pool.close()
        end.send(OK)
        assert await (await pending).read_all(2) == b"ok"
        assert await end.closed() == b""


@on_both_loops
async def test_checks_the_certificate_before_writing():
    identity, seen, bodies = wire.identity(), [], []

    def check(der):
        seen.append(der)
        if len(seen) == 1:
            raise KeyError

    async def handler(request):
        bodies.append(await request.read())
        return web.Response()

    async with server.serve(handler, "127.0.0.1:0", identity.server) as origin:
        pool = Pool(origin.url, tls=identity.client, check_certificate=check)
        with pytest.raises(KeyError):
            await start(pool, b"secret")
        assert (await start(pool, b"second")).certificate == identity.der
        assert seen == [identity.der] * 2
        assert bodies == [b"second"]
        pool.close()


def test_a_certificate_check_needs_tls():
    with pytest.raises(ValueError, match="https"):
        Pool("http://127.0.0.1:1", check_certificate=print)


@on_both_loops
async def test_names_why_it_could_not_connect():
    async def failure(url, **options):
        with pytest.raises(UpstreamError) as caught:
            await start(Pool(url, **options))
        assert not caught.value.maybe_sent
        return caught.value.failure

    async with wire.origin(wire.identity().server) as origin:
        assert await failure(origin.url) == "tls_certificate_error"
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        url = f"https://{sockets.address_of(sock)}"
        assert await failure(url) == "connection_refused"
        sock.listen()
        assert await failure(url, connect_time=0.05) == "connection_timeout"


async def polled(response):
    while not (data := response.poll()) and not response.done:
        await asyncio.sleep(0.005)
    return data


@pytest.mark.parametrize("secure", [False, True])
@on_both_loops
async def test_polling_and_reading_can_take_turns_and_the_connection_is_kept(secure):
    async with asked(secure=secure) as (origin, end, pending):
        end.send(answer(200, CHUNKED))
        response = await pending
        for take in (polled, type(response).read, polled):
            end.send(chunk(b"piece"))
            assert await take(response) == b"piece"
        end.send(chunk(b""))
        assert (await polled(response), response.done) == (b"", True)
        pending = start(origin.pool)
        (await end.message()).send(OK)
        assert await (await pending).read_all(2) == b"ok"


@pytest.mark.parametrize(("fields", "reset"), [((CHUNKED,), False), ((), True), ((), False)])
@on_both_loops
async def test_polling_tells_a_cut_from_an_end(fields, reset):
    async with asked() as (_, end, pending):
        end.send(answer(200, *fields))
        response = await pending
        assert response.poll() == b""
        if reset:
            sockets.reset_on_close(end.writer.get_extra_info("socket"))
        end.writer.transport.abort()
        if fields or reset:
            with pytest.raises(NetworkError, match="cut short"):
                await polled(response)
        else:
            assert await polled(response) == b""
