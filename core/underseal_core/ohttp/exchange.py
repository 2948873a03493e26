"""Oblivious HTTP (RFC 9458) and its chunked form, for client and gateway, without I/O.

The types follow the exchange. Each serves one message, and a request yields one response:

    ClientRequest.seal ──▶ ServerRequest.feed, finish
          │ response()           │ response()
    ClientResponse.feed, finish ◀── ServerResponse.seal
"""

import secrets
import struct
from collections.abc import Mapping
from typing import NamedTuple

from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand
from pyhpke import ContextInterface

from underseal_core.errors import DecryptionError, FormatError, WrongKey
from underseal_core.ohttp import hpke
from underseal_core.ohttp.framing import MAX_CHUNKS, Cipher, Opener, Sealer
from underseal_core.ohttp.keyconfig import GatewayKey, KeyConfig

_HEADER = struct.Struct("!BHHH")  # Key, KEM, KDF and AEAD.

# By whether the message is chunked.
_REQUEST_LABEL = {False: b"message/bhttp request\0", True: b"message/bhttp chunked request\0"}
_RESPONSE_LABEL = {False: b"message/bhttp response", True: b"message/bhttp chunked response"}


class _Exchange(NamedTuple):
    """What a request leaves behind for its response."""

    suite: hpke.Suite
    context: ContextInterface
    enc: bytes
    chunked: bool

    @property
    def secret_size(self) -> int:
        return max(self.suite.key_size, hpke.NONCE_SIZE)


class _ResponseKey:
    """Encrypts a response (RFC 9458, 4.4). Chunk i uses the nonce XOR i; a whole one is chunk 0."""

    def __init__(self, exchange: _Exchange, response_nonce: bytes) -> None:
        suite = exchange.suite
        secret = exchange.context.export(_RESPONSE_LABEL[exchange.chunked], len(response_nonce))
        prk = HKDF.extract(suite.hash, exchange.enc + response_nonce, secret)
        self._aead = suite.aead(HKDFExpand(suite.hash, suite.key_size, b"key").derive(prk))
        self._nonce = int.from_bytes(HKDFExpand(suite.hash, hpke.NONCE_SIZE, b"nonce").derive(prk))
        self._counter = 0

    def seal(self, plaintext: bytes, aad: bytes) -> bytes:
        return self._aead.encrypt(self._next_nonce(), plaintext, aad)

    def open(self, ciphertext: bytes | bytearray, aad: bytes) -> bytes:
        return self._aead.decrypt(self._next_nonce(), ciphertext, aad)

    def _next_nonce(self) -> bytes:
        nonce = self._nonce ^ self._counter
        self._counter += 1
        return nonce.to_bytes(hpke.NONCE_SIZE)


class ClientRequest(Sealer):
    """Seals a request under a fresh ephemeral key, with the first suite that `config` offers."""

    def __init__(self, config: KeyConfig, *, chunked: bool) -> None:
        algorithms = (config.kem_id, *config.suites[0])
        header = _HEADER.pack(config.key_id, *algorithms)
        suite = hpke.suite(*algorithms)
        public_key = hpke.public_key(config.kem_id, config.public_key)
        info = _REQUEST_LABEL[chunked] + header
        try:
            enc, context = suite.hpke.create_sender_context(public_key, info)
        except ValueError:
            raise FormatError("the gateway's public key has low order") from None
        super().__init__(header + enc, context.seal, chunked=chunked)
        self._exchange: _Exchange | None = _Exchange(suite, context, enc, chunked)

    def response(self, limit: int | None = None) -> "ClientResponse":
        exchange, self._exchange = self._exchange, None
        if exchange is None:
            raise RuntimeError("a request has one response")
        return ClientResponse(exchange, limit)


class ClientResponse(Opener):
    def __init__(self, exchange: _Exchange, limit: int | None) -> None:
        super().__init__(chunked=exchange.chunked, limit=limit)
        self._exchange = exchange

    def _start(self, data: bytes) -> tuple[Cipher, int] | None:
        size = self._exchange.secret_size
        if len(data) < size:
            return None
        return _ResponseKey(self._exchange, data[:size]).open, size


class ServerRequest(Opener):
    """Opens a request. Its `key_id` and `enc` mean something only once it is `authenticated`."""

    key_id: int
    enc: bytes

    def __init__(self, keys: Mapping[int, GatewayKey], *, chunked: bool, limit: int) -> None:
        super().__init__(chunked=chunked, limit=limit)
        self._chunk_room = MAX_CHUNKS
        self._keys = keys
        self._exchange: _Exchange | None = None

    def response(self) -> "ServerResponse":
        if self._exchange is None or not self.authenticated:
            raise RuntimeError("a request has one response, and only if some of it has opened")
        exchange, self._exchange = self._exchange, None
        return ServerResponse(exchange)

    def _start(self, data: bytes) -> tuple[Cipher, int] | None:
        if len(data) < _HEADER.size:
            return None
        key_id, kem_id, kdf_id, aead_id = _HEADER.unpack_from(data)
        key = self._keys.get(key_id)
        if key is None or kem_id != key.config.kem_id or (kdf_id, aead_id) not in key.config.suites:
            raise WrongKey("the request names a key or an algorithm that is not on offer")
        end = _HEADER.size + hpke.KEMS[kem_id].enc_size
        if len(data) < end:
            return None
        enc = data[_HEADER.size : end]
        suite = hpke.suite(kem_id, kdf_id, aead_id)
        info = _REQUEST_LABEL[self._chunked] + data[: _HEADER.size]
        try:
            context = suite.hpke.create_recipient_context(enc, key.private_key, info)
        except ValueError:
            raise self._failure() from None
        self.key_id, self.enc = key_id, enc
        self._exchange = _Exchange(suite, context, enc, self._chunked)
        return context.open, end

    def _failure(self) -> DecryptionError:
        if self.authenticated:
            return super()._failure()
        return WrongKey("the request does not open under the key that it names")


class ServerResponse(Sealer):
    def __init__(self, exchange: _Exchange) -> None:
        # Fresh even for a replayed request, whose HPKE context is the same as before.
        response_nonce = secrets.token_bytes(exchange.secret_size)
        key = _ResponseKey(exchange, response_nonce)
        super().__init__(response_nonce, key.seal, chunked=exchange.chunked)
