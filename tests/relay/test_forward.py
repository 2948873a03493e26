import asyncio
import json
import os
import socket
from contextlib import asynccontextmanager

import h11
import pytest

from support import wire
from support.loops import on_both_loops
from support.wire import CHUNKED, answer, ask, chunk, connect, request
from underseal_core.ohttp import media
from underseal_core.protocol.constants import Code
from underseal_net import sockets
from underseal_relay import forward
from underseal_relay.config import RelayConfig, TlsFiles
from underseal_relay.relay import running

PATH = "/.well-known/ohttp-gateway"
WHOLE = f"Content-Type: {media.REQUEST}"
STREAM = f"Content-Type: {media.CHUNKED_REQUEST}"
POST = request("POST /a", WHOLE, body=b"sealed")
SEALED = answer(200, f"Content-Type: {media.RESPONSE}", body=b"answer")
STREAM_HEAD = answer(200, f"Content-Type: {media.CHUNKED_RESPONSE}", CHUNKED)
FIELD_NAMES = (
    "Accept Accept-Encoding Authorization Cookie Content-Encoding Date Forwarded Incremental "
    "Location Proxy-Authorization Proxy-Status Server Set-Cookie User-Agent Via X-Forwarded-For"
)
TELLTALE = [f"{name}: telltale" for name in FIELD_NAMES.split()]
FOR_PAGES = {
    "access-control-allow-origin": "*",
    "access-control-expose-headers": "Retry-After, Proxy-Status",
}


def relay_to(url, **options):
    return running(RelayConfig(version=1, listen="127.0.0.1:0", nodes={"a": url + PATH}, **options))


@asynccontextmanager
async def relayed(data, **options):
    """A client that has sent `data`, and a gateway that has read the head of what came of it."""
    async with wire.origin() as gateway, relay_to(gateway.url, **options) as relay:
        client = await connect(relay.url, data)
        try:
            yield client, await (await gateway.accept()).head()
        finally:
            client.writer.transport.abort()


def problem(end):
    assert end.headers["content-type"] == media.PROBLEM
    document = json.loads(end.content)
    assert document["status"] == end.status
    return end.status, document["code"], end.headers["proxy-status"]


@on_both_loops
async def test_no_field_crosses_the_relay_over_tls(tmp_path):
    ours, theirs = wire.identity(), wire.identity("other")
    contents = {"crt": ours.certificate, "key": ours.key, "ca": theirs.authority, "word": b"s3\n"}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    options = {
        "tls": TlsFiles(f"{tmp_path}/crt", f"{tmp_path}/key"),
        "gateway_ca_file": f"{tmp_path}/ca",
        "credential_file": f"{tmp_path}/word",
    }
    async with wire.origin(theirs.server) as origin, relay_to(origin.url, **options) as relay:
        client, gateway = await connect(relay.url, tls=ours.client), None
        for _ in range(2):  # A cookie would show the second time.
            kind = "Content-Type: Message/OHTTP-req ; a=telltale"
            client.send(request("POST /a", kind, *TELLTALE, body=b"sealed"))
            gateway = await (gateway or await origin.accept()).message()
            assert (gateway.line, gateway.content) == (f"POST {PATH}", b"sealed")
            assert gateway.fields == [
                ("host", origin.url.removeprefix("https://")),
                ("content-type", "message/ohttp-req"),
                ("authorization", "Bearer s3"),
                ("content-length", "6"),
            ]
            kind = "Content-Type: message/ohttp-res; a=telltale"
            gateway.send(answer(200, kind, *TELLTALE, body=b"answer"))
            assert (await client.message()).content == b"answer"
            assert "telltale" not in client.headers.pop("date")
            assert client.headers == {
                "content-type": "message/ohttp-res",
                "cache-control": "private, no-store",
                "content-length": "6",
                **FOR_PAGES,
            }


