"""dstack on TDX. What a machine says of its boot is the events in RTMR3, as JSON."""

from underseal_core.attestation.machine import Machine, TdxMeasurements
from underseal_core.errors import FormatError, VerificationError
from underseal_core.schema import from_json
from underseal_core.workload.dstack import events, images
from underseal_core.workload.dstack.events import Event, Events
from underseal_core.workload.dstack.images import DstackImage
from underseal_core.workload.kind import Kind, Software


def _proven(
    machine: Machine, software: Software, boot: bytes
) -> tuple[DstackImage, tuple[Event, ...]] | None:
    """The image and the events, if the quote shows that they booted this `app-compose.json`."""
    measured = machine.measurements
    if not isinstance(measured, TdxMeasurements):
        return None
    registers = (measured.mrtd, measured.rtmr0, measured.rtmr1, measured.rtmr2)
    for image in software.images:
        if registers == (image.mrtd, image.rtmr0, image.rtmr1, image.rtmr2):
            break
    else:
        return None
    try:
        claimed = from_json(boot, Events, "the events")
    except FormatError:
        return None
    named = Event(events.COMPOSE, bytes.fromhex(software.compose_sha256)) in claimed
    return (image, claimed) if named and events.replay(claimed) == measured.rtmr3 else None


def _accept(machine: Machine, software: Software, boot: bytes) -> DstackImage:
    proven = _proven(machine, software, boot)
    if proven is None:
        raise VerificationError("release", "the VM's measurements are not of this release")
    image, booted = proven
    if reason := events.deviation(booted, software.compose_sha256, software.gpu):
        raise VerificationError("release", f"the VM did not boot as a release must: {reason}")
    if not images.is_recent(image.version):
        raise VerificationError("release", f"dstack {image.version} lacks fixes that a node needs")
    return image


KIND = Kind(
    title="dstack",
    images=(DstackImage,),
    operator_could=None,
    matches=lambda *claim: _proven(*claim) is not None,
    accept=_accept,
    describe=images.describe,
)
