"""The layout of an SEV-SNP attestation report (AMD publication 56860)."""

from dataclasses import dataclass
from typing import Literal

from underseal_core.attestation.machine import SnpMeasurements
from underseal_core.attestation.types import SnpTcb
from underseal_core.attestation.untrusted import limit
from underseal_core.errors import FormatError, Truncated, VerificationError

Product = Literal["Milan", "Genoa", "Turin"]
PRODUCTS: tuple[Product, ...] = ("Milan", "Genoa", "Turin")

SIZE = 1184
SIGNED = 0x2A0
VERSIONS = range(2, 6)

# The byte that holds each component of a TCB_VERSION.
_ZEN_3_AND_4 = {"boot_loader": 0, "tee": 1, "snp": 6, "microcode": 7}
TCB_LAYOUT: dict[Product, dict[str, int]] = {
    "Milan": _ZEN_3_AND_4,
    "Genoa": _ZEN_3_AND_4,
    "Turin": {"fmc": 0, "boot_loader": 1, "tee": 2, "snp": 3, "microcode": 7},
}
# What AMD's key distribution service calls them.
KDS_NAMES = {
    "fmc": "fmcSPL",
    "boot_loader": "blSPL",
    "tee": "teeSPL",
    "snp": "snpSPL",
    "microcode": "ucodeSPL",
}


@dataclass(frozen=True, slots=True)
class UnverifiedReport:
    """What a report claims. Nothing here is verified."""

    version: int
    guest_policy: int
    vmpl: int
    signing_key: int  # 0 for the chip's VCEK, 1 for a cloud provider's VLEK, 7 for none.
    report_data: bytes
    measurements: SnpMeasurements
    product: Product | None  # A version 2 report does not say.
    chip_id: bytes  # Zeros when the host masks it.
    reported_tcb: bytes
    launch_tcb: bytes
    # The mitigation vectors at launch and now. A report before version 5 has none.
    mitigations: tuple[int, int] | None
    signature: tuple[int, int]

    @property
    def hardware_id(self) -> str:
        return self.chip_id_on(self.product).hex()

    def chip_id_on(self, product: Product | None) -> bytes:
        return self.chip_id[:8] if product == "Turin" else self.chip_id

    def require_vcek(self) -> None:
        if self.signing_key != 0:
            raise VerificationError(
                "hardware",
                "the SEV-SNP report is not signed by the chip's own key (VCEK); "
                "a cloud provider's key (VLEK) does not say which chip signed",
            )

    def vcek_path(self, product: Product) -> str:
        """Where AMD's key distribution service has this report's VCEK."""
        self.require_vcek()
        if not any(self.chip_id):
            raise VerificationError(
                "hardware", "the host masks the chip id, so the VCEK cannot be fetched"
            )
        levels = "&".join(
            f"{KDS_NAMES[name]}={self.reported_tcb[at]}" for name, at in TCB_LAYOUT[product].items()
        )
        return f"/vcek/v1/{product}/{self.chip_id_on(product).hex()}?{levels}"


def parse(raw: bytes) -> UnverifiedReport:
    if len(raw) < SIZE:
        raise Truncated(f"the SEV-SNP report has {len(raw):,} of its {SIZE:,} bytes")
    limit(raw, SIZE, "the SEV-SNP report")

    def number(at: int, size: int) -> int:
        return int.from_bytes(raw[at : at + size], "little")

    version = number(0x00, 4)
    if version not in VERSIONS:
        raise FormatError(f"the SEV-SNP report has the unknown version {version}")
    if number(0x34, 4) != 1:
        raise FormatError("the SEV-SNP report is not signed with ECDSA P-384")
    return UnverifiedReport(
        version=version,
        guest_policy=number(0x08, 8),
        vmpl=number(0x30, 4),
        signing_key=number(0x48, 4) >> 2 & 7,
        report_data=raw[0x50:0x90],
        measurements=SnpMeasurements(
            raw[0x90:0xC0].hex(), raw[0x10:0x20], raw[0x20:0x30], raw[0x140:0x160]
        ),
        product=_product(raw[0x188], raw[0x189]) if version > 2 else None,
        chip_id=raw[0x1A0:0x1E0],
        reported_tcb=raw[0x180:0x188],
        launch_tcb=raw[0x1F0:0x1F8],
        mitigations=(number(0x1F8, 8), number(0x200, 8)) if version >= 5 else None,
        signature=(number(SIGNED, 72), number(SIGNED + 72, 72)),
    )


def decode_tcb(tcb: bytes, product: Product) -> SnpTcb:
    return SnpTcb(**{name: tcb[at] for name, at in TCB_LAYOUT[product].items()})


def _product(family: int, model: int) -> Product:
    match family, model >> 4:
        case 0x19, 0x0:
            return "Milan"
        case 0x19, 0x1 | 0xA:  # Bergamo and Siena are certified under Genoa's keys.
            return "Genoa"
        case 0x1A, 0x0 | 0x1:
            return "Turin"
    raise FormatError(f"the SEV-SNP report is of an unknown processor ({family:#x}, {model:#x})")
