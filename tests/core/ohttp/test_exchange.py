import dataclasses
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.sealing import cuts, drain, every_split, exchange, server_request, split
from underseal_core import varint
from underseal_core.errors import DecryptionError, FormatError, TooLarge, Truncated, WrongKey
from underseal_core.ohttp import hpke
from underseal_core.ohttp.exchange import ClientRequest
from underseal_core.ohttp.framing import MAX_CHUNK
from underseal_core.ohttp.keyconfig import GatewayKey

KEYS = {kem_id: GatewayKey.generate(1, kem_id) for kem_id in hpke.KEMS}
KEY = KEYS[hpke.X25519]
PREFIX = 7 + 32

both_forms = pytest.mark.parametrize("chunked", [False, True], ids=["whole", "chunked"])


def seal(sealer, chunked):
    first = sealer.seal(b"one", final=False) + sealer.seal(b"two", final=False) if chunked else b""
    return first + sealer.seal(b"end" if chunked else b"onetwoend", final=True)


def request_message(chunked):
    sealed = seal(ClientRequest(KEY.config, chunked=chunked), chunked)
    return server_request(KEY, chunked=chunked), sealed


def response_message(chunked):
    server, client = exchange(KEY, chunked=chunked)
    return client, seal(server, chunked)


both_directions = pytest.mark.parametrize("message", [request_message, response_message])


@both_forms
@pytest.mark.parametrize("aead_id", hpke.AEADS)
@pytest.mark.parametrize("kdf_id", hpke.KDFS)
@pytest.mark.parametrize("kem_id", hpke.KEMS)
def test_every_suite(kem_id, kdf_id, aead_id, chunked):
    config = dataclasses.replace(KEYS[kem_id].config, suites=((kdf_id, aead_id),))
    server, client = exchange(GatewayKey(config, KEYS[kem_id].private_key), chunked=chunked)
    sealed = server.seal(b"answer", final=True)
    nonce_size = 16 if aead_id == hpke.AES_128_GCM else 32
    assert len(sealed) == nonce_size + chunked + len(b"answer") + 16
    assert drain(client, [sealed]) == b"answer"


@both_forms
@both_directions
def test_every_split(message, chunked):
    for index in range(len(message(chunked)[1]) + 2):
        reader, sealed = message(chunked)
        assert drain(reader, list(every_split(sealed))[index]) == b"onetwoend"


@both_forms
@both_directions
def test_a_cut_at_any_offset(message, chunked):
    for size in range(len(message(chunked)[1])):
        reader, sealed = message(chunked)
        with pytest.raises((Truncated, DecryptionError)):
            drain(reader, [sealed[:size]])


@both_forms
@both_directions
def test_a_change_at_any_offset(message, chunked):
    for offset in range(len(message(chunked)[1])):
        reader, sealed = message(chunked)
        changed = sealed[:offset] + bytes([sealed[offset] ^ 0x80]) + sealed[offset + 1 :]
        with pytest.raises(FormatError):
            drain(reader, [changed])


@both_forms
@both_directions
def test_trailing_bytes(message, chunked):
    reader, sealed = message(chunked)
    with pytest.raises(DecryptionError):
        drain(reader, [sealed, b"\0"])


@given(
    st.lists(st.sampled_from([0, 1, 47, 48, 16367, 16368, 16384, 16385, 32768]), max_size=5), cuts
)
def test_any_writes_and_reads(sizes, offsets):
    *writes, last = [random.Random(size).randbytes(size) for size in [0, *sizes]]
    request = ClientRequest(KEY.config, chunked=True), server_request(KEY, chunked=True)
    for writer, reader in (request, exchange(KEY, chunked=True)):
        sealed = b"".join(writer.seal(data, final=False) for data in writes)
        sealed += writer.seal(last, final=True)
        assert drain(reader, split(sealed, offsets)) == b"".join(writes) + last


def test_a_chunk_is_given_as_soon_as_it_is_whole():
    server, client = exchange(KEY, chunked=True)
    for data in (b"one", b"two"):
        sealed = server.seal(data, final=False)
        assert client.feed(sealed[:-1]) == b""
        assert client.feed(sealed[-1:]) == data


