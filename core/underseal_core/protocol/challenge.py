"""The challenge: a nonce and two bytes, as ordinary OHTTP so that any relay can carry it.

The challenge key protects nothing, for its private half stands right here. It lets a client that
knows no key of a node yet send it a well-formed request.
"""

from hashlib import sha256
from typing import NamedTuple

from underseal_core import bhttp
from underseal_core.errors import Refusal
from underseal_core.ohttp import hpke
from underseal_core.ohttp.exchange import ClientRequest, ClientResponse
from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_core.protocol.constants import AUTHORITY, Code

KEY_ID = 0
KEY = GatewayKey.from_private_bytes(
    KEY_ID, hpke.X25519, sha256(b"underseal challenge key v1").digest()
)
NONCE_SIZE = 32
VERSION = 2  # Of the protocol. It follows the nonce, where version 1 had nothing.

_HEAD = bhttp.RequestHead("POST", "https", AUTHORITY, "/challenge", ())


class Challenge(NamedTuple):
    nonce: bytes
    brief: bool  # Asks for the evidence without the parts that all nodes share.


def seal(nonce: bytes, limit: int, *, brief: bool = False) -> tuple[bytes, ClientResponse]:
    request = ClientRequest(KEY.config, chunked=False)
    message = bhttp.encode(_HEAD, nonce + bytes((VERSION, brief)))
    return request.seal(message, final=True), request.response(limit)


def read(head: bhttp.RequestHead, content: bytes) -> Challenge:
    if (head.method, head.path) == (_HEAD.method, _HEAD.path):
        nonce, rest = content[:NONCE_SIZE], tuple(content[NONCE_SIZE:])
        if rest in ((VERSION, 0), (VERSION, 1)):
            return Challenge(nonce, bool(rest[1]))
        if len(content) == NONCE_SIZE:
            raise Refusal(
                426, "old_client", f"this node speaks protocol {VERSION}; upgrade the client"
            )
    raise Refusal(
        400,
        Code.NOT_A_CHALLENGE,
        f"key {KEY_ID} is public: it serves only POST {_HEAD.path} of protocol {VERSION}",
    )
