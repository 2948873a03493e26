"""The public-key steps of RSABSSA-SHA384-PSS-Deterministic (RFC 9474).

`cryptography` verifies the result, but offers neither raw RSA nor the PSS encoding alone.
"""

from hashlib import sha384
from math import gcd

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.padding import MGF1, PSS
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicNumbers
from cryptography.hazmat.primitives.hashes import SHA384

from underseal_core.errors import FormatError

E = 65537
SALT_SIZE = 48
_HASH_SIZE = 48


class PublicKey:
    def __init__(self, n: int, salt_size: int = SALT_SIZE) -> None:
        self.n = n
        self.size = (n.bit_length() + 7) // 8
        self._key = RSAPublicNumbers(E, n).public_key()
        self._pss = PSS(MGF1(SHA384()), salt_size)

    def blind(self, message: bytes, salt: bytes, r: int) -> bytes:
        """Blinds a message. `salt` and `r` must be fresh, random and secret, with 0 < r < n."""
        m = _emsa_pss_encode(message, salt, self.n.bit_length() - 1)
        if gcd(m * r, self.n) != 1:
            raise FormatError("the token key's modulus has a small factor")
        return (m * pow(r, E, self.n) % self.n).to_bytes(self.size)

    def finalize(self, message: bytes, blind_signature: bytes, r: int) -> bytes:
        if len(blind_signature) != self.size:
            raise FormatError("the blind signature has the wrong length")
        s = int.from_bytes(blind_signature) * pow(r, -1, self.n) % self.n
        signature = s.to_bytes(self.size)
        self.verify(message, signature)
        return signature

    def verify(self, message: bytes, signature: bytes) -> None:
        try:
            self._key.verify(signature, message, self._pss, SHA384())
        except InvalidSignature:
            raise FormatError("the token's signature is wrong") from None


def _emsa_pss_encode(message: bytes, salt: bytes, bits: int) -> int:
    """Encodes a message by EMSA-PSS with MGF1 (RFC 8017, section 9.1.1)."""
    h = sha384(bytes(8) + sha384(message).digest() + salt).digest()
    db_size = (bits + 7) // 8 - _HASH_SIZE - 1
    blocks = (sha384(h + i.to_bytes(4)).digest() for i in range(db_size // _HASH_SIZE + 1))
    # DB is zeros, 0x01 and the salt; as an integer it needs no leading zeros.
    masked_db = int.from_bytes(b"".join(blocks)[:db_size]) ^ int.from_bytes(b"\x01" + salt)
    return int.from_bytes(masked_db.to_bytes(db_size) + h + b"\xbc") % (1 << bits)
