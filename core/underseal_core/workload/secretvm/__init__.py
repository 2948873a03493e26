"""SCRT Labs' SecretVM. What a machine says of its boot is its app id, if it has one."""

from underseal_core.attestation.machine import Machine
from underseal_core.workload.kind import Kind, Software
from underseal_core.workload.secretvm import boot_quote, images, matching


def _matches(machine: Machine, software: Software, app_id: bytes) -> bool:
    found = matching.match(machine, software.images, software.compose_sha256, app_id)
    return found.image is not None


def _accept(machine: Machine, software: Software, app_id: bytes) -> images.Image:
    return matching.require(machine, software.images, software.compose_sha256, app_id, "release")


KIND = Kind("SecretVM", _matches, _accept, images.label, boot_quote.has_gpu, boot_quote.gpu_nonce)
