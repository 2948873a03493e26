"""A copy of a sealed request is refused unread, or a relay could time what is in it."""

import os

import httpx
import pytest

from support import wire
from support.service import Standard, chat, message, prompts
from underseal_core import bhttp, varint
from underseal_core.ohttp import exchange, hpke, media
from underseal_core.protocol import challenge

LONG = message(chat("x" * 40_000))  # Three chunks.


@pytest.fixture
def standard(shared):
    shared.parties["model"].received.clear()
    return Standard(shared)


@pytest.fixture
def decoded(monkeypatch):
    """The plaintext that reached the Binary HTTP decoder, which is the first to read any."""
    parts, feed = [], bhttp.RequestDecoder.feed
    monkeypatch.setattr(
        bhttp.RequestDecoder, "feed", lambda self, data: (parts.append(data), feed(self, data))[1]
    )
    return parts


def sealed_with_openers(standard, inner, chunked, kem_id=hpke.X25519):
    """Returns a sealed request, and a function that opens the answer to any copy of it."""
    request = exchange.ClientRequest(standard.key(kem_id), chunked=chunked)

    def send(body):
        opener = exchange.ClientResponse(request._exchange, None)
        return standard.open(standard.post(body, chunked), opener)

    return request.seal(inner, final=True), send


@pytest.mark.parametrize("chunked", [False, True])
def test_every_copy_gets_one_refusal_whatever_became_of_the_first(standard, decoded, chunked):
    refusals = []
    for inner, status in (
        (message(chat()), 200),
        (LONG, 200),
        (message(chat(max_tokens=9), "/v1/messages"), 200),
        (message(None, "/v1/models", "GET"), 200),
        (message(chat(model="other"), "/api/chat"), 404),
        (message(chat(temperature="hot")), 400),
        (b"not binary HTTP", 400),
    ):
        sealed, send = sealed_with_openers(standard, inner, chunked)
        assert send(sealed).status == status
        assert decoded
        decoded.clear()
        refusals.append(send(sealed))
        assert not decoded
    assert refusals[0].code == "replayed"
    assert refusals == refusals[:1] * len(refusals)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda sealed: sealed[:-1],
        lambda sealed: sealed[:17_000],
        lambda sealed: sealed[:17_000] + bytes(16) + sealed[17_016:],
        lambda sealed: sealed + bytes(20_000),
    ],
    ids=["last byte cut", "cut in the second chunk", "second chunk damaged", "lengthened"],
)
def test_a_request_that_the_relay_spoiled_is_not_read_again(standard, shared, decoded, spoil):
    sealed, send = sealed_with_openers(standard, LONG, chunked=True)
    standard.post(spoil(sealed), chunked=True)
    decoded.clear()
    standard.post(spoil(sealed), chunked=True)
    assert send(sealed).code == "replayed"
    assert not decoded
    assert not prompts(shared)


async def test_a_copy_of_a_request_that_is_still_arriving_is_not_read(standard, shared, decoded):
    sealed, send = sealed_with_openers(standard, LONG, chunked=True)
    line, kind = f"POST {httpx.URL(standard.url).path}", media.CHUNKED_REQUEST
    post = wire.request(line, f"Content-Type: {kind}", body=sealed)
    first = await wire.connect(standard.url, post[:-1])
    await wire.until(lambda: sum(map(len, decoded)) == 2 * 16384)
    decoded.clear()
    assert send(sealed).code == "replayed"
    assert not decoded
    first.send(post[-1:])
    await first.message()
    first.close()
    assert len(prompts(shared)) == 1


@pytest.mark.parametrize("kem_id", hpke.KEMS)
def test_no_other_form_of_a_request_is_read(standard, decoded, kem_id):
    sealed, send = sealed_with_openers(standard, LONG, True, kem_id)
    assert send(sealed).status == 200
    decoded.clear()

    # The lengths of chunks are not authenticated, and each can be written in several ways.
    end = 7 + hpke.KEMS[kem_id].enc_size
    length, start = varint.decode(sealed, end)
    assert send(sealed[:end] + (length | 3 << 62).to_bytes(8) + sealed[start:]).code == "replayed"

    # This other point gives the same Diffie-Hellman value, but the KEM hashes its bytes too.
    if kem_id == hpke.P256:
        prime = 2**256 - 2**224 + 2**192 + 2**96 - 1
        twin = (prime - int.from_bytes(sealed[end - 32 : end])).to_bytes(32)
    else:
        twin = bytes([sealed[end - 1] ^ 0x80])
    response = standard.post(sealed[: end - len(twin)] + twin + sealed[end:], chunked=True)
    assert response.json()["type"] == media.KEY_PROBLEM
    assert not decoded


@pytest.mark.parametrize("chunked", [False, True])
def test_what_never_opened_does_not_use_up_a_request(standard, chunked):
    sealed, send = sealed_with_openers(standard, LONG, chunked)
    assert standard.post(sealed[:100] + bytes(16) + sealed[116:], chunked).status_code == 400
    assert send(sealed).status == 200


def test_a_challenge_is_answered_again_and_takes_no_memory(standard, shared):
    sealed, opener = challenge.seal(os.urandom(32), 1 << 22)
    (generation,) = shared.parties["node-1"].keys.live
    before = len(generation.seen)
    standard.post(sealed)
    assert standard.open(standard.post(sealed), opener).status == 200
    assert len(generation.seen) == before
