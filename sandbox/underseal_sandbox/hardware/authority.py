"""Keys, certificates and CRLs for the simulated vendors."""

import hmac
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import NameOID

Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

HOUR = 3600
DAY = 24 * HOUR
ALWAYS = (0, 4102444800)  # From 1970 to 2100.


def derive(seed: bytes, label: str) -> bytes:
    return hmac.digest(seed, label.encode(), "sha512")


def derive_key(seed: bytes, label: str, curve: ec.EllipticCurve) -> ec.EllipticCurvePrivateKey:
    """Derives a key from the seed, so that processes need to share only the seed."""
    scalar = int.from_bytes(derive(seed, label)[: curve.key_size // 8 - 1]) + 1
    return ec.derive_private_key(scalar, curve)


def sign(key: Key, message: bytes) -> bytes:
    """Signs with ECDSA, and returns r and s, big-endian, side by side."""
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    halves = decode_dss_signature(key.sign(message, ec.ECDSA(_hash(key))))
    return b"".join(half.to_bytes(key.key_size // 8) for half in halves)


class Identity:
    """A key with its certificate, which is self-signed if there is no issuer."""

    def __init__(
        self,
        name: str,
        key: Key,
        issuer: "Identity | None" = None,
        *,
        ca: bool = False,
        validity: tuple[int, int] = ALWAYS,
        extensions: Mapping[str, bytes] = {},
    ) -> None:
        self.key = key
        self.name: x509.Name = x509.Name(
            [
                x509.NameAttribute(NameOID.COMMON_NAME, name),
                x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Underseal simulated hardware"),
            ]
        )
        signer = issuer or self
        key_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        self.serial = int.from_bytes(key_id.digest[:16]) + 1
        usage = x509.KeyUsage(not ca, False, False, False, False, ca, ca, False, False)
        builder = (
            x509.CertificateBuilder()
            .subject_name(self.name)
            .issuer_name(signer.name)
            .public_key(key.public_key())
            .serial_number(self.serial)
            .not_valid_before(moment(validity[0]))
            .not_valid_after(moment(validity[1]))
            .add_extension(x509.BasicConstraints(ca, None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(key_id, critical=False)
        )
        for oid, value in extensions.items():
            extension = x509.UnrecognizedExtension(x509.ObjectIdentifier(oid), value)
            builder = builder.add_extension(extension, critical=False)
        certificate = builder.sign(signer.key, _hash(signer.key), **_scheme(signer.key))
        self.der = certificate.public_bytes(Encoding.DER)
        self.pem = certificate.public_bytes(Encoding.PEM)
        self.chain: bytes = self.pem + (issuer.chain if issuer else b"")  # PEM, up to the root.

    def crl(self, now: int, lifetime: int, revoked: Iterable[int] = ()) -> bytes:
        issued = moment(now - HOUR)
        builder = (
            x509.CertificateRevocationListBuilder()
            .issuer_name(self.name)
            .last_update(issued)
            .next_update(moment(now + lifetime))
            .add_extension(x509.CRLNumber(1), critical=False)
        )
        for serial in revoked:
            entry = x509.RevokedCertificateBuilder().serial_number(serial).revocation_date(issued)
            builder = builder.add_revoked_certificate(entry.build())
        crl = builder.sign(self.key, _hash(self.key), **_scheme(self.key))
        return crl.public_bytes(Encoding.DER)


def moment(time: int) -> datetime:
    return datetime.fromtimestamp(time, UTC)


def _hash(key: Key) -> hashes.SHA256 | hashes.SHA384:
    return hashes.SHA256() if key.key_size == 256 else hashes.SHA384()


def _scheme(key: Key) -> dict[str, Any]:
    if isinstance(key, rsa.RSAPrivateKey):
        return {"rsa_padding": padding.PSS(padding.MGF1(hashes.SHA384()), 48)}
    # A root is pinned by its bytes, so every process must arrive at the same ones.
    return {"ecdsa_deterministic": True}