def test_an_end_between_chunks_is_truncation():
    server, client = exchange(KEY, chunked=True)
    assert client.feed(server.seal(b"data: [DONE]\n\n", final=False))
    with pytest.raises(Truncated):
        client.finish()


def test_a_final_chunk_too_short_for_its_tag_is_truncation():
    server, client = exchange(KEY, chunked=True)
    with pytest.raises(Truncated):
        drain(client, [server.seal(b"", final=True)[:-1]])


@pytest.mark.parametrize(
    "arrange",
    [
        lambda one, two, end: two + one + end,
        lambda one, two, end: one + end,
        lambda one, two, end: one + one + two + end,
        lambda one, two, end: one + b"\0" + two[1:],
        lambda one, two, end: one + two + varint.encode(len(end) - 1) + end[1:],
    ],
    ids=["swapped", "dropped", "repeated", "made final", "made non-final"],
)
def test_order_and_finality_are_authenticated(arrange):
    server, client = exchange(KEY, chunked=True)
    nonce = server.seal(b"", final=False)
    chunks = [server.seal(data, final=data == b"end") for data in (b"one", b"two", b"end")]
    with pytest.raises(DecryptionError):
        drain(client, [nonce + arrange(*chunks)])


def test_lengths_may_be_longer_than_needed():
    server, client = exchange(KEY, chunked=True)
    nonce = server.seal(b"", final=False)
    chunks = server.seal(b"one", final=False), server.seal(b"end", final=True)
    sealed = nonce + b"".join(varint.encode_wide(chunk[0]) + chunk[1:] for chunk in chunks)
    assert drain(client, list(every_split(sealed))[-1]) == b"oneend"


def test_an_empty_write_makes_no_chunk():
    server, _ = exchange(KEY, chunked=True)
    server.seal(b"one", final=False)
    assert server.seal(b"", final=False) == server.seal_frames(b"", 1024) == b""


def test_an_empty_chunk_is_refused_though_its_tag_is_good():
    server, client = exchange(KEY, chunked=True)
    with pytest.raises(DecryptionError, match="empty"):
        client.feed(server.seal(b"", final=False) + b"\x10" + server._cipher(b"", b""))


@pytest.mark.parametrize("start", [varint.encode(MAX_CHUNK + 17), b"\0" + bytes(MAX_CHUNK + 17)])
def test_a_long_chunk_is_refused_before_its_end(start):
    server, client = exchange(KEY, chunked=True)
    client.feed(server.seal(b"one", final=False) + start[:-1])
    with pytest.raises(TooLarge):
        client.feed(start[-1:])


def test_frames_are_equal_chunks():
    server, client = exchange(KEY, chunked=True)
    client.feed(server.seal(b"", final=False))
    sealed = server.seal_frames(b"a" * 1024 + b"b" * 1024 + b"c", 1024)
    assert [client.feed(piece) for piece in split(sealed, [1042, 2084])] == [
        b"a" * 1024,
        b"b" * 1024,
        b"c",
    ]
    with pytest.raises(ValueError, match="a chunk holds"):
        server.seal_frames(b"a", MAX_CHUNK + 1)


@both_forms
def test_the_limit_counts_sealed_bytes(chunked):
    _, sealed = request_message(chunked)
    assert drain(server_request(KEY, chunked=chunked, limit=len(sealed)), [sealed])
    server = server_request(KEY, chunked=chunked, limit=len(sealed) - 1)
    server.feed(sealed[:-1])
    with pytest.raises(TooLarge):
        server.feed(sealed[-1:])

    server, client = exchange(KEY, chunked=chunked, limit=100)
    with pytest.raises(TooLarge):
        client.feed(server.seal(bytes(100), final=True))


def test_a_request_past_the_limit_can_get_a_sealed_refusal():
    client = ClientRequest(KEY.config, chunked=True)
    server = server_request(KEY, chunked=True, limit=20_000)
    with pytest.raises(TooLarge):
        server.feed(client.seal(bytes(50_000), final=True))
    assert drain(client.response(), [server.response().seal(b"413", final=True)]) == b"413"


