"""A simulated dstack VM on TDX, which measures its boot as the real platform would."""

from collections.abc import Sequence
from hashlib import sha256, sha384

from underseal_core.attestation.machine import TdxMeasurements
from underseal_core.schema import digest, to_json
from underseal_core.workload.dstack.events import Event, replay
from underseal_core.workload.dstack.images import DstackImage
from underseal_sandbox.hardware import intel
from underseal_sandbox.hardware.factory import Factory


def dstack_image(*, gpu: bool = False) -> DstackImage:
    shape = "simulated-gpu" if gpu else "simulated"
    parts = ("firmware", shape, "kernel", "initramfs")
    registers = (sha384(f"simulated dstack {part}".encode()).hexdigest() for part in parts)
    return DstackImage("0.6.6", digest(b"simulated dstack image"), shape, *registers)


def boot_events(app_compose: bytes, *, gpu: bool, kept_disk: bool = False) -> list[Event]:
    """What dstack's setup measures. It is spelled out, so that tests can catch a wrong verifier."""
    compose = sha256(app_compose).digest()
    provider = {"name": "kms", "id": "00" * 91} if kept_disk else {"name": "none", "id": ""}
    gpus = {"version": 3, "provider": "nvidia", "devices": 1, "cc_mode": "on", "devtools": False}
    payloads = {
        "system-preparing": b"",
        "app-id": compose[:20],
        "compose-hash": compose,
        "gpu-policy-hash": sha256(b"{}").digest(),
        "instance-id": b"",
        "boot-mr-done": b"",
        **({"gpu-attestation": to_json(gpus)} if gpu else {}),
        "key-provider": to_json(provider),
        "storage-fs": b"zfs",
        "storage-encrypted": b"1",
        "system-ready": b"",
    }
    return [Event(*event) for event in payloads.items()]


class DstackVm:
    """`chip` is any name: one name under one factory is one hardware id."""

    def __init__(
        self,
        factory: Factory,
        chip: str,
        events: Sequence[Event],
        image: DstackImage,
        *,
        debug: bool = False,
        outdated: bool = False,
    ) -> None:
        self.factory = factory
        self.events = tuple(events)
        self.image = image
        chip_id = factory.chip_id("tdx", chip)
        self.hardware_id = chip_id.hex()
        self.measurements = TdxMeasurements(
            image.mrtd, image.rtmr0, image.rtmr1, image.rtmr2, replay(events)
        )
        self._key = factory.intel.pck(chip_id, outdated=outdated)
        self._attributes = intel.SEPT_VE_DISABLE | (intel.DEBUG if debug else 0)

    def quote(self, report_data: bytes) -> bytes:
        return self.factory.intel.quote(
            self._key, self.measurements, report_data, attributes=self._attributes
        )
