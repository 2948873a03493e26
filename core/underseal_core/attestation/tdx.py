"""Verifies Intel TDX quotes, versions 4 and 5. dcap-qvl checks signatures; the policy is ours."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import dcap_qvl
import msgspec

from underseal_core import dates
from underseal_core.attestation import pki, tdx_dates
from underseal_core.attestation.machine import Machine, TdxMeasurements
from underseal_core.attestation.types import Policy, SimulatedRoots, TdxQuote
from underseal_core.attestation.untrusted import excerpt, failing_as, limit, parsing
from underseal_core.errors import FormatError, VerificationError

MAX_QUOTE = 32 << 10
MAX_COLLATERAL = 1 << 20

# All of dcap-qvl's words that a check may repeat. Its other text can hold a forger's, unmarked.
_CAUSES = (
    "CertRevoked",
    "CertExpired",
    "CertNotValidYet",
    "CrlExpired",
    "UnknownIssuer",
    "TCBInfo expired",
    "QE Identity expired",
    "issue date is in the future",
    "Fmspc mismatch",
    "No matching TCB level found",
    "TCB status is invalid",
    "TDX module TCB level check",
    "TDX module identity check",
    "Unknown QE vendor ID",
    "Debug mode is enabled",
    "TD migration is enabled",
    "TD profiling is enabled",
    "SEPT_VE_DISABLE is not enabled",
    "Reserved bits in TD attributes are set",
    "Signature is invalid",
    "signature is invalid",
)


@dataclass(frozen=True, slots=True)
class UnverifiedQuote:
    """What a quote claims. Nothing here is verified."""

    version: int
    report_data: bytes
    hardware_id: str
    measurements: TdxMeasurements
    fmspc: str  # Lower-case hex. It and `ca` select the collateral.
    ca: str  # "platform" or "processor".


class Collateral(msgspec.Struct):
    """dcap-qvl's JSON form. Its Python binding checks these types, but its JavaScript does not."""

    pck_crl_issuer_chain: str
    root_ca_crl: str
    pck_crl: str
    tcb_info_issuer_chain: str
    tcb_info: str
    tcb_info_signature: str
    qe_identity_issuer_chain: str
    qe_identity: str
    qe_identity_signature: str
    pck_certificate_chain: str | None = None


class _Tcb(msgspec.Struct):
    status: str
    advisory_ids: list[str]


class _Pck(msgspec.Struct):
    ppid: list[int]


class _Platform(msgspec.Struct):
    pck: _Pck


class _Claims(msgspec.Struct):
    tcb: _Tcb
    platform: _Platform
    earliest_expiration_date: int


def parse(raw: bytes) -> UnverifiedQuote:
    limit(raw, MAX_QUOTE, "the TDX quote")
    with parsing("the TDX quote"):
        quote = dcap_qvl.parse_quote(raw)
        if not quote.is_tdx():
            raise FormatError("the quote is of an SGX enclave, not of a TDX VM")
        pck = quote.pck_extension()
        if pck is None:
            raise FormatError("the TDX quote holds no readable PCK certificate")
        body: Any = quote.report
        registers = (body.mr_td, body.rt_mr0, body.rt_mr1, body.rt_mr2, body.rt_mr3)
        return UnverifiedQuote(
            quote.header.version,
            body.report_data,
            pck.ppid.hex(),
            TdxMeasurements(*(register.hex() for register in registers)),
            pck.fmspc.hex(),
            quote.ca(),
        )


def verify(quote: TdxQuote, policy: Policy, roots: SimulatedRoots | None, now: int) -> Machine:
    view = parse(quote.raw)
    limit(quote.collateral, MAX_COLLATERAL, "Intel's collateral")
    with parsing("Intel's collateral"):
        collateral = dcap_qvl.QuoteCollateralV3.from_json(quote.collateral)
        given = msgspec.json.decode(quote.collateral, type=Collateral)
    used = given.tcb_info_issuer_chain, given.qe_identity_issuer_chain, given.pck_certificate_chain
    for chain in filter(None, used):
        limit(chain, pki.MAX_CERTIFICATE, "a chain of Intel's")

    def refused(reason: str) -> VerificationError:
        return _library_refused(reason, tdx_dates.untimely(quote.raw, collateral, now))

    with failing_as(refused):
        # This refuses debug mode and anything revoked, and leaves the status for us to judge.
        try:
            verified = dcap_qvl.QuoteVerifier(roots.intel if roots else None).verify_with_policy(
                quote.raw, collateral, now, dcap_qvl.QuotePolicy.claims_only(now)
            )
        except ValueError:
            # That error leaves out its cause, such as a revocation. These calls' errors name it.
            if roots:
                dcap_qvl.verify_with_root_ca(quote.raw, collateral, roots.intel, now)
            else:
                dcap_qvl.verify(quote.raw, collateral, now)
            raise
        claims = msgspec.json.decode(verified.to_json(), type=_Claims)
    _require_signer_under_root(collateral.tcb_info_issuer_chain)
    _require_signer_under_root(collateral.qe_identity_issuer_chain)
    # dcap-qvl still takes collateral in the second in which it ends.
    dates.require_current("Intel's collateral", 0, claims.earliest_expiration_date, "hardware", now)

    status = claims.tcb.status
    if claims.tcb.advisory_ids:
        status += f" ({excerpt(', '.join(claims.tcb.advisory_ids))})"
    if claims.tcb.status not in policy.tdx_statuses:
        accepted = " or ".join(policy.tdx_statuses) or "none"
        raise VerificationError(
            "hardware", f"the TDX platform's status is {status}; the policy accepts {accepted}"
        )
    signer = "a simulated root" if roots else "Intel's root"
    return Machine(
        "tdx",
        view.report_data,
        # Collateral may carry a PCK chain of its own, so the quote's is not always the one checked.
        bytes(claims.platform.pck.ppid).hex(),
        view.measurements,
        claims.earliest_expiration_date,
        f"Intel TDX quote under {signer}, nothing revoked, debug off, status {status}",
    )


@lru_cache(maxsize=4)
def _require_signer_under_root(chain: str) -> None:
    """Requires Intel's TCB signer to stand directly under the root. A PCK key is one CA lower.

    dcap-qvl takes any leaf under the root as the signer of collateral, so one key extracted from
    any chip could declare every platform up to date.
    """
    what = "the signer of Intel's collateral"
    with parsing(what):
        certificates = [pki.load(der, what).parsed for der in pki.from_pem(chain.encode(), what)]
        # Blocks are counted in the text, as the two libraries may not read the same ones.
        if chain.count("-----BEGIN") == len(certificates) == 2:
            signer, root = certificates
            if signer.issuer == root.subject == root.issuer:
                return
    raise _refused("its collateral is not signed by Intel's TCB signing key")


def _library_refused(reason: str, untimely: VerificationError | None) -> VerificationError:
    """Names a known cause, and then the date that explains it, or else quotes the library."""
    reason = reason.removeprefix("Verification failed: ").replace(" Caused by:", ":")
    cause = next((each for each in _CAUSES if each in reason), "it or its collateral is invalid")
    if untimely:
        return type(untimely)("hardware", f"{_refused(cause).detail}; {untimely.detail}")
    return _refused(cause if reason == cause else f"{cause}: '{reason}'")


def _refused(reason: str) -> VerificationError:
    return VerificationError("hardware", f"the TDX quote does not verify: {reason}")
