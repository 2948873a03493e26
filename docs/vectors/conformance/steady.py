"""Takes all chance out of the simulated vendors, so that each run makes the same bytes.

Importing this changes the sandbox for the whole process. Its keys are public and protect nothing.
"""

from functools import cache
from hashlib import sha384, shake_256
from itertools import count
from math import gcd, prod
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec, rsa, utils

from underseal_core.errors import FormatError
from underseal_core.schema import to_json
from underseal_core.tlog.note import Signature
from underseal_sandbox.hardware import Factory, amd, authority, intel

E, SALT = 65537, bytes(48)
_SMALL = prod(range(3, 2000, 2)) * E


@cache
def sign(key, message):
    """RFC 6979's ECDSA, with r and s side by side."""
    der = key.sign(message, ec.ECDSA(authority._hash(key), deterministic_signing=True))
    return b"".join(half.to_bytes(key.key_size // 8) for half in utils.decode_dss_signature(der))


def _prime(label):
    start = int.from_bytes(shake_256(label.encode()).digest(128)) | 3 << 1022 | 1
    return next(n for n in count(start, 2) if gcd(n, _SMALL) == 1 == pow(2, n - 1, n))


@cache
def _rsa(label):
    p, q = _prime(f"{label} p"), _prime(f"{label} q")
    d, public = pow(E, -1, (p - 1) * (q - 1)), rsa.RSAPublicNumbers(E, p * q)
    numbers = rsa.RSAPrivateNumbers(p, q, d, d % (p - 1), d % (q - 1), pow(q, -1, p), public)
    key = numbers.private_key(unsafe_skip_rsa_key_validation=True)
    return key.private_bytes(pem.Encoding.DER, pem.PrivateFormat.PKCS8, pem.NoEncryption())


@cache
def factory(product="Genoa"):
    saved = {"seed": bytes(32), "product": product, "ark": _rsa("ARK"), "ask": _rsa("ASK")}
    return Factory.from_bytes(to_json({"version": 1, **saved}))


def _salted_alike(der, signed, key):
    """Replaces the RSA-PSS signature at the end of `der` by one with a fixed salt (RFC 8017)."""
    if not isinstance(key, rsa.RSAPrivateKey):
        return der
    seed = sha384(bytes(8) + sha384(signed).digest() + SALT).digest()
    mask = b"".join(sha384(seed + n.to_bytes(4)).digest() for n in range(5))[:207]
    block = (int.from_bytes(b"\1" + SALT) ^ int.from_bytes(mask)) % (1 << 207 * 8 - 1)
    encoded, secret = int.from_bytes(block.to_bytes(207) + seed + b"\xbc"), key.private_numbers()
    return der[:-256] + pow(encoded, secret.d, secret.public_numbers.n).to_bytes(256)


def _issue(self, name, key, issuer=None, *, _issue=authority.Identity.__init__, **options):
    _issue(self, name, key, issuer, **options)
    signed = x509.load_der_x509_certificate(self.der).tbs_certificate_bytes
    self.der = _salted_alike(self.der, signed, (issuer or self).key)


def _list(self, *given, _list=authority.Identity.crl):
    der = _list(self, *given)
    return _salted_alike(der, x509.load_der_x509_crl(der).tbs_certlist_bytes, self.key)


def kept_cosignature(witness, note, now):
    """The library's ML-DSA always draws, so its one signature is kept for as long as it holds."""
    path, key = Path(__file__).with_name("ml-dsa.sig"), witness.verifier
    try:
        key.verify(note.signed([line := Signature(key.name, key.key_id, path.read_bytes())]))
    except (OSError, FormatError):
        path.write_bytes((line := witness.sign(note, now)).value)
    return line


intel.sign = amd.sign = sign
authority.Identity.__init__, authority.Identity.crl = _issue, _list
