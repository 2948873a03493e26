"""Fetches what a SecretVM's attest server serves, over connections that its quote binds.

Nothing here shows that the quote is genuine: that is for `underseal_core.attestation`.
"""

import base64
import re
import ssl
from dataclasses import dataclass
from hashlib import sha256
from typing import Literal, Self

import msgspec

from underseal_core.attestation import pki, quote
from underseal_core.errors import FormatError, NetworkError, VerificationError
from underseal_core.protocol import boot_quote
from underseal_core.schema import from_json
from underseal_core.workload.secretvm import matching
from underseal_net.fetch import Fetched, Fetcher, Fields

PORTS = (21434, 29343)  # Behind the proxy of a GPU host, then the server's own.
TIMEOUT = 5.0  # For each document, from connecting to its last byte.
MAX_DOCUMENT = 1 << 20  # The largest, the evidence of eight GPUs, is about 100 KB.

_SNP_REPORT_BASE64 = 1580

Binding = Literal["spki", "certificate"]


@dataclass(frozen=True)
class Origin:
    """One server of a SecretVM, and the fetcher that reaches it."""

    url: str
    fetcher: Fetcher

    async def get(self, path: str, headers: Fields = ()) -> Fetched:
        url = self.url.rstrip("/") + path
        try:
            return await self.fetcher.fetch(
                url, limit=MAX_DOCUMENT, seconds=TIMEOUT, headers=headers
            )
        except NetworkError:
            raise NetworkError(f"the attest server did not deliver {path}") from None


class NotBound(VerificationError):
    """The peer does not hold the attested TLS key."""

    def __init__(self) -> None:
        super().__init__("backend", "the TLS key is not the one that the quote binds")


def tls_context() -> ssl.SSLContext:
    """Accepts any certificate, as the quote vouches for its key. The peer must still hold it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def key_of(certificate: bytes | None) -> bytes:
    """The SHA-256 of a certificate's SubjectPublicKeyInfo."""
    try:
        return bytes.fromhex(pki.load(certificate or b"", "the TLS certificate").key_sha256)
    except FormatError:
        raise NotBound from None


def binding_of(report_data: bytes, certificate: bytes | None) -> Binding:
    if boot_quote.tls_binding(report_data) == key_of(certificate):
        return "spki"
    if certificate and boot_quote.tls_binding(report_data) == sha256(certificate).digest():
        return "certificate"
    raise NotBound


def decode_quote(document: bytes) -> tuple[bytes, bytes]:
    """The quote in a `/cpu` document, and its unverified reportData."""
    text = document.strip()
    try:
        if len(text) == _SNP_REPORT_BASE64:
            raw = base64.b64decode(text, validate=True)
        else:
            raw = base64.b16decode(text, casefold=True)
    except ValueError:
        raise FormatError("/cpu is neither a TDX quote nor an SEV-SNP report") from None
    return raw, quote.parse(raw).report_data


class _Info(msgspec.Struct):
    dstack_app_id: str = ""


@dataclass(frozen=True)
class AttestServer:
    """One boot of a SecretVM. Each document must come from the key that its quote binds."""

    origin: Origin
    cpu: Fetched
    quote: bytes
    binding: Binding
    key: bytes  # `key_of` the attested certificate.

    @classmethod
    async def connect(cls, origin: Origin) -> Self:
        cpu = await origin.get("/cpu")
        quote, report_data = decode_quote(body_of(cpu, "/cpu"))
        binding = binding_of(report_data, cpu.certificate)
        return cls(origin, cpu, quote, binding, key_of(cpu.certificate))

    async def gpu(self) -> bytes:
        """Fetches the GPU evidence, in the form that NRAS takes."""
        answer = await self._get("/gpu")
        if answer.status == 404:
            raise VerificationError("gpu", "the machine serves no GPU evidence")
        return body_of(answer, "/gpu")

    async def compose_candidates(self) -> tuple[bytes, ...]:
        answer = await self._get("/docker-compose")
        return matching.compose_candidates(body_of(answer, "/docker-compose"))

    async def app_id(self) -> bytes:
        """Fetches the VM's dstack app id, which is empty under the plain RTMR3 scheme.

        It is only the VM's own claim until a replay of the measurements with it matches. So any
        failure counts as none: older builds answer 404, and the proxy of a GPU host 401.
        """
        try:
            info = from_json(body_of(await self._get("/info"), "/info"), _Info, "/info")
        except (NetworkError, FormatError):
            return b""
        digits = re.fullmatch(r"(?:0[xX])?([0-9a-fA-F]{40})", info.dstack_app_id.strip())
        return bytes.fromhex(digits[1]) if digits else b""

    async def _get(self, path: str) -> Fetched:
        answer = await self.origin.get(path)
        if key_of(answer.certificate) != self.key:
            raise NotBound
        return answer


def body_of(answer: Fetched, path: str) -> bytes:
    if answer.status != 200:
        raise NetworkError(f"the server answered {path} with status {answer.status}")
    return answer.body
