"""BlindSign (RFC 9474, section 4.3): the one step that uses the private key."""

from Crypto.Math.Numbers import Integer
from Crypto.PublicKey import RSA
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from underseal_core.errors import ConfigError, FormatError, StateError
from underseal_core.tokens import type2
from underseal_core.tokens.blind_rsa import E


def require_constant_time() -> None:
    """Refuses pycryptodome's silent fallback to Python, whose timing could leak the key."""
    if Integer.__name__ != "IntegerNat":
        raise ConfigError(
            "pycryptodome is not using its constant-time arithmetic; unset PYCRYPTODOME_INTEGER "
            "or install it again"
        )


def generate() -> bytes:
    key = rsa.generate_private_key(E, type2.KEY_BITS)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


class BlindSigner:
    def __init__(self, pem: bytes) -> None:
        require_constant_time()
        try:
            self._key = RSA.import_key(pem)
        except ValueError:
            raise StateError("a stored token key is damaged") from None
        self.n = self._key.n

    def sign(self, blinded: bytes) -> bytes:
        z = int.from_bytes(blinded)
        if z >= self.n:
            raise FormatError("the blinded message is not below the modulus")
        # No maintained library has a public raw RSA operation. Test vectors pin this one.
        signature: bytes = self._key._decrypt_to_bytes(z)  # type: ignore[no-untyped-call]
        if pow(int.from_bytes(signature), E, self.n) != z:  # A faulty result would leak the key.
            raise StateError("signing gave a wrong result")
        return signature
