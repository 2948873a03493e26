"""Finds the dates that dcap-qvl's errors leave out. They only explain, and are not verified."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

import dcap_qvl
import msgspec
from cryptography import x509

from underseal_core import dates
from underseal_core.attestation import pki
from underseal_core.attestation.untrusted import parsing
from underseal_core.errors import FormatError, VerificationError

_LONGEST_CHAIN = 3  # Of Intel's. A forger's can hold thousands.


class _Span(NamedTuple):
    what: str
    start: int
    end: int


class _Dated(msgspec.Struct, rename="camel"):
    issue_date: datetime
    next_update: datetime


def untimely(
    raw: bytes, collateral: dcap_qvl.QuoteCollateralV3, now: int
) -> VerificationError | None:
    """Names the part that is the last to become valid, or else the first to expire."""
    try:
        with parsing("Intel's collateral"):
            spans = list(_spans(raw, collateral))
    except FormatError:
        return None
    last, first = max(spans, key=lambda span: span.start), min(spans, key=lambda span: span.end)
    return dates.untimely(*(last if now < last.start else first), "hardware", now)


def _spans(raw: bytes, collateral: dcap_qvl.QuoteCollateralV3) -> Iterator[_Span]:
    for what, text in (("TCB info", collateral.tcb_info), ("QE identity", collateral.qe_identity)):
        dated = msgspec.json.decode(text, type=_Dated)
        yield _between(f"Intel's {what}", dated.issue_date, dated.next_update)
    for der in (collateral.pck_crl, collateral.root_ca_crl):
        crl = x509.load_der_x509_crl(der)
        if crl.next_update_utc:
            yield _between("Intel's revocation list", crl.last_update_utc, crl.next_update_utc)
    for chain in (
        dcap_qvl.parse_quote(raw).cert_chain_pem_bytes() or b"",
        collateral.tcb_info_issuer_chain.encode(),
        collateral.qe_identity_issuer_chain.encode(),
    ):
        for der in pki.from_pem(chain, "Intel's certificate")[:_LONGEST_CHAIN]:
            certificate = pki.load(der, "Intel's certificate")
            yield _Span(certificate.role, certificate.not_before, certificate.not_after)


def _between(what: str, start: datetime, end: datetime) -> _Span:
    return _Span(what, int(start.timestamp()), int(end.timestamp()))
