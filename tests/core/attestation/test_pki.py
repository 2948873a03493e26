import json
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from msgspec.structs import replace

from support.evidence import COMPOSE, NOW, REPORT_DATA, factory, flip
from underseal_core.attestation import pki, quote
from underseal_core.errors import FormatError, VerificationError
from underseal_sandbox.hardware import Vm

DH, DHX = "2a864886f70d010301", "2a8648ce3e0201"
PLACES = ["vcek", "ask", "ark", "tcb_info_issuer_chain"]


def der(tag, *parts):
    body = b"".join(parts)
    size = len(body).to_bytes((len(body).bit_length() + 7) // 8)
    return bytes([tag] if len(body) < 128 else [tag, 128 + len(size)]) + size + body


def certificate_of(key_info):
    """An unsigned certificate, as anyone can make."""
    algorithm = der(0x30, der(6, bytes.fromhex("2a8648ce3d040302")))
    name = x509.Name.from_rfc4514_string("CN=host").public_bytes()
    validity = der(0x30, der(0x17, b"200101000000Z"), der(0x17, b"400101000000Z"))
    signed = der(0x30, der(2, b"\1"), algorithm, name, validity, name, key_info)
    return der(0x30, signed, algorithm, der(3, b"\0\1"))


def diffie_hellman(oid):
    prime, two = der(2, (2**1279 - 1).to_bytes(160)), der(2, b"\2")
    group = der(0x30, prime, two, prime if oid == DHX else b"")
    algorithm = der(0x30, der(6, bytes.fromhex(oid)), group)
    return certificate_of(der(0x30, algorithm, der(3, b"\0", two)))


def forging(place, forge, monkeypatch):
    """Has a forgery refused, and returns what the client asked the library about it."""
    vm = Vm(factory(), "tdx" if "chain" in place else "snp", "a", COMPOSE)
    stapled, asked = factory().staple(vm.quote(REPORT_DATA), NOW), []
    if "chain" in place:
        collateral = json.loads(stapled.collateral)
        forged = forge(pki.from_pem(collateral[place].encode(), place)[0])
        chain = {place: ssl.DER_cert_to_PEM_cert(forged) * 10}
        stapled = replace(stapled, collateral=json.dumps(collateral | chain))
    else:
        forged = forge(getattr(stapled, place))
        stapled = replace(stapled, **{place: forged})

    class Watched:
        def __init__(self, data):
            self.data, self.parsed = data, load(data)

        def __getattr__(self, name):
            if self.data == forged:
                asked.append(name)
            return getattr(self.parsed, name)

        def verify_directly_issued_by(self, issuer):
            self.parsed.verify_directly_issued_by(issuer.parsed)

    load = x509.load_der_x509_certificate
    monkeypatch.setattr(x509, "load_der_x509_certificate", Watched)
    monkeypatch.setattr(pki, "load", pki.load.__wrapped__)  # Or it would remember these.
    with pytest.raises((FormatError, VerificationError)):
        quote.verify(stapled, factory().policy, factory().roots, NOW)
    assert asked
    return asked


@pytest.mark.parametrize("oid", [DH, DHX])
@pytest.mark.parametrize("place", PLACES)
def test_a_hosts_key_is_never_tested_for_primes(place, oid, monkeypatch):
    assert "public_key" not in forging(place, lambda _: diffie_hellman(oid), monkeypatch)


@pytest.mark.parametrize("place", PLACES)
def test_a_hosts_extensions_are_never_read(place, monkeypatch):
    asked = forging(place, lambda genuine: flip(genuine, len(genuine) - 1), monkeypatch)
    assert "extensions" not in asked
    assert asked.count("public_key") <= 3


def test_a_tls_certificate_may_have_an_edwards_key():
    key = ed25519.Ed25519PrivateKey.generate().public_key()
    key_info = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    assert pki.load(certificate_of(key_info), "it").key == key
