"""The `backend` check, and `gpu` for a backend. Both the gateway and the client run it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from underseal_core.attestation import quote
from underseal_core.attestation.machine import Machine
from underseal_core.attestation.types import Policy, SimulatedRoots
from underseal_core.attestation.untrusted import checking
from underseal_core.errors import VerificationError
from underseal_core.protocol import boot_quote
from underseal_core.protocol.evidence import BackendEvidence
from underseal_core.protocol.manifest import Backend
from underseal_core.workload import Image, kind_of

if TYPE_CHECKING:
    from underseal_core.attestation.nvidia import Gpus


@dataclass(frozen=True)
class VerifiedBackend:
    machine: Machine
    image: Image
    gpus: "Gpus | None"
    expires: int


def verify(
    evidence: BackendEvidence,
    backend: Backend,
    policy: Policy,
    roots: SimulatedRoots | None,
    now: int,
) -> VerifiedBackend:
    with checking("backend"):
        machine = quote.verify(evidence.boot_quote, policy, roots, now)
        image = kind_of(backend).accept(machine, backend, evidence.boot)
    if not needs_gpu(backend, machine):
        return VerifiedBackend(machine, image, None, machine.expires)

    from underseal_core.attestation import nvidia  # Slow to import.

    nonce = boot_quote.gpu_nonce(machine.report_data)
    if evidence.token is None:
        raise VerificationError("gpu", "the backend has a GPU, but no token from NVIDIA for it")
    with checking("gpu"):
        gpus = nvidia.verify(evidence.token, nonce, roots, now)
    return VerifiedBackend(machine, image, gpus, min(machine.expires, gpus.expires))


def needs_gpu(backend: Backend, machine: Machine) -> bool:
    """`gpu = false` allows a machine without a GPU. It does not waive one that is there."""
    return backend.gpu or boot_quote.has_gpu(machine.report_data)
