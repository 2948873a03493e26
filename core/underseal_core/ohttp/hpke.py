"""The HPKE algorithms (RFC 9180) that Underseal speaks. The key schedule is pyhpke's."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305
from pyhpke import AEADId, CipherSuite, KDFId, KEMId, KEMInterface, KEMKey, KEMKeyInterface

from underseal_core.errors import FormatError
from underseal_core.ohttp import xwing

P256 = 0x0010
X25519 = 0x0020
XWING = 0x647A

HKDF_SHA256 = 1
HKDF_SHA384 = 2
HKDF_SHA512 = 3

AES_128_GCM = 1
AES_256_GCM = 2
CHACHA20_POLY1305 = 3

# Nsk, Nn and Nt are the same for all the algorithms here.
PRIVATE_KEY_SIZE = 32
NONCE_SIZE = 12
TAG_SIZE = 16

P256_ORDER = ec.SECP256R1().group_order


class Kem(NamedTuple):
    algorithm: KEMInterface
    public_key_size: int
    enc_size: int
    public_bytes: Callable[[KEMKeyInterface], bytes]  # Of a private key.


class Suite(NamedTuple):
    hpke: CipherSuite
    # The same KDF and AEAD for use outside HPKE, as in a response.
    hash: hashes.HashAlgorithm
    aead: type[AESGCM | ChaCha20Poly1305]
    key_size: int


def _stock(kem_id: int, kdf_id: int = HKDF_SHA256, aead_id: int = AES_128_GCM) -> CipherSuite:
    """Returns pyhpke's own suite, as it hands out a KEM, KDF or AEAD only as part of one."""
    return CipherSuite.new(KEMId(kem_id), KDFId(kdf_id), AEADId(aead_id))


def _public_bytes(private_key: KEMKeyInterface) -> bytes:
    return KEMKey.from_pyca_cryptography_key(private_key.raw.public_key()).to_public_bytes()


KEMS = {
    P256: Kem(_stock(P256).kem, 65, 65, _public_bytes),
    X25519: Kem(_stock(X25519).kem, 32, 32, _public_bytes),
    XWING: Kem(xwing.XWing(), 1216, 1120, xwing.public_bytes),
}
KDFS = {HKDF_SHA256: hashes.SHA256(), HKDF_SHA384: hashes.SHA384(), HKDF_SHA512: hashes.SHA512()}
AEADS: dict[int, type[AESGCM | ChaCha20Poly1305]] = {
    AES_128_GCM: AESGCM,
    AES_256_GCM: AESGCM,
    CHACHA20_POLY1305: ChaCha20Poly1305,
}


@functools.cache
def suite(kem_id: int, kdf_id: int, aead_id: int) -> Suite:
    """Returns the cipher suite with these identifiers, which must be in the tables above."""
    stock = _stock(P256, kdf_id, aead_id)
    hpke = CipherSuite(KEMS[kem_id].algorithm, stock.kdf, stock.aead)
    return Suite(hpke, KDFS[kdf_id], AEADS[aead_id], stock.aead.key_size)


@functools.lru_cache(maxsize=256)
def public_key(kem_id: int, data: bytes) -> KEMKeyInterface:
    try:
        return KEMS[kem_id].algorithm.deserialize_public_key(data)
    except ValueError:
        raise FormatError("the gateway's public key is not valid for its KEM") from None
