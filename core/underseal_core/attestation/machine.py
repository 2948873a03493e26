"""What a verified quote says, on either platform."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True)
class TdxMeasurements:
    mrtd: str
    rtmr0: str
    rtmr1: str
    rtmr2: str
    rtmr3: str


@dataclass(frozen=True, slots=True)
class SnpMeasurements:
    launch_digest: str
    # Whoever launches the VM chooses these two, so they are hints and never evidence.
    family_id: bytes = field(default=b"", compare=False)
    image_id: bytes = field(default=b"", compare=False)
    # The firmware draws this at launch and keeps it for the guest's life. Twins differ in it.
    report_id: bytes = b""


Measurements = TdxMeasurements | SnpMeasurements


@dataclass(frozen=True, slots=True)
class Machine:
    platform: Literal["tdx", "snp"]
    report_data: bytes
    hardware_id: str  # Intel's PPID or AMD's chip id, in hex, from the vendor's certificate.
    measurements: Measurements
    expires: int  # When the first certificate, CRL or other collateral does.
    summary: str
