"""Generic batches (draft-ietf-privacypass-batched-tokens), holding tokens of type 2 alone."""

from collections.abc import Sequence

from underseal_core import varint
from underseal_core.errors import FormatError
from underseal_core.tokens.type2 import REQUEST_SIZE, SIGNATURE_SIZE, TOKEN_TYPE

REQUEST_TYPE = "application/private-token-generic-batch-request"
RESPONSE_TYPE = "application/private-token-generic-batch-response"

MAX_COUNT = 128
MAX_SIZE = 8 + MAX_COUNT * REQUEST_SIZE  # A response is never longer than its request.

_ABSENT, _PRESENT = b"\x00", b"\x01" + TOKEN_TYPE


def encode_request(requests: Sequence[bytes]) -> bytes:
    return _vector(b"".join(requests))


def decode_request(data: bytes) -> list[bytes]:
    body = _contents(data)
    if not 0 < len(body) <= MAX_COUNT * REQUEST_SIZE or len(body) % REQUEST_SIZE:
        raise FormatError(f"a batch must hold 1 to {MAX_COUNT} requests for tokens of type 2")
    return [body[at : at + REQUEST_SIZE] for at in range(0, len(body), REQUEST_SIZE)]


def encode_response(signatures: Sequence[bytes | None]) -> bytes:
    return _vector(b"".join(_ABSENT if s is None else _PRESENT + s for s in signatures))


def decode_response(data: bytes, count: int) -> list[bytes | None]:
    """Returns a blind signature for each of `count` requests, or None where it was refused."""
    body, at = _contents(data), 0
    signatures: list[bytes | None] = []
    for _ in range(count):
        if body.startswith(_PRESENT, at):
            at += len(_PRESENT) + SIGNATURE_SIZE
            signatures.append(body[at - SIGNATURE_SIZE : at])
        elif body.startswith(_ABSENT, at):
            at += len(_ABSENT)
            signatures.append(None)
    if at != len(body) or len(signatures) != count:
        raise FormatError("the batch does not hold one answer of type 2 for each request")
    return signatures


def _vector(body: bytes) -> bytes:
    return varint.encode(len(body)) + body


def _contents(data: bytes) -> bytes:
    # The first two bits give the length's width. Only its shortest form is allowed.
    body = data[1 << (data[0] >> 6) :] if data else b""
    if _vector(body) != data:
        raise FormatError("the batch's length is wrong")
    return body
