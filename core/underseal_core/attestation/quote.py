"""The `hardware` check, for a quote of either platform."""

from typing import TYPE_CHECKING, Literal

from underseal_core.attestation import snp_report
from underseal_core.attestation.machine import Machine
from underseal_core.attestation.types import Policy, Quote, SimulatedRoots, TdxQuote

if TYPE_CHECKING:
    from underseal_core.attestation import tdx


def parse(raw: bytes) -> "tdx.UnverifiedQuote | snp_report.UnverifiedReport":
    """Returns what a quote of either platform claims, unverified."""
    if len(raw) == snp_report.SIZE:
        return snp_report.parse(raw)
    from underseal_core.attestation import tdx

    return tdx.parse(raw)


def verify(quote: Quote, policy: Policy, roots: SimulatedRoots | None, now: int) -> Machine:
    """Verifies a quote and returns its machine. Any `roots` replace the vendors' own."""
    # Each platform's libraries are slow to import, and a service rarely uses both.
    if isinstance(quote, TdxQuote):
        from underseal_core.attestation import tdx

        return tdx.verify(quote, policy, roots, now)

    from underseal_core.attestation import snp

    return snp.verify(quote, policy, roots, now)


def claimed(raw: bytes) -> Machine:
    """Returns the machine that a quote claims, unverified. No client may rely on it."""
    own = parse(raw)
    platform: Literal["tdx", "snp"] = "snp" if len(raw) == snp_report.SIZE else "tdx"
    return Machine(platform, own.report_data, own.hardware_id, own.measurements, 0, "")
