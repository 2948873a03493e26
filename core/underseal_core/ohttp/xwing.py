"""X-Wing, the hybrid of ML-KEM-768 and X25519, as a KEM for pyhpke.

It follows draft-connolly-cfrg-xwing-kem-10, section 5. There is no DeriveKeyPair: that draft and
draft-ietf-hpke-pq disagree on it, and a random seed needs none.
"""

import enum
import hashlib
from typing import cast

from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pyhpke import KEMId, KEMInterface, KEMKeyInterface, KEMKeyPair

_LABEL = b"\\.//^\\"
_X25519_SIZE = 32


class _Id(enum.Enum):
    XWING = 0x647A


class XWing(KEMInterface):
    """The X-Wing KEM, in base mode only. It has no other, and ML-KEM draws its own randomness."""

    @property
    def id(self) -> KEMId:
        # pyhpke has no member for this KEM, and reads only `value`.
        return cast(KEMId, _Id.XWING)

    def deserialize_private_key(self, key: bytes) -> KEMKeyInterface:
        expanded = hashlib.shake_256(key).digest(96)
        sk_m = MLKEM768PrivateKey.from_seed_bytes(expanded[:64])
        sk_x = X25519PrivateKey.from_private_bytes(expanded[64:])
        return KEMKeyInterface((sk_m, sk_x, sk_x.public_key().public_bytes_raw()))

    def deserialize_public_key(self, key: bytes) -> KEMKeyInterface:
        pk_m, pk_x = key[:-_X25519_SIZE], key[-_X25519_SIZE:]
        return KEMKeyInterface(
            (MLKEM768PublicKey.from_public_bytes(pk_m), X25519PublicKey.from_public_bytes(pk_x))
        )

    def encap(
        self,
        pkr: KEMKeyInterface,
        sks: KEMKeyInterface | None = None,
        eks: KEMKeyPair | None = None,
    ) -> tuple[bytes, bytes]:
        pk_m, pk_x = pkr.raw
        ek_x = X25519PrivateKey.generate()
        ct_x, ss_x = ek_x.public_key().public_bytes_raw(), ek_x.exchange(pk_x)
        ss_m, ct_m = pk_m.encapsulate()
        return _combine(ss_m, ss_x, ct_x, pk_x.public_bytes_raw()), ct_m + ct_x

    def decap(self, enc: bytes, skr: KEMKeyInterface, pks: KEMKeyInterface | None = None) -> bytes:
        sk_m, sk_x, pk_x = skr.raw
        ct_m, ct_x = enc[:-_X25519_SIZE], enc[-_X25519_SIZE:]
        ss_x = sk_x.exchange(X25519PublicKey.from_public_bytes(ct_x))
        return _combine(sk_m.decapsulate(ct_m), ss_x, ct_x, pk_x)


def public_bytes(private_key: KEMKeyInterface) -> bytes:
    sk_m, _, pk_x = private_key.raw
    return cast(bytes, sk_m.public_key().public_bytes_raw() + pk_x)


def _combine(ss_m: bytes, ss_x: bytes, ct_x: bytes, pk_x: bytes) -> bytes:
    return hashlib.sha3_256(ss_m + ss_x + ct_x + pk_x + _LABEL).digest()
