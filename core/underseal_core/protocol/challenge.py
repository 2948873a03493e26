"""The challenge: a nonce and nothing else, as ordinary OHTTP so that any relay can carry it.

The challenge key protects nothing, for its private half stands right here. It lets a client that
knows no key of a node yet send it a well-formed request.
"""

from hashlib import sha256

from underseal_core import bhttp
from underseal_core.errors import Refusal
from underseal_core.ohttp import hpke
from underseal_core.ohttp.exchange import ClientRequest, ClientResponse
from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_core.protocol.constants import AUTHORITY

KEY_ID = 0
KEY = GatewayKey.from_private_bytes(
    KEY_ID, hpke.X25519, sha256(b"underseal challenge key v1").digest()
)
NONCE_SIZE = 32

_HEAD = bhttp.RequestHead("POST", "https", AUTHORITY, "/challenge", ())


def seal(nonce: bytes, limit: int) -> tuple[bytes, ClientResponse]:
    request = ClientRequest(KEY.config, chunked=False)
    return request.seal(bhttp.encode(_HEAD, nonce), final=True), request.response(limit)


def nonce_of(head: bhttp.RequestHead, content: bytes) -> bytes:
    if (head.method, head.path, len(content)) != (_HEAD.method, _HEAD.path, NONCE_SIZE):
        raise Refusal(
            400,
            "not_a_challenge",
            f"key {KEY_ID} is public: it serves only POST {_HEAD.path} with a 32-byte nonce",
        )
    return content
