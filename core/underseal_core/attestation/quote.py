"""The `hardware` check, for a quote of either platform."""

from underseal_core.attestation.machine import Machine
from underseal_core.attestation.types import Policy, Quote, SimulatedRoots, TdxQuote

__all__ = ["Machine", "verify"]


def verify(quote: Quote, policy: Policy, roots: SimulatedRoots | None, now: int) -> Machine:
    """With `roots`, they alone count and the vendors' own do not."""
    # Each platform's libraries are slow to import, and a service rarely uses both.
    if isinstance(quote, TdxQuote):
        from underseal_core.attestation import tdx

        return tdx.verify(quote, policy, roots, now)

    from underseal_core.attestation import snp

    return snp.verify(quote, policy, roots, now)
