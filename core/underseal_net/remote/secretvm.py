"""Fetches what a SecretVM's attest server serves, over connections that its quote binds.

Nothing here shows that the quote is genuine: that is for `underseal_core.attestation`.
"""

import base64
import ssl
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated, Literal, NamedTuple, Protocol, Self

import anyio
import httpx
import msgspec

from underseal_core.attestation import pki, quote
from underseal_core.errors import FormatError, NetworkError, TooLarge, VerificationError
from underseal_core.workload.secretvm import boot_quote, matching

PORTS = (21434, 29343)  # Behind the proxy of a GPU host, then the server's own.
TIMEOUT = 5.0  # For each document, from connecting to its last byte.
MAX_DOCUMENT = 1 << 20  # The largest, the evidence of eight GPUs, is about 100 KB.

_SNP_REPORT_BASE64 = 1580

Binding = Literal["spki", "certificate"]


class Answer(NamedTuple):
    status: int
    body: bytes
    certificate: bytes | None  # The leaf, as DER, of the very connection that delivered `body`.


class Transport(Protocol):
    async def get(self, path: str) -> Answer:
        """Keeps to `TIMEOUT` and `MAX_DOCUMENT`; raises `NetworkError` or `TooLarge`."""


class NotBound(VerificationError):
    """The peer does not hold the attested TLS key."""

    def __init__(self) -> None:
        super().__init__("backend", "the TLS key is not the one that the quote binds")


def tls_context() -> ssl.SSLContext:
    """The handshake still proves that the peer holds its key. The quote, not a CA, vouches."""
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
    dstack_app_id: Annotated[str, msgspec.Meta(pattern=r"\A(?:[0-9a-fA-F]{40})?\Z")] | None = None


@dataclass(frozen=True)
class AttestServer:
    """One boot of a SecretVM. Each document must come from the key that its quote binds."""

    transport: Transport
    cpu: Answer
    quote: bytes
    binding: Binding
    key: bytes  # `key_of` the attested certificate.

    @classmethod
    async def connect(cls, transport: Transport) -> Self:
        cpu = await transport.get("/cpu")
        quote, report_data = decode_quote(body_of(cpu, "/cpu"))
        binding = binding_of(report_data, cpu.certificate)
        return cls(transport, cpu, quote, binding, key_of(cpu.certificate))

    async def gpu(self) -> bytes:
        """The document to send to NRAS."""
        answer = await self._get("/gpu")
        if answer.status == 404:
            raise VerificationError("gpu", "the machine serves no GPU evidence")
        return body_of(answer, "/gpu")

    async def compose_candidates(self) -> tuple[bytes, ...]:
        answer = await self._get("/docker-compose")
        return matching.compose_candidates(body_of(answer, "/docker-compose"))

    async def app_id(self) -> bytes:
        """Empty under the plain RTMR3 scheme. Self-reported, until a replay with it matches."""
        answer = await self._get("/info")
        if answer.status == 404:  # Older builds.
            return b""
        try:
            info = msgspec.json.decode(body_of(answer, "/info"), type=_Info)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise FormatError("the attest server's /info is malformed") from None
        return bytes.fromhex(info.dstack_app_id or "")

    async def _get(self, path: str) -> Answer:
        answer = await self.transport.get(path)
        if key_of(answer.certificate) != self.key:
            raise NotBound
        return answer


def body_of(answer: Answer, path: str) -> bytes:
    if answer.status != 200:
        raise NetworkError(f"the server answered {path} with status {answer.status}")
    return answer.body


class HttpxTransport:
    """For a plain install. Use it with `async with`."""

    def __init__(self, url: str) -> None:
        self._client = httpx.AsyncClient(
            base_url=url,
            verify=tls_context(),
            trust_env=False,
            timeout=None,
            headers={"accept-encoding": "identity"},
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    async def get(self, path: str) -> Answer:
        try:
            with anyio.fail_after(TIMEOUT):
                async with self._client.stream("GET", path) as response:
                    tls = response.extensions["network_stream"].get_extra_info("ssl_object")
                    certificate = tls.getpeercert(True) if tls else None
                    body = bytearray()
                    async for piece in response.aiter_raw():
                        body += piece
                        if len(body) > MAX_DOCUMENT:
                            raise TooLarge(f"{path} is longer than {MAX_DOCUMENT} bytes")
        except (httpx.HTTPError, OSError):
            raise NetworkError(f"the attest server did not deliver {path}") from None
        return Answer(response.status_code, bytes(body), certificate)