@pytest.mark.parametrize(
    "header", ["02 0020 0001 0001", "01 0010 0001 0001", "01 0020 0002 0001", "01 0020 0001 ffff"]
)
def test_a_header_not_on_offer_is_refused_at_once(header):
    with pytest.raises(WrongKey):
        server_request(KEY, chunked=True).feed(bytes.fromhex(header))


@pytest.mark.parametrize("key", KEYS.values())
def test_a_bad_enc(key):
    header = ClientRequest(key.config, chunked=True).seal(b"", final=False)[:7]
    with pytest.raises(WrongKey):
        server_request(key, chunked=True).feed(
            header + bytes(hpke.KEMS[key.config.kem_id].enc_size)
        )


@both_forms
@pytest.mark.parametrize("kem_id", hpke.KEMS)
def test_nothing_is_sealed_for_a_request_to_a_stale_key(kem_id, chunked):
    stale = GatewayKey.generate(1, kem_id)
    server = server_request(KEYS[kem_id], chunked=chunked)
    with pytest.raises(WrongKey):
        drain(server, [seal(ClientRequest(stale.config, chunked=chunked), chunked)])
    assert not server.authenticated
    with pytest.raises(RuntimeError):
        server.response()


def test_damage_after_the_first_chunk_is_not_a_wrong_key():
    server, sealed = request_message(True)
    with pytest.raises(DecryptionError) as caught:
        drain(server, [sealed[:-1] + bytes([sealed[-1] ^ 1])])
    assert not isinstance(caught.value, WrongKey)
    assert server.authenticated


@pytest.mark.parametrize(
    ("kem_id", "public_key"),
    [(hpke.X25519, bytes(32)), (hpke.P256, b"\4" + bytes(64)), (hpke.XWING, b"\xff" * 1216)],
)
def test_a_bad_public_key(kem_id, public_key):
    with pytest.raises(FormatError, match="public key"):
        ClientRequest(dataclasses.replace(KEYS[kem_id].config, public_key=public_key), chunked=True)


@both_forms
def test_a_response_opens_only_for_its_request(chunked):
    _, sealed = response_message(chunked)
    other, _ = response_message(chunked)
    with pytest.raises(DecryptionError):
        drain(other, [sealed])


@pytest.mark.parametrize("key", KEYS.values())
def test_each_request_has_a_fresh_ephemeral_key(key):
    first, second = (ClientRequest(key.config, chunked=True).seal(b"", final=False) for _ in "12")
    assert first[7:39] != second[7:39]
    assert first[-32:] != second[-32:]


def test_a_replay_is_answered_under_another_key():
    _, sealed = request_message(False)
    ciphertexts = set()
    for _ in range(2):
        server = server_request(KEY, chunked=False)
        drain(server, [sealed])
        assert server.enc == sealed[7:PREFIX]
        ciphertexts.add(server.response().seal(b"answer", final=True)[16:])
    assert len(ciphertexts) == 2


@both_forms
def test_contexts_serve_once(chunked):
    client, server = (
        ClientRequest(KEY.config, chunked=chunked),
        server_request(KEY, chunked=chunked),
    )
    drain(server, [client.seal(b"request", final=True)])
    client.response()
    response = server.response()
    response.seal(b"answer", final=True)
    for again in (
        client.response,
        server.response,
        lambda: client.seal(b"more", final=True),
        lambda: response.seal(b"more", final=True),
        lambda: response.seal_frames(b"more", 4),
    ):
        with pytest.raises(RuntimeError):
            again()
    with pytest.raises(FormatError, match="already"):
        server.feed(b"more")


def test_a_whole_message_has_no_chunks():
    with pytest.raises(RuntimeError, match="one final call"):
        ClientRequest(KEY.config, chunked=False).seal(b"part", final=False)


def test_a_context_is_dead_after_an_error():
    server, client = exchange(KEY, chunked=True)
    client.feed(server.seal(b"one", final=False))
    lost = server.seal(b"two", final=False)
    with pytest.raises(DecryptionError):
        client.feed(lost[:1] + bytes(len(lost) - 1))
    # The nonce has moved on, so the next chunk would open and hide the gap.
    with pytest.raises(FormatError, match="already"):
        client.feed(server.seal(b"three", final=False))
    with pytest.raises(FormatError, match="already"):
        client.finish()