async def test_a_page_may_ask_and_can_read_every_refusal():
    async with wire.origin() as gateway, relay_to(gateway.url, rate=0.01) as relay:
        asked = ("Origin: https://telltale.example", "Access-Control-Request-Method: POST")
        for path in ("/a", "/unknown"):  # Or the page could not read the 404.
            end = await ask(relay.url, request(f"OPTIONS {path}", *asked))
            del end.headers["date"]
            assert end.status == 204
            assert end.headers == {
                "access-control-allow-headers": "Content-Type, Incremental",
                "access-control-max-age": "7200",
                **FOR_PAGES,
            }
        for data, status in ((request("GET /b"), 404), (POST, 429), (b"\0\r\n\r\n", 400)):
            end = await ask(relay.url, data)
            assert end.status == status
            assert FOR_PAGES.items() <= end.headers.items()
        assert not gateway.ends


@on_both_loops
async def test_streams_both_ways_at_once():
    async with relayed(request("POST /a", STREAM, CHUNKED) + chunk(b"1")) as (client, gateway):
        assert gateway.fields[1:] == [
            ("content-type", "message/ohttp-chunked-req"),
            ("incremental", "?1"),
            ("transfer-encoding", "chunked"),
        ]
        assert await gateway.piece() == b"1"
        gateway.send(STREAM_HEAD)
        assert (await client.head()).headers["incremental"] == "?1"
        for piece in (b"2", b"3"):
            client.send(chunk(piece))
            assert await gateway.piece() == piece
            gateway.send(chunk(piece))
            assert await client.piece() == piece
        client.send(b"0\r\nTelltale: 1\r\n\r\n")
        assert await gateway.reader.readexactly(5) == b"0\r\n\r\n"
        gateway.send(chunk(b""))
        assert await client.body() == b""


async def test_get_returns_the_keys():
    async with relayed(request("GET /a", *TELLTALE, body=b"telltale")) as (client, gateway):
        assert (gateway.line, gateway.fields[1:]) == (f"GET {PATH}", [("accept", media.KEYS)])
        gateway.send(answer(200, f"Content-Type: {media.KEYS}", body=b"keys"))
        assert (await client.message()).content == b"keys"
        assert client.headers["content-type"] == media.KEYS


async def test_32_mib_passes_each_way():
    data = os.urandom(1 << 20) * 32
    async with relayed(request("POST /a", WHOLE, body=data)) as (client, gateway):
        assert gateway.headers["content-length"] == str(len(data))
        assert await gateway.body() == data
        gateway.send(answer(200, f"Content-Type: {media.RESPONSE}", body=data))
        assert (await client.message()).content == data


@on_both_loops
async def test_the_key_problem_passes_unchanged_even_in_mid_upload():
    body = json.dumps({"type": media.KEY_PROBLEM}, indent=3).encode()
    data = request("POST /a", WHOLE, body=bytes(100))
    async with relayed(data[:-50]) as (client, gateway):
        gateway.send(answer(400, f"Content-Type: {media.PROBLEM}", body=body))
        await client.message()
        assert (client.status, client.content) == (400, body)
        assert client.headers["content-type"] == media.PROBLEM
        assert "proxy-status" not in client.headers
        client.send(data[-50:] + request("GET /b"))
        assert (await client.message()).status == 404


@pytest.mark.parametrize(
    ("status", "kind", "expected"),
    [
        (200, "text/html", (502, "bad_gateway")),
        (200, media.KEYS, (502, "bad_gateway")),
        (200, media.PROBLEM, (502, "bad_gateway")),
        (307, media.RESPONSE, (502, "bad_gateway")),
        (401, "text/html", (401, "gateway_refused")),
        (415, "text/html", (502, "bad_gateway")),
        (415, media.PROBLEM, (502, "bad_gateway")),
        (429, "text/html", (502, "bad_gateway")),
        (429, media.PROBLEM, (502, "bad_gateway")),
        (599, "text/plain", (599, "gateway_refused")),
    ],
)
async def test_other_answers_are_withheld(status, kind, expected):
    async with relayed(POST) as (client, gateway):
        gateway.send(answer(status, f"Content-Type: {kind}", *TELLTALE, body=b"telltale"))
        *found, proxy_status = problem(await client.message())
        assert tuple(found) == expected
        assert proxy_status.endswith(f"; received-status={status}")
        assert "telltale" not in f"{client.content} {client.fields}"


