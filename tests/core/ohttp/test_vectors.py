"""Published vectors and other implementations' recordings, from HPKE up to Binary HTTP."""

from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import hpke as one_shot
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pyhpke import AEADId, CipherSuite, KDFId, KEMId, KEMKeyPair
from pyhpke.kem_primitives import x25519

from support.data import data_json
from support.sealing import drain, every_split, server_request
from underseal_core import bhttp
from underseal_core.errors import FormatError
from underseal_core.ohttp import exchange, hpke, keyconfig
from underseal_core.ohttp.keyconfig import GatewayKey

unhex = bytes.fromhex

RFC9180 = data_json("ohttp/rfc9180-base.json")["vectors"]
HPKE_PQ = data_json("ohttp/hpke-pq-647a.json")["vectors"]
XWING = data_json("ohttp/xwing-kem.json")["vectors"]
WHOLE = data_json("ohttp/rfc9458-appendix-a.json")
CHUNKED = data_json("ohttp/chunked-ohttp-08-appendix-a.json")
PEERS = data_json("ohttp/peer-exchanges.json")
RFC9292 = data_json("ohttp/rfc9292-examples.json")["vectors"]


def fix_ephemeral_key(monkeypatch, sk):
    key = X25519PrivateKey.from_private_bytes(sk)
    monkeypatch.setattr(
        x25519,
        "X25519PrivateKey",
        SimpleNamespace(
            generate=lambda: key, from_private_bytes=X25519PrivateKey.from_private_bytes
        ),
    )


def suite_of(vector):
    return hpke.suite(vector["kem_id"], vector["kdf_id"], vector["aead_id"]).hpke


def check_recipient(vector):
    key = GatewayKey.from_private_bytes(1, vector["kem_id"], unhex(vector["skRm"]))
    assert key.config.public_key.hex() == vector["pkRm"]
    enc = unhex(vector["enc"])
    kem = hpke.KEMS[vector["kem_id"]]
    assert len(enc) == kem.enc_size
    assert kem.algorithm.decap(enc, key.private_key).hex() == vector["shared_secret"]
    return key, enc


def check_context(vector, context, step):
    """`step` takes an encryption, and is given a dummy for each one that the vector leaves out."""
    sequence = 0
    for encryption in vector["encryptions"]:
        while sequence < encryption["seq"]:
            nonce = int(vector["base_nonce"], 16) ^ sequence
            aead = hpke.AEADS[vector["aead_id"]](unhex(vector["key"]))
            step(b"", b"", aead.encrypt(nonce.to_bytes(12), b"", b""))
            sequence += 1
        step(*(unhex(encryption[name]) for name in ("pt", "aad", "ct")))
        sequence += 1
    for export in vector["exports"]:
        value = context.export(unhex(export["exporter_context"]), export["L"])
        assert value.hex() == export["exported_value"]


@pytest.mark.parametrize("vector", RFC9180 + [v for v in HPKE_PQ if v["kdf_id"] in hpke.KDFS])
def test_hpke_recipient(vector):
    key, enc = check_recipient(vector)
    context = suite_of(vector).create_recipient_context(enc, key.private_key, unhex(vector["info"]))

    def step(plaintext, aad, ciphertext):
        assert context.open(ciphertext, aad) == plaintext

    check_context(vector, context, step)


@pytest.mark.parametrize("vector", RFC9180)
def test_hpke_sender(vector):
    suite = suite_of(vector)
    ephemeral = KEMKeyPair(
        suite.kem.deserialize_private_key(unhex(vector["skEm"])),
        suite.kem.deserialize_public_key(unhex(vector["pkEm"])),
    )
    public_key = hpke.public_key(vector["kem_id"], unhex(vector["pkRm"]))
    enc, context = suite.create_sender_context(public_key, unhex(vector["info"]), eks=ephemeral)
    assert enc.hex() == vector["enc"]

    def step(plaintext, aad, ciphertext):
        assert context.seal(plaintext, aad) == ciphertext

    check_context(vector, context, step)


@pytest.mark.parametrize(
    "vector",
    HPKE_PQ
    + [
        {"kem_id": hpke.XWING, "skRm": v["sk"], "pkRm": v["pk"], "enc": v["ct"]}
        | {"shared_secret": v["ss"]}
        for v in XWING
    ],
)
def test_xwing_key_and_decapsulation(vector):
    check_recipient(vector)


def test_xwing_encapsulation_opens_in_another_implementation():
    # ML-KEM takes no seed for encapsulation, so no vector can check this direction.
    key = GatewayKey.generate(1, hpke.XWING)
    suite = hpke.suite(hpke.XWING, hpke.HKDF_SHA256, hpke.AES_128_GCM).hpke
    public_key = hpke.public_key(hpke.XWING, key.config.public_key)
    enc, context = suite.create_sender_context(public_key, b"info")
    theirs = one_shot.Suite(
        one_shot.KEM.MLKEM768_X25519, one_shot.KDF.HKDF_SHA256, one_shot.AEAD.AES_128_GCM
    )
    private_key = one_shot.MLKEM768X25519PrivateKey(*key.private_key.raw[:2])
    assert theirs.decrypt(enc + context.seal(b"hello"), private_key, info=b"info") == b"hello"


