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
# Each field's offset and size. Numbers are little-endian.
FIELDS = {
    "version": (0x000, 4),
    "guest_policy": (0x008, 8),
    "family_id": (0x010, 16),
    "image_id": (0x020, 16),
    "vmpl": (0x030, 4),
    "signature_algorithm": (0x034, 4),
    "key_info": (0x048, 4),
    "report_data": (0x050, 64),
    "launch_digest": (0x090, 48),
    "report_id": (0x140, 32),
    "reported_tcb": (0x180, 8),
    "cpu_family": (0x188, 1),
    "cpu_model": (0x189, 1),
    "chip_id": (0x1A0, 64),
    "launch_tcb": (0x1F0, 8),
    "launch_mitigations": (0x1F8, 8),
    "current_mitigations": (0x200, 8),
    "signature_r": (SIGNED, 72),
    "signature_s": (SIGNED + 72, 72),
}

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

    field = {name: raw[at : at + size] for name, (at, size) in FIELDS.items()}

    def number(name: str) -> int:
        return int.from_bytes(field[name], "little")

    version = number("version")
    if version not in VERSIONS:
        raise FormatError(f"the SEV-SNP report has the unknown version {version}")
    if number("signature_algorithm") != 1:
        raise FormatError("the SEV-SNP report is not signed with ECDSA P-384")
    mitigations = number("launch_mitigations"), number("current_mitigations")
    return UnverifiedReport(
        version=version,
        guest_policy=number("guest_policy"),
        vmpl=number("vmpl"),
        signing_key=number("key_info") >> 2 & 7,
        report_data=field["report_data"],
        measurements=SnpMeasurements(
            field["launch_digest"].hex(), field["family_id"], field["image_id"], field["report_id"]
        ),
        product=_product(number("cpu_family"), number("cpu_model")) if version > 2 else None,
        chip_id=field["chip_id"],
        reported_tcb=field["reported_tcb"],
        launch_tcb=field["launch_tcb"],
        mitigations=mitigations if version >= 5 else None,
        signature=(number("signature_r"), number("signature_s")),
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