@pytest.mark.parametrize("sent", [b"", STREAM_HEAD + chunk(b"1")], ids=["waiting", "streaming"])
@on_both_loops
async def test_a_client_that_leaves_closes_the_upstream(sent):
    async with relayed(POST) as (client, gateway):
        await gateway.body()
        if sent:
            gateway.send(sent)
            await client.head()
        client.close()
        assert await gateway.closed() == b""


@on_both_loops
async def test_a_cut_request_is_cut_upstream():
    async with relayed(request("POST /a", STREAM, CHUNKED) + chunk(b"1")) as (client, gateway):
        client.close()
        with pytest.raises(h11.RemoteProtocolError):
            await gateway.body()


@pytest.mark.parametrize("sent", [STREAM_HEAD + chunk(b"answe"), SEALED[:-1]])
@on_both_loops
async def test_a_cut_answer_is_cut_downstream(sent):
    async with relayed(POST) as (client, gateway):
        gateway.send(sent)
        gateway.close()
        assert await (await client.head()).piece() == b"answe"
        with pytest.raises(h11.RemoteProtocolError):
            await client.piece()


async def test_a_slow_reader_holds_the_gateway_back():
    async with relayed(POST) as (_, gateway):
        gateway.send(STREAM_HEAD + chunk(bytes(40 << 20)))
        assert await wire.settled(gateway.writer.transport.get_write_buffer_size) > 10 << 20


async def test_chunks_past_the_limit_are_refused_and_cut(monkeypatch):
    monkeypatch.setattr(forward, "MAX_SEALED_REQUEST", 3)
    async with relayed(request("POST /a", STREAM, CHUNKED) + chunk(b"12")) as (client, gateway):
        client.send(chunk(b"34") + chunk(b""))
        assert problem(await client.message())[:2] == (413, "too_large")
        with pytest.raises(h11.RemoteProtocolError):
            await gateway.body()


REFUSED = [
    *(
        (request(f"POST {target}", WHOLE, body=b"1"), 404, "unknown_node", "destination_not_found")
        for target in ("/", "/b", "/a/", "/a?id=1", "/a/../a", "//a", "/metrics", "/healthz")
    ),
    (request("PUT /a", WHOLE, body=b"1"), 405, "bad_method", "http_request_error"),
    (request("POST /a", body=b"1"), 415, "bad_media_type", "http_request_error"),
    (request("POST /a", WHOLE + "x", body=b"1"), 415, "bad_media_type", "http_request_error"),
    (request("POST /a", WHOLE, body=b""), 400, "bad_request", "http_request_error"),
    (request("POST /a", WHOLE, "Content-Length: 41943041"), 413, "too_large", "http_request_error"),
    (b"nonsense\r\n\r\n", 400, "bad_request", "http_request_error"),
]


async def test_its_own_refusals_never_reach_the_gateway():
    async with wire.origin() as gateway, relay_to(gateway.url) as relay:
        for data, status, code, error in REFUSED:
            found = problem(await ask(relay.url, data))
            assert found == (status, code, f"underseal-relay; error={error}"), data
        assert not gateway.ends


async def test_says_whether_a_failed_gateway_may_have_the_request():
    async def failure(url):
        async with relay_to(url) as relay:
            status, code, proxy_status = problem(await ask(relay.url, POST))
        return status, code, proxy_status.removeprefix("underseal-relay; error=")

    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        found = await failure(f"http://{sockets.address_of(sock)}")
        assert found == (502, "gateway_unreachable", "connection_refused")
        assert found[1] == Code.GATEWAY_UNREACHABLE  # The client resends on this code.
    async with wire.origin(wire.identity().server) as gateway:
        assert await failure(gateway.url) == (502, "gateway_unreachable", "tls_certificate_error")
    async with wire.origin() as gateway:
        pending = asyncio.create_task(failure(gateway.url))
        (await (await gateway.accept()).message()).close()
        assert await pending == (502, "bad_gateway", "connection_terminated")


ONCE = 0.001  # A rate that admits one request in the life of a test.


@pytest.fixture
def one_key(monkeypatch):
    monkeypatch.setattr("underseal_relay.rate.KEY_SECONDS", 1e12)


