import dataclasses
from types import SimpleNamespace

import pytest

from underseal_core.errors import FormatError
from underseal_core.ohttp import hpke, keyconfig
from underseal_core.ohttp.keyconfig import GatewayKey, decode_list, encode_list

CONFIGS = [GatewayKey.generate(n, kem_id).config for n, kem_id in enumerate(hpke.KEMS, 1)]
GOOD = encode_list(CONFIGS[:1])


def entry(kem_id, public_key, suites, declared=None):
    suites = bytes.fromhex(suites)
    size = len(suites) if declared is None else declared
    bare = b"\x07" + kem_id.to_bytes(2) + public_key + size.to_bytes(2) + suites
    return len(bare).to_bytes(2) + bare


def test_round_trip():
    assert decode_list(encode_list(CONFIGS)) == CONFIGS


def test_a_single_config_has_its_length_prefix():
    bare = CONFIGS[0].encode()
    assert len(bare).to_bytes(2) + bare == GOOD
    with pytest.raises(FormatError, match="length prefixes"):
        decode_list(bare)


def test_unknown_algorithms_are_skipped():
    unknown_kem = entry(0x0030, bytes(1216), "00010001")
    export_only = entry(hpke.X25519, bytes(32), "0001ffff")
    mixed = entry(hpke.X25519, bytes(32), "00110001 00020003 00010009")
    first, second = decode_list(unknown_kem + export_only + mixed + GOOD)
    assert first.suites == ((hpke.HKDF_SHA384, hpke.CHACHA20_POLY1305),)
    assert second == CONFIGS[0]
    assert decode_list(unknown_kem) == []


@pytest.mark.parametrize(
    "bad",
    [
        b"\0",
        b"\0\0",
        b"\0\2ab",
        entry(hpke.X25519, bytes(31), "00010001"),
        entry(hpke.X25519, bytes(32), ""),
        entry(hpke.X25519, bytes(32), "000100010001"),
        entry(hpke.X25519, bytes(32), "00010001", declared=8),
        entry(hpke.X25519, bytes(32), "0001000100010002", declared=4),
    ],
)
def test_one_bad_entry_spoils_the_list(bad):
    with pytest.raises(FormatError):
        decode_list(GOOD + bad)


def test_a_cut_at_any_offset():
    for size in range(len(GOOD)):
        with pytest.raises(FormatError):
            decode_list(GOOD[:size])


@pytest.mark.parametrize(
    "change",
    [
        {"key_id": 256},
        {"kem_id": 0x30},
        {"public_key": b"x"},
        {"suites": ()},
        {"suites": ((1, 9),)},
    ],
)
def test_an_unusable_config_cannot_be_made(change):
    with pytest.raises(FormatError):
        dataclasses.replace(CONFIGS[0], **change)


@pytest.mark.parametrize(("kem_id", "sk"), [(hpke.XWING, b"short"), (hpke.P256, bytes(32))])
def test_bad_private_key(kem_id, sk):
    with pytest.raises(FormatError, match="private key"):
        GatewayKey.from_private_bytes(1, kem_id, sk)


def test_a_p256_key_out_of_range_is_drawn_again(monkeypatch):
    draws = [b"\1" * 32, b"\xff" * 32]
    monkeypatch.setattr(keyconfig, "secrets", SimpleNamespace(token_bytes=lambda _: draws.pop()))
    expected = GatewayKey.from_private_bytes(1, hpke.P256, b"\1" * 32)
    assert GatewayKey.generate(1, hpke.P256).config == expected.config


@pytest.mark.parametrize("kem_id", hpke.KEMS)
def test_generated_keys_differ(kem_id):
    assert GatewayKey.generate(1, kem_id).config != GatewayKey.generate(1, kem_id).config
