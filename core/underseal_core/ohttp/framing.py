"""The framing that requests and responses share (draft-ietf-ohai-chunked-ohttp-08).

    whole:    prefix | ciphertext
    chunked:  prefix | (length | ciphertext)* | 0 | ciphertext with the AAD "final"

The last ciphertext of either form has no length: it runs to the end of the outer body.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from io import BytesIO
from typing import Any

from cryptography.exceptions import InvalidTag
from pyhpke import OpenError

from underseal_core import varint
from underseal_core.errors import DecryptionError, FormatError, TooLarge, Truncated
from underseal_core.ohttp.hpke import TAG_SIZE

MAX_CHUNK = 16384  # Of plaintext. Every receiver must take this much, and some take no more.
MAX_CHUNKS = 1 << 17  # Of a request. Each costs a decryption, however short it is.

_FINAL = b"final"
_MAX_SEALED_CHUNK = MAX_CHUNK + TAG_SIZE

# Takes data and AAD, and moves on to the next nonce. pyhpke asks for bytes but takes any buffer.
Cipher = Callable[[Any, bytes], bytes]


class Sealer:
    """Seals one message."""

    def __init__(self, prefix: bytes, cipher: Cipher, *, chunked: bool) -> None:
        self._prefix = prefix
        self._cipher: Cipher | None = cipher
        self._chunked = chunked

    def seal(self, data: bytes, *, final: bool) -> bytes:
        """Return the next bytes of the outer body. A whole message takes one final call."""
        if not final:
            return self.seal_frames(data, MAX_CHUNK)
        cipher = self._live_cipher()
        if self._chunked:
            last = max(len(data) - 1, 0) // MAX_CHUNK * MAX_CHUNK
            out = self._chunks(cipher, data, last, MAX_CHUNK)
            out.write(b"\0" + cipher(data[last:], _FINAL))
            sealed = out.getvalue()
        else:
            sealed = self._prefix + cipher(data, b"")
        self._cipher = None
        return sealed

    def seal_frames(self, data: bytes, size: int) -> bytes:
        """Seal a non-final chunk for every `size` bytes, and one more for any rest."""
        if not self._chunked:
            raise RuntimeError("a whole message is sealed in one final call")
        if not 0 < size <= MAX_CHUNK:
            raise ValueError(f"a chunk holds 1 to {MAX_CHUNK} bytes")
        cipher = self._live_cipher()
        if self._prefix or not 0 < len(data) <= size:
            return self._chunks(cipher, data, len(data), size).getvalue()
        sealed = cipher(data, b"")  # A stream's usual tick.
        return varint.encode(len(sealed)) + sealed

    def _live_cipher(self) -> Cipher:
        if self._cipher is None:
            raise RuntimeError("the message has already ended")
        return self._cipher

    def _chunks(self, cipher: Cipher, data: bytes, end: int, size: int) -> BytesIO:
        out = BytesIO()  # Unlike a list to be joined, it holds a large message only once.
        out.write(self._prefix)
        self._prefix = b""
        for start in range(0, end, size):
            sealed = cipher(data[start : start + size], b"")
            out.write(varint.encode(len(sealed)))
            out.write(sealed)
        return out


class Opener(ABC):
    """Opens one message of at most `limit` sealed bytes. After an error it opens nothing more."""

    def __init__(self, *, chunked: bool, limit: int | None) -> None:
        self.authenticated = False  # Something has opened, so the peer holds the key.
        self._chunked = chunked
        self._limit = limit
        self._room = varint.MAX if limit is None else limit
        self._chunk_room = varint.MAX
        self._live = True
        self._cipher: Cipher | None = None
        self._pending = b""  # Less than the prefix, or less than one chunk.
        self._opened: list[bytes] = []  # Not yet returned.
        self._last: bytearray | None = None  # The ciphertext that runs to the end.

    def feed(self, data: bytes) -> bytes:
        """Return the plaintext that `data` completes. The message is whole only after `finish`."""
        self._enter()
        if len(data) > self._room:
            # Open what fits, so that the refusal can be sealed.
            self._read(data[: self._room])
            raise TooLarge(f"the sealed message is longer than {self._limit} bytes")
        self._room -= len(data)
        self._read(data)
        self._live = True
        return self.salvage()

    def salvage(self) -> bytes:
        """Return the plaintext that a failed `feed` had authenticated before its fault."""
        opened, self._opened = self._opened, []
        return b"".join(opened)

    def finish(self) -> bytes:
        """Returns the rest of the plaintext. Call it at the clean end of the outer body."""
        self._enter()
        last, self._last = self._last, None
        if self._cipher is None or last is None or len(last) < TAG_SIZE:
            raise Truncated("the sealed message ends early")
        return self._open(self._cipher, last, _FINAL if self._chunked else b"")

    @abstractmethod
    def _start(self, data: bytes) -> tuple[Cipher, int] | None:
        """Return the cipher and the size of the prefix, once `data` holds all of that."""

    def _failure(self) -> DecryptionError:
        return DecryptionError("the sealed message does not open: it was changed or cut")

    def _enter(self) -> None:
        if not self._live:
            raise FormatError("the sealed message has already ended or failed")
        self._live = False

    def _read(self, data: bytes) -> None:
        if self._last is not None:
            self._extend_last(data, 0)
            return
        data = self._pending + data
        offset = 0
        if self._cipher is None:
            started = self._start(data)
            if started is None:
                self._pending = data
                return
            self._cipher, offset = started

        if not self._chunked:
            self._extend_last(data, offset)
            return

        size = len(data)
        while offset < size:
            try:
                length, start = varint.decode(data, offset)
            except Truncated:
                break
            if length == 0:
                self._extend_last(data, start)
                return
            if length <= TAG_SIZE:
                raise DecryptionError("a chunk before the final one is empty")
            if length > _MAX_SEALED_CHUNK:
                raise TooLarge(f"a chunk holds more than {MAX_CHUNK} bytes")
            if start + length > size:
                break
            if not self._chunk_room:
                raise TooLarge(f"the sealed message has more than {MAX_CHUNKS} chunks")
            self._chunk_room -= 1
            offset = start + length
            self._opened.append(self._open(self._cipher, data[start:offset], b""))
        self._pending = data[offset:]

    def _extend_last(self, data: bytes, start: int) -> None:
        if self._last is None:
            self._pending, self._last = b"", bytearray()
        if self._chunked and len(self._last) + len(data) - start > _MAX_SEALED_CHUNK:
            raise TooLarge(f"the final chunk holds more than {MAX_CHUNK} bytes")
        self._last += memoryview(data)[start:]

    def _open(self, cipher: Cipher, ciphertext: bytes | bytearray, aad: bytes) -> bytes:
        try:
            plaintext = cipher(ciphertext, aad)
        except (InvalidTag, OpenError):
            raise self._failure() from None
        self.authenticated = True
        return plaintext