@pytest.mark.parametrize("vector", [WHOLE, CHUNKED], ids=["whole", "chunked"])
def test_ohttp_appendix(vector, monkeypatch):
    chunked = vector is CHUNKED
    key = GatewayKey.from_private_bytes(1, hpke.X25519, unhex(vector["sk_r"]))
    (config,) = keyconfig.decode_list(unhex(vector["derived_ohttp_keys_list"]))
    assert config.public_key == key.config.public_key
    assert keyconfig.encode_list([config]).hex() == vector["derived_ohttp_keys_list"]
    fix_ephemeral_key(monkeypatch, unhex(vector["sk_e"]))
    nonce = unhex(vector["response_nonce"])
    monkeypatch.setattr("secrets.token_bytes", {len(nonce): nonce}.get)

    def sealed(sealer, name):
        chunks = vector.get(f"{name}_chunks", [{"plaintext": vector[name], "final": True}])
        return b"".join(sealer.seal(unhex(c["plaintext"]), final=c["final"]) for c in chunks)

    client = exchange.ClientRequest(config, chunked=chunked)
    request = sealed(client, "request")
    assert request.hex() == vector["encapsulated_request"]
    server = server_request(key, chunked=chunked)
    assert drain(server, [request]).hex() == vector["request"]
    assert (server.key_id, server.enc.hex()) == (1, vector["enc"])
    response = sealed(server.response(), "response")
    assert response.hex() == vector["encapsulated_response"]
    assert drain(client.response(), [response]).hex() == vector["response"]


def derived_key(key_id, kem_id, ikm):
    kem = CipherSuite.new(KEMId(kem_id), KDFId.HKDF_SHA256, AEADId.AES128_GCM).kem
    sk = kem.derive_key_pair(unhex(ikm)).private_key.to_private_bytes()[-32:]
    return GatewayKey.from_private_bytes(key_id, kem_id, sk)


@pytest.mark.parametrize("vector", PEERS["key_configs"])
def test_peer_key_config(vector):
    bare = unhex(vector["key_config"])
    (config,) = keyconfig.decode_list(len(bare).to_bytes(2) + bare)
    key = derived_key(config.key_id, config.kem_id, vector["ikm_r"])
    assert config.public_key == key.config.public_key
    assert config.encode() == bare


@pytest.mark.parametrize("vector", PEERS["exchanges"])
def test_peer_exchange(vector):
    key = derived_key(vector["key_id"], vector["kem_id"], vector["ikm_r"])
    server = server_request(key, chunked=vector["chunked"])
    assert drain(server, [unhex(vector["encapsulated_request"])]).hex() == vector["request"]
    if "response" in vector:
        # The client's ephemeral key was not recorded, but both ends export the same secret.
        client = exchange.ClientResponse(server._exchange, None)
        assert drain(client, [unhex(vector["encapsulated_response"])]).hex() == vector["response"]


def meaning(vector):
    decoded = vector["decoded"]
    fields = tuple(map(tuple, decoded["headers"]))
    if decoded["kind"] == "request":
        control = (decoded[name] for name in ("method", "scheme", "authority", "path"))
        head = bhttp.RequestHead(*control, fields)
    else:
        head = bhttp.ResponseHead(decoded["status"], fields)
    return head, unhex(decoded["content_hex"]), tuple(map(tuple, decoded["trailers"]))


def decode(vector, pieces):
    is_request = vector["decoded"]["kind"] == "request"
    decoder = bhttp.RequestDecoder(1000) if is_request else bhttp.ResponseDecoder()
    content = drain(decoder, pieces)
    return decoder.head, content, decoder.trailers


@pytest.mark.parametrize("vector", RFC9292)
def test_binary_http_decodes(vector):
    data = unhex(vector["hex"])
    for pieces in every_split(data):
        assert decode(vector, pieces) == meaning(vector)
    shortest = len(data) - vector["removable_trailing_bytes"]
    for size in range(shortest, len(data)):
        assert decode(vector, [data[:size]]) == meaning(vector)
    with pytest.raises(FormatError):
        decode(vector, [data[: shortest - 1]])


@pytest.mark.parametrize("vector", RFC9292)
def test_binary_http_encodes(vector):
    head, content, trailers = meaning(vector)
    if vector["framing_indicator"] < 2:
        ours = bhttp.encode(head, content, trailers)
    else:
        ours = bhttp.encode_head(head) + bhttp.encode_content(content) + bhttp.encode_end(trailers)
    ours += bytes(vector["padding_bytes"])
    theirs = unhex(vector["hex"]) + bytes(vector["omitted_empty_sections"])
    if vector["decoded"].get("informational"):
        # We send none, so leave out all between the indicator and the final status.
        theirs = theirs[:1] + theirs[theirs.index(b"\x40\xc8") :]
    assert ours == theirs
