"""The keys of logs and witnesses: C2SP signed-note and tlog-cosignature."""

import os
from base64 import b64encode
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from hashlib import sha256

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PrivateKey, MLDSA44PublicKey

from underseal_core.errors import FormatError
from underseal_core.tlog import checkpoint, text
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.note import KEY_ID_SIZE, Note, Signature, key_name

_SEED_SIZE = 32
_TIME_SIZE = 8
_PRIVATE = "PRIVATE+KEY+"  # The form that Go's note package reads.


class KeyType(IntEnum):
    ED25519 = 0x01
    ED25519_COSIGNATURE = 0x04
    MLDSA44_COSIGNATURE = 0x06


_PUBLIC_SIZE = {
    KeyType.ED25519: 32,
    KeyType.ED25519_COSIGNATURE: 32,
    KeyType.MLDSA44_COSIGNATURE: 1312,
}


@dataclass(frozen=True)
class Verifier:
    name: str
    kind: KeyType
    public: bytes

    @classmethod
    def parse(cls, vkey: str) -> "Verifier":
        verifier = cls(*_split(vkey))
        if len(verifier.public) != _PUBLIC_SIZE[verifier.kind]:
            raise FormatError("the key has the wrong length for its type")
        if verifier.vkey != vkey:
            raise FormatError("the key's id does not match its name and bytes")
        return verifier

    @cached_property
    def key_id(self) -> bytes:
        named = b"%s\n%c%s" % (self.name.encode(), self.kind, self.public)
        return sha256(named).digest()[:KEY_ID_SIZE]

    @property
    def vkey(self) -> str:
        return _join(self, self.public)

    def line(self, note: Note) -> Signature | None:
        """Returns the signature line that claims to be by this key, not yet verified."""
        for line in note.signatures:
            if line.name == self.name and line.key_id == self.key_id:
                return line
        return None

    def verify(self, note: Note) -> int:
        """Verifies this key's signature and returns its time, which is 0 if it states none."""
        line = self.line(note)
        if line is None:
            raise FormatError(f"there is no signature by {self.name}+{self.key_id.hex()}")
        cut = 0 if self.kind is KeyType.ED25519 else _TIME_SIZE
        time = int.from_bytes(line.value[:cut])
        try:
            if time >> 63:
                raise InvalidSignature
            self._key.verify(line.value[cut:], _message(self, note, time))
        except InvalidSignature:
            raise FormatError(f"the signature by {self.name} is not valid") from None
        return time

    def open_checkpoint(self, note: Note) -> Checkpoint:
        """Verifies and returns a checkpoint by this key, whose origin is the key's name."""
        self.verify(note)
        opened = checkpoint.parse(note)
        if opened.origin != self.name:
            raise FormatError(f"the checkpoint's origin is not {self.name}")
        return opened

    @cached_property
    def _key(self) -> Ed25519PublicKey | MLDSA44PublicKey:
        if self.kind is KeyType.MLDSA44_COSIGNATURE:
            return MLDSA44PublicKey.from_public_bytes(self.public)
        return Ed25519PublicKey.from_public_bytes(self.public)


class Signer:
    def __init__(self, name: str, kind: KeyType, seed: bytes) -> None:
        if len(seed) != _SEED_SIZE:
            raise FormatError(f"a private key is {_SEED_SIZE} bytes long")
        self._key = (
            MLDSA44PrivateKey.from_seed_bytes(seed)
            if kind is KeyType.MLDSA44_COSIGNATURE
            else Ed25519PrivateKey.from_private_bytes(seed)
        )
        _counted(key_name(name))
        self.verifier = Verifier(name, kind, self._key.public_key().public_bytes_raw())

    @classmethod
    def generate(cls, name: str, kind: KeyType) -> "Signer":
        return cls(name, kind, os.urandom(_SEED_SIZE))

    @classmethod
    def parse(cls, private_key: str) -> "Signer":
        signer = cls(*_split(private_key.removeprefix(_PRIVATE)))
        if signer.private_key() != private_key:
            raise FormatError("the private key does not match its id")
        return signer

    def private_key(self) -> str:
        return _PRIVATE + _join(self.verifier, self._key.private_bytes_raw())

    def sign(self, note: Note, now: int = 0) -> Signature:
        key = self.verifier
        time = b"" if key.kind is KeyType.ED25519 else now.to_bytes(_TIME_SIZE)
        return Signature(key.name, key.key_id, time + self._key.sign(_message(key, note, now)))


def parse_log_key(vkey: str) -> Verifier:
    key = Verifier.parse(vkey)
    if key.kind is KeyType.ED25519_COSIGNATURE:
        raise FormatError("this is a witness's key, not a log's")
    return key


def parse_witness_key(vkey: str) -> Verifier:
    key = Verifier.parse(vkey)
    if key.kind is KeyType.ED25519:
        raise FormatError("this is a log's key; a witness's has type 0x04 or 0x06")
    return key


def _message(key: Verifier, note: Note, time: int) -> bytes:
    if key.kind is KeyType.ED25519:
        return note.text
    if key.kind is KeyType.ED25519_COSIGNATURE:
        return b"cosignature/v1\ntime %d\n%s" % (time, note.text)
    origin, size, root = checkpoint.parse(note)
    subtree = _counted(origin) + bytes(8) + size.to_bytes(8) + root  # It starts at leaf 0.
    return b"subtree/v1\n\0" + _counted(key.name) + time.to_bytes(_TIME_SIZE) + subtree


def _counted(name: str) -> bytes:
    encoded = name.encode()
    if len(encoded) > 255:
        raise FormatError("an origin or a key's name is longer than 255 bytes")
    return bytes([len(encoded)]) + encoded


def _split(key: str) -> tuple[str, KeyType, bytes]:
    fields = key.split("+", 2)  # Base64 holds plus signs too.
    if len(fields) != 3:
        raise FormatError("a key has the form NAME+ID+BASE64")
    typed = text.base64(fields[2].encode(errors="replace"), "the key")
    if not typed or typed[0] not in _PUBLIC_SIZE:
        raise FormatError("the key is neither Ed25519 nor ML-DSA-44")
    return key_name(fields[0]), KeyType(typed[0]), typed[1:]


def _join(key: Verifier, material: bytes) -> str:
    return f"{key.name}+{key.key_id.hex()}+{b64encode(bytes([key.kind]) + material).decode()}"
