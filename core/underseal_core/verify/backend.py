"""The offline verifier of a remote backend's evidence, run by the gateway and by the client.

A SecretVM makes other quotes with the same measurements as its boot quote: one for its signing
key and one for its key service. Only the TLS binding tells them apart for certain, and only the
gateway sees that; a client relies on the gateway's statement naming the quote.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from underseal_core.attestation import quote
from underseal_core.attestation.quote import Machine
from underseal_core.attestation.types import Image, Policy, SimulatedRoots
from underseal_core.attestation.untrusted import checking
from underseal_core.errors import VerificationError
from underseal_core.protocol.evidence import BackendEvidence
from underseal_core.protocol.manifest import Backend
from underseal_core.workload.secretvm import matching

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
    image = matching.require(
        machine, backend.images, backend.compose_sha256, evidence.app_id, "backend"
    )
    if not needs_gpu(backend, machine):
        return VerifiedBackend(machine, image, None, machine.expires)

    from underseal_core.attestation import nvidia  # Slow to import.

    nonce = gpu_nonce(machine.report_data)
    if evidence.token is None:
        raise VerificationError("gpu", "the backend has a GPU, but no token from NVIDIA for it")
    with checking("gpu"):
        gpus = nvidia.verify(evidence.token, nonce, roots, now)
    return VerifiedBackend(machine, image, gpus, min(machine.expires, gpus.expires))


def needs_gpu(backend: Backend, machine: Machine) -> bool:
    """`gpu = false` allows a machine without a GPU. It does not waive one that is there."""
    return backend.gpu or any(machine.report_data[32:])


def gpu_nonce(report_data: bytes) -> bytes:
    """The nonce that a boot quote's GPUs must have signed.

    Anyone's GPU will sign any nonce, so it must be one that the VM drew. A VM without a GPU
    leaves zeros here, and a quote for the key service has only the VM's 16-byte id.
    """
    if not any(report_data[48:]):
        raise VerificationError("gpu", "the quote binds no GPU")
    return report_data[32:]
