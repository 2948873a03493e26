"""Whom an app trusts. Where one party alone could defeat a check, the app must accept that."""

from dataclasses import dataclass
from typing import Literal

from underseal_core.attestation.types import Policy
from underseal_core.errors import Check, VerificationError
from underseal_core.protocol.service import Service
from underseal_core.tlog.keys import Verifier
from underseal_core.urls import host_of, is_loopback

Party = Literal["operator", "publisher"]


@dataclass(frozen=True)
class Reliance:
    """A party that the app trusts, and what it could do."""

    party: Party
    could: str


@dataclass(frozen=True)
class Trust:
    """What the app accepts. It never comes from the service file, which is the publisher's."""

    simulated: bool = False
    parties: frozenset[Party] = frozenset()
    witnesses: tuple[Verifier, ...] = ()  # Independent ones, beside those that are built in.

    def require_hardware(self, service: Service) -> None:
        """Refuses simulated hardware, unless the app allows it or every relay is on loopback."""
        local = all(is_loopback(host_of(relay, "relay")) for relay in service.relays)
        if service.simulated and not (self.simulated or local):
            raise VerificationError(
                "hardware",
                "the service file trusts simulated hardware, which protects nothing; "
                "for a test, pass allow_simulated=True (--allow-simulated)",
            )

    def rely(self, service: Service, party: Party, could: str, check: Check) -> Reliance:
        """Fails `check` unless the app trusts `party`, or already accepts simulated hardware."""
        simulated = service.simulated is not None and party not in service.simulated.untrusted
        if party not in self.parties and not simulated:
            raise VerificationError(
                check, f"{could}; to accept that, pass trust_{party}=True (--trust-{party})"
            )
        return Reliance(party, could)


def operator_could(policy: Policy) -> str | None:
    """Says what the operator of a TDX machine could do under this policy, if anything."""
    if set(policy.tdx_statuses) <= {"UpToDate"}:
        return None
    return (
        "the service file admits machines that Intel does not rate as up to date, so the operator "
        "could use a known flaw to read prompts"
    )
