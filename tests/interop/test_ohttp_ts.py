"""Our codecs against npm's ohttp-ts, in both roles."""

import asyncio
import dataclasses
import itertools
import random
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web

from support import ohttp_ts
from support.sealing import LIMIT, drain
from underseal_core import bhttp
from underseal_core.cover import padding
from underseal_core.ohttp import exchange, hpke, keyconfig, media
from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_net.server import serve
from underseal_relay.config import RelayConfig
from underseal_relay.relay import running

KEYS = {n: GatewayKey.generate(n, kem_id) for n, kem_id in enumerate(hpke.KEMS, 1)}
KEY_LIST = keyconfig.encode_list(key.config for key in KEYS.values())
TARGET = "https://target.invalid/echo?x=1"
BODY = random.Random(0).randbytes(40_000)

both_forms = pytest.mark.parametrize("chunked", [False, True], ids=["whole", "chunked"])
every_suite = pytest.mark.parametrize(
    ("kem", "aead"), list(itertools.product(hpke.KEMS, hpke.AEADS))
)
edge_sizes = pytest.mark.parametrize("size", [0, 1, 16384, 3 << 20])


@pytest.fixture(scope="module")
def their_gateway():
    with ohttp_ts.gateway() as gateway:
        yield gateway


@pytest.fixture(scope="module")
def their_client():
    with ohttp_ts.client() as client:
        yield client


@pytest.fixture(scope="module")
def http():
    with httpx.Client(trust_env=False, timeout=60) as client:
        yield client


def send(http, gateway, path, body, *, chunked, kem=hpke.XWING, aead=hpke.AES_128_GCM):
    """Return a decoder, and the content as it arrives."""
    config = next(c for c in keyconfig.decode_list(gateway.keys) if c.kem_id == kem)
    assert (hpke.HKDF_SHA256, aead) in config.suites
    config = dataclasses.replace(config, suites=((hpke.HKDF_SHA256, aead),))
    head = bhttp.RequestHead("POST", "https", "target.invalid", path, [("x-test", "a b")])
    request = exchange.ClientRequest(config, chunked=chunked)
    sealed = request.seal(padding.pad(bhttp.encode(head, body)), final=True)
    headers = {"content-type": media.CHUNKED_REQUEST if chunked else media.REQUEST}
    response, decoder = request.response(), bhttp.ResponseDecoder()

    def pieces():
        with http.stream("POST", gateway.url, content=sealed, headers=headers) as outer:
            assert outer.status_code == 200, outer.read()
            expected = media.CHUNKED_RESPONSE if chunked else media.RESPONSE
            assert outer.headers["content-type"] == expected
            for data in outer.iter_raw():
                yield decoder.feed(response.feed(data))
        yield drain(decoder, [response.finish()])

    return decoder, filter(None, pieces())


@both_forms
@every_suite
def test_our_client(http, their_gateway, kem, aead, chunked):
    decoder, pieces = send(
        http, their_gateway, "/echo?x=1", BODY, chunked=chunked, kem=kem, aead=aead
    )
    assert b"".join(pieces) == BODY
    assert decoder.head.status == 201
    assert dict(decoder.head.fields) == {"x-method": "POST", "x-url": TARGET, "x-test": "a b"}


@both_forms
@edge_sizes
def test_our_client_at_each_size(http, their_gateway, size, chunked):
    _, pieces = send(http, their_gateway, "/", b"x" * size, chunked=chunked)
    assert b"".join(pieces) == b"x" * size


def test_our_client_reads_a_stream_as_it_comes(http, their_gateway):
    _, pieces = send(http, their_gateway, "/stream", b"", chunked=True)
    assert next(pieces) == b"first"
    list(send(http, their_gateway, "/release", b"", chunked=False)[1])
    assert b"".join(pieces) == b"second"


