"""Reads files of certificates strictly. OpenSSL skips in silence whatever it cannot read."""

import re
import ssl
from base64 import b64decode
from datetime import datetime
from typing import NamedTuple

from underseal_core.errors import ConfigError

_BLOCK = re.compile(rb"-----BEGIN ([^-]*)-----(?:([^-]*)-----END \1-----)?")
_BESIDE = (b"PRIVATE KEY", b"PARAMETERS")  # One file may hold both a certificate and its key.
_VERSION_TAG, _UTC_TIME_TAG = 0xA0, 0x17


class Certificate(NamedTuple):
    line: int  # Where it begins in its file.
    der: bytes
    starts: int
    expires: int


def read(pem: bytes) -> list[Certificate]:
    """Returns every certificate in PEM text. Raises `ConfigError` for none, or a bad one."""
    if (zero := pem.find(b"\0")) >= 0:  # DER and UTF-16 always have one, and PEM never.
        line = pem.count(b"\n", 0, zero) + 1
        raise ConfigError(
            f"it holds DER or UTF-16 near line {line}; save each certificate as PEM in UTF-8 "
            "(`openssl x509 -inform der` converts DER)"
        )
    found, line, position = [], 1, 0
    for block in _BLOCK.finditer(pem):
        line, position = line + pem.count(b"\n", position, block.start()), block.start()
        if block[1].endswith(_BESIDE):
            continue
        try:
            if block[1] != b"CERTIFICATE" or block[2] is None:
                raise ValueError
            der = b64decode(block[2])
            found.append(Certificate(line, der, *_validity(der)))
        except (ValueError, IndexError):
            raise ConfigError(f"the block at line {line} is not a whole certificate") from None
    if not found:
        raise ConfigError("it must hold certificates in PEM form")
    return found


def expiry(pem: bytes) -> int:
    """Returns when the first of these certificates expires."""
    return min(certificate.expires for certificate in read(pem))


def as_pem(certificates: list[Certificate]) -> bytes:
    return "".join(ssl.DER_cert_to_PEM_cert(each.der) for each in certificates).encode()


def _validity(der: bytes) -> tuple[int, int]:
    """Finds the two dates (RFC 5280, section 4.1). `ssl` gives them for authorities alone."""
    ((_, certificate),) = _elements(der)
    fields = _elements(_elements(certificate)[0][1])
    start, end = _elements(fields[4 if fields[0][0] == _VERSION_TAG else 3][1])
    return _time(*start), _time(*end)


def _elements(data: bytes) -> list[tuple[int, bytes]]:
    """Splits DER into tags and contents."""
    elements, at = [], 0
    while at < len(data):
        tag, size, at = data[at], data[at + 1], at + 2
        if size > 0x7F:
            size, at = int.from_bytes(data[at : at + size - 0x80]), at + size - 0x80
        elements.append((tag, data[at : at + size]))
        at += size
    if at > len(data):
        raise ValueError
    return elements


def _time(tag: int, text: bytes) -> int:
    if tag == _UTC_TIME_TAG:
        text = (b"19" if text >= b"50" else b"20") + text
    return int(datetime.strptime(text.decode(), "%Y%m%d%H%M%S%z").timestamp())
