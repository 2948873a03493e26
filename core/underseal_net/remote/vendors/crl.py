"""Revocation lists, of Intel and of AMD."""

from cryptography import x509

from underseal_core.attestation import pki
from underseal_net.remote.vendors.cache import Dated


def dated_crl(der: bytes, issuer: pki.Certificate) -> Dated[bytes]:
    crl = x509.load_der_x509_crl(der)
    if not crl.is_signature_valid(issuer.key) or crl.next_update_utc is None:  # type: ignore[arg-type]
        raise ValueError("the list is not this issuer's")
    return Dated(der, crl.last_update_utc.timestamp(), crl.next_update_utc.timestamp())
