"""Publicly verifiable tokens (RFC 9578, section 6) and their challenge (RFC 9577, section 2.1)."""

import secrets
from functools import lru_cache
from hashlib import sha256

from underseal_core.errors import FormatError
from underseal_core.protocol.token_keys import TokenKey, TokenKeys
from underseal_core.schema import Record
from underseal_core.tokens.blind_rsa import SALT_SIZE, PublicKey

TOKEN_TYPE = b"\x00\x02"
KEY_BITS = 2048
SIGNATURE_SIZE = 256
REQUEST_SIZE = 259
TOKEN_SIZE = 354
_INPUT_SIZE = 98

DIRECTORY_PATH = "/.well-known/private-token-issuer-directory"
DIRECTORY_TYPE = "application/private-token-issuer-directory"
REQUEST_TYPE = "application/private-token-request"
RESPONSE_TYPE = "application/private-token-response"

# An RSASSA-PSS SubjectPublicKeyInfo for SHA-384, around the modulus. Libraries write keys out as
# rsaEncryption, which hashes to another key id.
_BEFORE_N = bytes.fromhex(
    "30820152303d06092a864886f70d01010a3030a00d300b0609608648016503040202a11a301806092a864886f70d"
    "010108300b0609608648016503040202a2030201300382010f003082010a0282010100"
)
_AFTER_N = bytes.fromhex("0203010001")


def encode_key(n: int) -> bytes:
    return _BEFORE_N + n.to_bytes(SIGNATURE_SIZE) + _AFTER_N


@lru_cache(maxsize=8)
def decode_key(spki: bytes) -> PublicKey:
    n = int.from_bytes(spki[len(_BEFORE_N) : -len(_AFTER_N)])
    if n.bit_length() != KEY_BITS or n % 2 == 0 or encode_key(n) != spki:
        raise FormatError("the token key is not a 2048-bit RSASSA-PSS key for SHA-384")
    return PublicKey(n)


def encode_challenge(issuer_name: bytes, context: bytes = b"", origin_info: bytes = b"") -> bytes:
    fields = ((2, issuer_name), (1, context), (2, origin_info))
    return TOKEN_TYPE + b"".join(len(value).to_bytes(width) + value for width, value in fields)


def token_input(nonce: bytes, challenge: bytes, key_id: bytes) -> bytes:
    return TOKEN_TYPE + nonce + sha256(challenge).digest() + key_id


class Pending(Record):
    """A token that has been asked for. Whoever sees this can link the token to its request."""

    input: bytes
    blind: bytes
    request: bytes  # The TokenRequest.

    def finalize(self, key: TokenKey, response: bytes) -> bytes:
        public = decode_key(key.spki)
        return self.input + public.finalize(self.input, response, int.from_bytes(self.blind))


def begin(key: TokenKey, challenge: bytes) -> Pending:
    r = 1 + secrets.randbelow(decode_key(key.spki).n - 1)
    return begin_with(key, challenge, secrets.token_bytes(32), secrets.token_bytes(SALT_SIZE), r)


def begin_with(key: TokenKey, challenge: bytes, nonce: bytes, salt: bytes, r: int) -> Pending:
    """Does what `begin` does with the given randomness, as test vectors need."""
    message = token_input(nonce, challenge, key.id)
    request = TOKEN_TYPE + key.id[-1:] + decode_key(key.spki).blind(message, salt, r)
    return Pending(message, r.to_bytes(SIGNATURE_SIZE), request)


def decode_request(request: bytes) -> tuple[int, bytes]:
    """Returns the last byte of the key's id, and the blinded message."""
    if len(request) != REQUEST_SIZE or not request.startswith(TOKEN_TYPE):
        raise FormatError("not a request for a token of type 2")
    return request[2], request[3:]


def verify(token: bytes, keys: TokenKeys) -> tuple[TokenKey, bytes]:
    """Returns the key that signed the token, and the digest by which to know the token again.

    The digest leaves the signature out, since one input can have many.
    """
    if len(token) != TOKEN_SIZE or not token.startswith(TOKEN_TYPE):
        raise FormatError("the token is not of type 2")
    message, signature = token[:_INPUT_SIZE], token[_INPUT_SIZE:]
    for key in keys.keys:
        if message == token_input(token[2:34], keys.challenge, key.id):
            decode_key(key.spki).verify(message, signature)
            return key, sha256(message).digest()
    raise FormatError("the token is not for this service's challenge and one of its live keys")
