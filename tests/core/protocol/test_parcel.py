import random
import tracemalloc
import zlib

import msgspec
import pytest
from msgspec.structs import replace

from support.evidence import patch, real, real_tdx
from support.vectors import vector
from underseal_core.attestation import nvidia
from underseal_core.errors import FormatError, TooLarge
from underseal_core.protocol import parcel
from underseal_core.protocol.compression import inflate
from underseal_core.protocol.constants import MAX_EVIDENCE
from underseal_core.protocol.evidence import Evidence, GpuEvidence, NonceProof

EVIDENCE = msgspec.convert(vector("evidence-tdx")["input"]["evidence"], Evidence)


def test_each_client_of_a_batch_gets_its_own_proof():
    for index in (0, 1, 300):
        own = replace(EVIDENCE, nonce=NonceProof(index, 400, (bytes([index % 256]) * 32,) * 9))
        assert parcel.unpack(parcel.pack(own), {})[0] == own


def test_a_part_travels_once_and_a_brief_parcel_has_none():
    collateral = EVIDENCE.quote.collateral.encode()
    assert EVIDENCE.gpu.boot_quote.collateral.encode() == collateral
    assert zlib.decompress(parcel.pack(EVIDENCE)).count(collateral) == 1
    brief = parcel.pack(EVIDENCE, brief=True)
    assert msgspec.msgpack.decode(zlib.decompress(brief))["parts"] == []
    parts = parcel.unpack(parcel.pack(EVIDENCE), {})[1]
    for lacking in parts:
        with pytest.raises(parcel.MissingPart):
            parcel.unpack(brief, {name: part for name, part in parts.items() if name != lacking})


@pytest.mark.parametrize(
    ("name", "field"), [("evidence-tdx", "collateral"), ("evidence-snp", "crl")]
)
def test_collateral_that_is_held_stands_in_for_another_copy(name, field):
    first = msgspec.convert(vector(name)["input"]["evidence"], Evidence)
    parts = parcel.unpack(parcel.pack(first), {})[1]
    own = replace(first.quote, raw=b"another machine's")
    later = replace(own, **{field: getattr(own, field)[1:]})
    brief = parcel.pack(replace(first, quote=later), brief=True)
    assert parcel.unpack(brief, parts, first.quote)[0] == replace(first, quote=own)
    with pytest.raises(parcel.MissingPart):
        parcel.unpack(brief, parts)


def test_a_stream_must_be_whole_and_alone():
    data = zlib.compress(b"some evidence")
    assert inflate(data, 13, "it") == b"some evidence"
    for wrong in (*(data[:end] for end in range(len(data))), data + b"\0", data + data):
        with pytest.raises(FormatError):
            inflate(wrong, 13, "it")
    with pytest.raises(TooLarge):
        inflate(data, 12, "it")


def test_inflating_stops_at_the_limit():
    bomb = zlib.compress(bytes(16 * MAX_EVIDENCE), 1)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            parcel.unpack(bomb, {})
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_EVIDENCE
    finally:
        tracemalloc.stop()


def test_a_long_statement_is_refused_unread():
    assert parcel.unpack(parcel.pack(replace(EVIDENCE, statement=bytes(64 << 10))), {})
    with pytest.raises(FormatError):
        parcel.unpack(parcel.pack(replace(EVIDENCE, statement=bytes((64 << 10) + 1))), {})


def test_a_part_that_is_named_many_times_counts_each_time():
    tiles = dict.fromkeys(map(str, range(5)), bytes(1 << 20))
    with pytest.raises(TooLarge):
        parcel.unpack(parcel.pack(replace(EVIDENCE, log=replace(EVIDENCE.log, tiles=tiles))), {})


@pytest.mark.parametrize(
    "plain", [b"", b"\x81\xa3\x1b[H\x01", b"\x91" * 99999, b"\xdd" + b"\xff" * 4], ids=len
)
def test_an_error_quotes_nothing(plain):
    with pytest.raises(FormatError, match=r"^the evidence is not in a known format$"):
        parcel.unpack(zlib.compress(plain), {})


@pytest.mark.parametrize("gpus", ["1gpu", "8gpu"])
def test_the_size_with_real_quotes_collateral_and_tokens(gpus):
    boot = real_tdx("secretvm/tdx_gpu_quote.hex")
    # A fresh quote differs from the boot quote in its reportData and its signature.
    fresh = replace(boot, raw=patch(boot.raw, 568, random.Random(1).randbytes(132)))
    token = nvidia.token_from(
        real(f"nvidia/nras_pass_{gpus}_response.json"), real("nvidia/jwks_2026-06-29.json")
    )
    evidence = replace(EVIDENCE, quote=fresh, gpu=GpuEvidence(boot, token))
    assert len(parcel.pack(evidence)) < 24_000
    assert len(parcel.pack(evidence, brief=True)) < 10_000


def test_a_few_bytes_cannot_ask_for_millions_of_digests():
    fields = msgspec.msgpack.decode(zlib.decompress(parcel.pack(EVIDENCE)))
    fields["parts"] += [b""] * 1024
    with pytest.raises(FormatError):
        parcel.unpack(zlib.compress(msgspec.msgpack.encode(fields)), {})
