"""Tells what each file is by its content, in whichever encoding the user holds it."""

import base64
import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from cryptography import x509

from underseal_core.attestation import gpu_report, pki, snp_report
from underseal_core.attestation.untrusted import parsing, read_json
from underseal_core.errors import ConfigError, FormatError
from underseal_net.storage import files

_MAX_PARTS = 32
_PEM = re.compile(r"-----BEGIN [A-Z0-9 ]+-----([^-]*)-----END ")


class PartKind(StrEnum):
    TDX = "a TDX quote"
    SNP = "an SEV-SNP report"
    DSTACK_LOG = "dstack's event log"
    NRAS = "an NRAS response"
    GPU_DOCUMENT = "a GPU document"
    INTEL_COLLATERAL = "Intel's collateral"
    CERTIFICATE = "a certificate"
    CRL = "a revocation list"
    JWKS = "NVIDIA's key set"


_EVIDENCE = (PartKind.TDX, PartKind.SNP, PartKind.NRAS, PartKind.GPU_DOCUMENT)
_KEYS = {
    "tcb_info": PartKind.INTEL_COLLATERAL,
    "keys": PartKind.JWKS,
    "evidence_list": PartKind.GPU_DOCUMENT,
}


@dataclass(frozen=True)
class Part:
    kind: PartKind
    data: bytes
    path: Path


class Inputs:
    """Holds each part until a check takes it, so that none is passed over in silence."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._parts = list({part.data: part for part in parts}.values())

    def take_all(self, *kinds: PartKind) -> list[Part]:
        taken = [part for part in self._parts if part.kind in kinds]
        self._parts = [part for part in self._parts if part.kind not in kinds]
        return taken

    def take(self, *kinds: PartKind) -> Part | None:
        return at_most_one(self.take_all(*kinds))

    def require_all_taken(self) -> None:
        for part in self._parts:
            raise ConfigError(f"{part.path}: this is {part.kind}, of no use with this evidence")


def at_most_one(parts: list[Part], what: str = "") -> Part | None:
    if len(parts) > 1:
        first, second = parts[:2]
        raise ConfigError(
            f"{first.path} and {second.path} each hold {what or first.kind}; give only one"
        )
    return parts[0] if parts else None


def load(evidence: Path, collateral: Iterable[Path]) -> Inputs:
    parts = _read(evidence)
    if parts[0].kind not in _EVIDENCE:
        raise ConfigError(
            f"{evidence}: this is {parts[0].kind}, not evidence; give it with --collateral"
        )
    return Inputs([*parts, *(part for path in collateral for part in _read(path))])


def _read(path: Path) -> list[Part]:
    try:
        return [Part(kind, data, path) for kind, data in _decode(files.read(path))]
    except FormatError as error:
        raise ConfigError(f"{path}: {error}") from None


def _decode(data: bytes) -> Iterator[tuple[PartKind, bytes]]:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FormatError("this is UTF-16 text; save it as UTF-8")
    if b"\0" in data:  # Every binary form has one.
        yield _binary_kind(data), data
        return
    text = data.decode("utf-8-sig", "replace").strip()
    if not text:
        raise FormatError("the file is empty")
    if text.startswith(("[", "{")):
        yield from _json_parts(text.encode())
        return
    blocks = _PEM.findall(text)
    if len(blocks) != text.count("-----BEGIN "):
        raise FormatError("a PEM block is damaged or cut short")
    if len(blocks) > _MAX_PARTS:
        raise FormatError(f"the file holds more than {_MAX_PARTS} PEM blocks")
    for raw in map(_digits, blocks or [text]):
        yield _binary_kind(raw), raw


def _digits(text: str) -> bytes:
    """Decodes hex, or base64 in either alphabet. No evidence in base64 has only hex digits."""
    digits = "".join(text.split()).strip('"')
    if match := re.fullmatch("(?:0[xX])?([0-9A-Fa-f]*)", digits):
        if len(match[1]) % 2:
            raise FormatError("the hex has an odd number of digits, so one is missing")
        return bytes.fromhex(match[1])
    digits = digits.rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise FormatError("this is not binary evidence, hex, base64, PEM or JSON") from None


def _binary_kind(data: bytes) -> PartKind:
    if data[1:4] == b"\0\x02\0":  # A 16-bit version, then the key type P-256.
        return PartKind.TDX
    if data[1:4] == bytes(3) and data[0] in snp_report.VERSIONS:
        return PartKind.SNP
    if data[:1] != b"\x30":
        raise FormatError("this is not a TDX quote, an SEV-SNP report, a certificate or a CRL")
    try:
        with parsing("the CRL"):
            x509.load_der_x509_crl(data)
    except FormatError:
        pki.load(data, "the certificate")
        return PartKind.CERTIFICATE
    return PartKind.CRL


def _json_parts(data: bytes) -> list[tuple[PartKind, bytes]]:
    document: Any = read_json(data, object, "the JSON")
    match document:
        case [["JWT", *_], *_]:
            return [(PartKind.NRAS, data)]
        case [{"evidence": _}, *_]:
            return [(PartKind.GPU_DOCUMENT, gpu_report.document_of(data))]
        case {"quote": quote, "event_log": _}:
            if not isinstance(quote, str):
                raise FormatError("this is like dstack's answer, but its quote is not text")
            return [(PartKind.TDX, _digits(quote)), (PartKind.DSTACK_LOG, data)]
        case dict():
            for key, kind in _KEYS.items():
                if key in document:
                    return [(kind, data)]
    raise FormatError(
        "this JSON is not an NRAS response, a GPU document, a JWKS, dstack's answer with "
        "`quote` and `event_log`, or Intel's collateral in dcap-qvl's form"
    )
