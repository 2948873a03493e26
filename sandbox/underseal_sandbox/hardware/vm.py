"""A simulated SecretVM, which quotes as the real platform would."""

import secrets

from underseal_core.attestation import snp
from underseal_core.attestation.machine import SnpMeasurements, TdxMeasurements
from underseal_core.schema import digest
from underseal_core.workload.secretvm import measure
from underseal_core.workload.secretvm.images import Image, SnpImage, TdxImage
from underseal_sandbox.hardware import amd, intel
from underseal_sandbox.hardware.factory import Factory
from underseal_sandbox.hardware.images import Cpu


class Vm:
    """A simulated machine. `chip` is any name: one name under one factory is one hardware id."""

    def __init__(
        self,
        factory: Factory,
        platform: Cpu,
        chip: str,
        compose: bytes,
        *,
        image: Image | None = None,
        app_id: bytes = b"",
        debug: bool = False,
        outdated: bool = False,
    ) -> None:
        self.factory = factory
        self.platform = platform
        self.compose = compose
        self.image = image = image or factory.image(platform)
        self.app_id = app_id
        self._debug = debug
        self._chip_id = factory.chip_id(platform, chip)
        self.hardware_id = self._chip_id.hex()
        self.measurements: TdxMeasurements | SnpMeasurements
        if platform == "tdx" and isinstance(image, TdxImage):
            self.key = factory.intel.pck(self._chip_id, outdated=outdated)
            rtmr3 = measure.rtmr3(image, digest(compose), app_id)
            self.measurements = TdxMeasurements(
                image.mrtd, image.rtmr0, image.rtmr1, image.rtmr2, rtmr3
            )
        elif platform == "snp" and isinstance(image, SnpImage):
            self._tcb = amd.OUTDATED if outdated else amd.CURRENT
            self.key = factory.amd.vcek(self._chip_id, self._tcb)
            self.measurements = SnpMeasurements(
                next(measure.launch_digests(image, digest(compose))),
                f"{image.vm_type}-small-sev".encode().ljust(16, b"#"),
                image.artifacts_ver.encode().ljust(16, b"#"),
                report_id=secrets.token_bytes(32),
            )
        else:
            raise ValueError(f"the image is not one for {platform}")

    def quote(self, report_data: bytes) -> bytes:
        if len(report_data) != 64:
            raise ValueError("reportData has 64 bytes")
        if isinstance(self.measurements, TdxMeasurements):
            attributes = intel.SEPT_VE_DISABLE | (intel.DEBUG if self._debug else 0)
            return self.factory.intel.quote(
                self.key, self.measurements, report_data, attributes=attributes
            )
        policy = amd.GUEST_POLICY | (snp.DEBUG if self._debug else 0)
        body = self.factory.amd.body(
            self._chip_id, self._tcb, self.measurements, report_data, policy
        )
        return amd.signed_report(self.key, body)
