"""Key configurations (RFC 9458, section 3) and the gateway's keys behind them."""

import secrets
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from pyhpke import KEMKeyInterface

from underseal_core.errors import FormatError, Truncated
from underseal_core.ohttp import hpke

# A client takes the first pair that it knows, and every known client has this list's first.
SUITES = tuple((hpke.HKDF_SHA256, aead_id) for aead_id in hpke.AEADS)

_START = struct.Struct("!BH")
_SUITE = struct.Struct("!HH")


@dataclass(frozen=True, slots=True)
class KeyConfig:
    """A configuration that a request can be sealed to: every algorithm in it is supported."""

    key_id: int
    kem_id: int
    public_key: bytes
    suites: tuple[tuple[int, int], ...]  # Pairs of KDF and AEAD.

    def __post_init__(self) -> None:
        if not 0 <= self.key_id <= 255:
            raise FormatError("a key identifier must fit one byte")
        if len(self.public_key) != _kem(self.kem_id).public_key_size:
            raise FormatError("a public key has the wrong size for its KEM")
        if not self.suites or not all(map(_is_supported, self.suites)):
            raise FormatError("a key configuration needs supported pairs of KDF and AEAD")

    def encode(self) -> bytes:
        suites = b"".join(_SUITE.pack(*suite) for suite in self.suites)
        return _START.pack(self.key_id, self.kem_id) + self.public_key + _prefixed(suites)


@dataclass(frozen=True, slots=True)
class GatewayKey:
    config: KeyConfig
    private_key: KEMKeyInterface = field(repr=False)

    @classmethod
    def generate(cls, key_id: int, kem_id: int) -> Self:
        while True:
            sk = secrets.token_bytes(hpke.PRIVATE_KEY_SIZE)
            # One string in 2**32 is too large for P-256.
            if kem_id != hpke.P256 or 0 < int.from_bytes(sk) < hpke.P256_ORDER:
                return cls.from_private_bytes(key_id, kem_id, sk)

    @classmethod
    def from_private_bytes(cls, key_id: int, kem_id: int, sk: bytes) -> Self:
        kem = _kem(kem_id)
        if len(sk) != hpke.PRIVATE_KEY_SIZE:
            raise FormatError("a private key has the wrong size for its KEM")
        try:
            private_key = kem.algorithm.deserialize_private_key(sk)
        except ValueError:
            raise FormatError("a private key is not valid for its KEM") from None
        return cls(KeyConfig(key_id, kem_id, kem.public_bytes(private_key), SUITES), private_key)


def encode_list(configs: Iterable[KeyConfig]) -> bytes:
    return b"".join(_prefixed(config.encode()) for config in configs)


def decode_list(data: bytes) -> list[KeyConfig]:
    """Return the usable configurations. One bad entry spoils the list, as section 3.2 demands."""
    if not data:
        raise Truncated("the key list is empty")
    configs = []
    offset = 0
    while offset < len(data):
        start = offset + 2
        offset = start + int.from_bytes(data[offset:start])
        if offset > len(data):
            raise Truncated("the key list ends inside an entry, or lacks its length prefixes")
        if config := _decode(data[start:offset]):
            configs.append(config)
    return configs


def _decode(entry: bytes) -> KeyConfig | None:
    if len(entry) < _START.size:
        raise FormatError("a key configuration is too short")
    key_id, kem_id = _START.unpack_from(entry)
    if kem_id not in hpke.KEMS:
        return None
    key_end = _START.size + hpke.KEMS[kem_id].public_key_size
    offered = entry[key_end + 2 :]
    if not offered or len(offered) % _SUITE.size or entry[key_end:] != _prefixed(offered):
        raise FormatError("a key configuration has the wrong length")
    suites = tuple(filter(_is_supported, _SUITE.iter_unpack(offered)))
    return KeyConfig(key_id, kem_id, entry[_START.size : key_end], suites) if suites else None


def _kem(kem_id: int) -> hpke.Kem:
    if kem_id not in hpke.KEMS:
        raise FormatError(f"the KEM {kem_id:#06x} is not supported")
    return hpke.KEMS[kem_id]


def _is_supported(suite: tuple[int, ...]) -> bool:
    return suite[0] in hpke.KDFS and suite[1] in hpke.AEADS


def _prefixed(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data