@pytest.fixture
async def our_gateway():
    """Echoes a body. For /stream it then waits for `released`, and for /cut it stops there."""
    state = SimpleNamespace(released=asyncio.Event())

    async def handle(outer):
        chunked = outer.content_type == media.CHUNKED_REQUEST
        request = exchange.ServerRequest(KEYS, chunked=chunked, limit=LIMIT)
        decoder = bhttp.RequestDecoder(LIMIT)
        sealed = [data async for data in outer.content.iter_any()]
        body = drain(decoder, [drain(request, sealed)])
        state.head, state.header = decoder.head, b"".join(sealed)[:7]
        head, response = bhttp.ResponseHead(201, [("x-test", "c d")]), request.response()
        if not chunked:
            answer = response.seal(padding.pad(bhttp.encode(head, body)), final=True)
            return web.Response(body=answer, content_type=media.RESPONSE)

        stream = web.StreamResponse(headers={"content-type": media.CHUNKED_RESPONSE})
        await stream.prepare(outer)
        start = bhttp.encode_head(head) + bhttp.encode_content(body)
        await stream.write(response.seal(start, final=False))
        if decoder.head.path == "/stream":
            await state.released.wait()
        if decoder.head.path != "/cut":
            await stream.write(response.seal(bhttp.encode_end(), final=True))
        return stream

    async with serve(handle, "127.0.0.1:0") as server:
        state.url = server.url
        yield state


async def call(client, gateway, body, target=TARGET, keys=KEY_LIST, **options):
    answer = await asyncio.to_thread(client.call, keys, gateway.url, target, body, **options)
    return answer, await asyncio.to_thread(answer.read)


@both_forms
@every_suite
async def test_our_server(their_client, our_gateway, kem, aead, chunked):
    options = {"chunked": chunked, "kem": kem, "aead": aead, "headers": {"x-test": "a b"}}
    answer, body = await call(their_client, our_gateway, BODY, **options)
    assert (answer.status, answer.headers, body) == (201, {"x-test": "c d"}, BODY)
    assert our_gateway.head == (
        "POST",
        "https",
        "target.invalid",
        "/echo?x=1",
        (("x-test", "a b"),),
    )
    assert our_gateway.header[1:] == kem.to_bytes(2) + b"\0\1" + aead.to_bytes(2)


@both_forms
@edge_sizes
async def test_our_server_at_each_size(their_client, our_gateway, size, chunked):
    _, body = await call(their_client, our_gateway, b"x" * size, chunked=chunked)
    assert body == b"x" * size


async def test_our_server_streams(their_client, our_gateway):
    arguments = KEY_LIST, our_gateway.url, "https://target.invalid/stream", b"first"
    answer = await asyncio.to_thread(their_client.call, *arguments, chunked=True)
    assert await asyncio.to_thread(next, answer.pieces) == b"first"
    our_gateway.released.set()
    assert await asyncio.to_thread(answer.read) == b""


async def test_their_client_misses_our_final_chunk(their_client, our_gateway):
    with pytest.raises(ohttp_ts.PeerError):
        await call(their_client, our_gateway, b"x", "https://target.invalid/cut", chunked=True)


@pytest.mark.parametrize("order", list(itertools.permutations(KEYS)))
async def test_their_client_finds_its_kem_in_any_order(their_client, our_gateway, order):
    keys = keyconfig.encode_list(KEYS[key_id].config for key_id in order)
    for key_id, key in KEYS.items():
        await call(their_client, our_gateway, b"x", keys=keys, chunked=False, kem=key.config.kem_id)
        assert our_gateway.header[0] == key_id


async def test_their_client_takes_the_first_key_of_its_kem(their_client, our_gateway):
    retiring = GatewayKey.generate(9, hpke.X25519).config
    await call(
        their_client,
        our_gateway,
        b"x",
        keys=KEY_LIST + keyconfig.encode_list([retiring]),
        chunked=False,
    )
    assert our_gateway.header[0] != retiring.key_id


@pytest.fixture
async def relayed(their_gateway):
    """Their gateway, as it looks through our relay."""
    config = RelayConfig(version=1, nodes={"peer": their_gateway.url}, listen="127.0.0.1:0")
    async with running(config) as relay, httpx.AsyncClient(trust_env=False) as http:
        url = f"{relay.url}/peer"
        yield ohttp_ts.Gateway(url, (await http.get(url)).raise_for_status().content)


@both_forms
async def test_our_relay_carries_their_client_to_their_gateway(their_client, relayed, chunked):
    answer, body = await call(their_client, relayed, BODY, keys=relayed.keys, chunked=chunked)
    assert (answer.status, answer.headers["x-url"], body) == (201, TARGET, BODY)


async def test_our_relay_carries_their_stream_as_it_comes(
    http, their_client, their_gateway, relayed
):
    def read():
        target = "https://target.invalid/stream"
        answer = their_client.call(relayed.keys, relayed.url, target, chunked=True)
        assert next(answer.pieces) == b"first"
        list(send(http, their_gateway, "/release", b"", chunked=False)[1])
        assert answer.read() == b"second"

    await asyncio.to_thread(read)
