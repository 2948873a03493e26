"""The `/gpu` document of a SecretVM: an SPDM exchange that each GPU signed."""

from typing import Annotated

import msgspec

from underseal_core.attestation import pki
from underseal_core.attestation.untrusted import read_json
from underseal_core.errors import FormatError, VerificationError
from underseal_core.schema import digest

MAX_GPUS = 64
# SHA-256 of the certificate of "NVIDIA Device Identity CA".
DEVICE_ROOT = "102bf659d5419614c9d8e6aecebc80454eb26b1df6a769ac720b9a690b167b48"

GET_MEASUREMENTS = b"\xe0\x01\xff"  # After the SPDM version: all of them, with a signature.
REQUEST_SIZE = 37
_SIGNATURE_SIZE = 96


class GpuReport(msgspec.Struct):
    certificate: bytes  # A PEM chain, leaf first.
    evidence: bytes

    @property
    def nonce(self) -> bytes:
        exchange = self.evidence
        if len(exchange) <= REQUEST_SIZE + _SIGNATURE_SIZE or exchange[1:4] != GET_MEASUREMENTS:
            raise FormatError("the GPU's evidence is not a signed SPDM measurement exchange")
        return exchange[4:36]


class GpuDocument(msgspec.Struct):
    nonce: str
    arch: str
    evidence_list: Annotated[list[GpuReport], msgspec.Meta(min_length=1, max_length=MAX_GPUS)]


class _Listed(GpuReport):
    claimed: str = msgspec.field(name="nonce")
    arch: str


def document_of(evidence_list: bytes) -> bytes:
    """Makes a GPU document of the bare list that NVIDIA's SDK saves."""
    listed = read_json(evidence_list, list[_Listed], "the list of GPU evidence")
    if len({each.claimed.lower() for each in listed}) != 1:
        raise FormatError("the list of GPU evidence is empty, or names more than one nonce")
    reports = [GpuReport(each.certificate, each.evidence) for each in listed]
    return msgspec.json.encode(GpuDocument(listed[0].claimed, listed[0].arch, reports))


def parse(gpu_document: bytes) -> GpuDocument:
    return read_json(gpu_document, GpuDocument, "the GPU document")


def evidence_nonce(gpu_document: bytes) -> bytes:
    """Returns the nonce inside the signed exchanges. It leaves their signatures to NRAS."""
    document = parse(gpu_document)
    if any(report.nonce.hex() != document.nonce.lower() for report in document.evidence_list):
        raise VerificationError("gpu", "the GPU document's nonce is not the one its GPUs signed")
    return document.evidence_list[0].nonce


def verify(report: GpuReport, now: int, root_sha256: str = DEVICE_ROOT) -> pki.Certificate:
    """Returns the certificate of the genuine GPU that signed. Only NRAS can judge its firmware."""
    ders = pki.from_pem(report.certificate, "the GPU's certificate chain")
    if len(ders) > 8 or digest(ders[-1]) != root_sha256:
        raise VerificationError("gpu", "the GPU's certificates do not end at NVIDIA's device root")
    chain = [pki.load(der, f"the GPU's certificate {n}") for n, der in enumerate(ders, 1)]
    pki.verify_chain(chain, "gpu", now)
    signed, signature = report.evidence[:-_SIGNATURE_SIZE], report.evidence[-_SIGNATURE_SIZE:]
    r, s = int.from_bytes(signature[:48]), int.from_bytes(signature[48:])
    if not pki.signed_p384(chain[0].key, r, s, signed):
        raise VerificationError("gpu", "the GPU's evidence is not signed by its certificate")
    return chain[0]