async def status(relay, *forwarded_for, source=None):
    data = request("GET /b", *(f"X-Forwarded-For: {value}" for value in forwarded_for))
    return (await ask(relay.url, data, source=source)).status


async def test_limits_each_address_and_believes_no_header(one_key):
    async with relay_to("http://127.0.0.1:1", rate=ONCE) as relay:
        assert await status(relay) == 404
        assert await status(relay, "192.0.2.1") == 429
        assert await status(relay, source="127.0.0.2") == 404
        end = await ask(relay.url, POST)
        assert (problem(end)[1], end.headers["retry-after"]) == ("rate_limited", "1000")


async def test_forgets_an_address_when_its_key_expires(monkeypatch):
    monkeypatch.setattr("underseal_relay.rate.KEY_SECONDS", 0.1)
    async with relay_to("http://127.0.0.1:1", rate=ONCE) as relay, asyncio.timeout(60):
        assert await status(relay) == 404
        while await status(relay) == 429:
            await asyncio.sleep(0.1)


async def test_rate_zero_lifts_the_limit():
    async with relay_to("http://127.0.0.1:1", rate=0) as relay:
        assert {await status(relay) for _ in range(5)} == {404}


async def test_believes_only_what_a_trusted_proxy_added(one_key):
    async with relay_to("http://127.0.0.1:1", rate=ONCE, trusted_proxies=("127.0.0.1",)) as relay:
        assert await status(relay, "192.0.2.1") == 404
        assert await status(relay, "192.0.2.2") == 404
        assert await status(relay, "192.0.2.3", "192.0.2.1") == 429
        assert await status(relay, "192.0.2.4", source="127.0.0.2") == 404
        assert await status(relay, "192.0.2.5", source="127.0.0.2") == 429


async def test_plain_http_off_loopback_is_for_the_proxies_alone(monkeypatch):
    monkeypatch.setattr(RelayConfig, "needs_proxy", lambda _: True)
    monkeypatch.setattr(forward, "_LOOPBACK", ())
    async with relay_to("http://127.0.0.1:1", rate=0, trusted_proxies=("127.0.0.2",)) as relay:
        assert await status(relay, source="127.0.0.2") == 404
        assert await status(relay, "127.0.0.2") == 403


@pytest.mark.parametrize("how", ["close", "abort"])
async def test_an_idle_connection_that_the_gateway_ended_costs_no_request(how):
    async with wire.origin() as gateway, relay_to(gateway.url) as relay:
        for _ in range(2):
            client = await connect(relay.url, POST)
            end = await (await gateway.accept()).message()
            end.send(SEALED)
            assert (await client.message()).content == b"answer"
            client.close()
            if how == "abort":
                sockets.reset_on_close(end.writer.get_extra_info("socket"))
            getattr(end.writer.transport, how)()
            await end.writer.wait_closed()


@pytest.mark.parametrize("size", [6, 30 << 20], ids=["waiting", "uploading"])
@on_both_loops
async def test_the_relay_lets_go_of_a_hung_gateway_when_the_client_hangs_up(size, monkeypatch):
    monkeypatch.setattr(forward, "SEND_TIME", 600)
    with sockets.bind("127.0.0.1:0") as hung:  # The kernel accepts, as for a stopped process.
        async with relay_to(f"http://{sockets.address_of(hung)}") as relay:
            client = await connect(relay.url, request("POST /a", WHOLE, body=bytes(size)))
            await wire.until(lambda: relay.active)
            await wire.settled(lambda: 1 + client.writer.transport.get_write_buffer_size())
            sockets.reset_on_close(client.writer.get_extra_info("socket"))
            client.writer.transport.abort()
            await wire.until(lambda: not relay.active)


async def test_an_upload_that_a_hung_gateway_does_not_read_fails(monkeypatch):
    monkeypatch.setattr(forward, "SEND_TIME", 0.1)
    with sockets.bind("127.0.0.1:0") as hung:
        async with relay_to(f"http://{sockets.address_of(hung)}") as relay:
            client = await connect(relay.url, request("POST /a", WHOLE, body=bytes(30 << 20)))
            assert problem(await client.message())[:2] == (502, "bad_gateway")
            client.writer.transport.abort()
