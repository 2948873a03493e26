"""SCRT Labs' SecretVM. What a machine says of its boot is its app id, if it has one."""

from underseal_core.attestation.machine import Machine
from underseal_core.workload.kind import Kind, Software
from underseal_core.workload.secretvm import images, matching


def _matches(machine: Machine, software: Software, app_id: bytes) -> bool:
    found = matching.match(machine, software.images, software.compose_sha256, app_id)
    return found.image is not None


def _accept(machine: Machine, software: Software, app_id: bytes) -> images.Image:
    return matching.require(machine, software.images, software.compose_sha256, app_id, "release")


KIND = Kind(
    title="SecretVM",
    images=(images.TdxImage, images.SnpImage),
    operator_could=(
        "SecretVM measures neither its .env file nor a disk kept from an earlier boot, so the "
        "operator could run other software under the published measurements and read prompts"
    ),
    matches=_matches,
    accept=_accept,
    describe=images.label,
)
