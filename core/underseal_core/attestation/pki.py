"""Verifies fixed, short certificate chains.

General path validators refuse AMD's VCEKs, which have serial number 0 and no key identifiers.
Parsing and signatures are remembered by their bytes; dates are checked on every use.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.utils import CryptographyDeprecationWarning
from cryptography.x509.oid import PublicKeyAlgorithmOID as KeyKind

from underseal_core.attestation.untrusted import failing_as, limit, parsing
from underseal_core.dates import require_current
from underseal_core.errors import Check, FormatError, VerificationError
from underseal_core.schema import digest

MAX_CERTIFICATE = 16 << 10

# Merely to read a Diffie-Hellman key tests its primes, for minutes if a forger chose them.
_KEY_KINDS = (KeyKind.EC_PUBLIC_KEY, KeyKind.ED25519, KeyKind.RSAES_PKCS1_v1_5, KeyKind.RSASSA_PSS)


@dataclass(frozen=True, eq=False)
class Certificate:
    """Ask about extensions only once its signature holds: a forger's can take a megabyte."""

    role: str  # What messages call it.
    parsed: x509.Certificate
    key: CertificatePublicKeyTypes
    key_sha256: str  # Of the SubjectPublicKeyInfo.
    not_before: int
    not_after: int

    @cached_property
    def is_ca(self) -> bool:
        return any(isinstance(each, x509.BasicConstraints) and each.ca for each in self._values())

    @cached_property
    def vendor_extensions(self) -> Mapping[str, bytes]:
        return {
            each.oid.dotted_string: each.value
            for each in self._values()
            if isinstance(each, x509.UnrecognizedExtension)
        }

    def _values(self) -> list[x509.ExtensionType]:
        with parsing(self.role):
            return [extension.value for extension in self.parsed.extensions]


@lru_cache(maxsize=256)
def load(der: bytes, role: str) -> Certificate:
    limit(der, MAX_CERTIFICATE, role)
    with parsing(role), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Parsed a serial number", CryptographyDeprecationWarning)
        parsed = x509.load_der_x509_certificate(der)
        if parsed.public_key_algorithm_oid not in _KEY_KINDS:
            raise FormatError(f"{role} has a key that is not RSA, ECDSA or Ed25519")
        key = parsed.public_key()
        return Certificate(
            role,
            parsed,
            key,
            digest(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)),
            int(parsed.not_valid_before_utc.timestamp()),
            int(parsed.not_valid_after_utc.timestamp()),
        )


def from_pem(pem: bytes, what: str) -> list[bytes]:
    """Returns each certificate in `pem`, as DER."""
    with parsing(what), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Parsed a serial number", CryptographyDeprecationWarning)
        return [each.public_bytes(Encoding.DER) for each in x509.load_pem_x509_certificates(pem)]


def verify_chain(chain: list[Certificate], check: Check, now: int) -> int:
    """Checks a chain, leaf first, whose last member the caller trusts. Returns its expiry."""
    for issuer, subject in pairwise(reversed(chain)):  # So that each issuer is vouched for.
        _verify_link(subject, issuer, check)
    for each in chain:
        require_current(each.role, each.not_before, each.not_after, check, now)
    return min(each.not_after for each in chain)


@lru_cache(maxsize=256)
def _verify_link(subject: Certificate, issuer: Certificate, check: Check) -> None:
    with failing_as(
        lambda _: VerificationError(check, f"{subject.role} is not signed by {issuer.role}")
    ):
        subject.parsed.verify_directly_issued_by(issuer.parsed)
    if not issuer.is_ca:
        raise VerificationError(check, f"{issuer.role} may not issue certificates")


def signed_p384(key: CertificatePublicKeyTypes, r: int, s: int, message: bytes) -> bool:
    """Whether (r, s) is an ECDSA P-384 signature of `message`, with SHA-384."""
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP384R1):
        return False
    try:
        key.verify(encode_dss_signature(r, s), message, ec.ECDSA(hashes.SHA384()))
    except InvalidSignature:
        return False
    return True
