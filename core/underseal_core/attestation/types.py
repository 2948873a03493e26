"""Evidence as it travels, and what a verifier holds it against."""

from typing import Annotated, Literal

from msgspec import Meta

from underseal_core.schema import Label, Record, Sha256, Sha384

Svn = Annotated[int, Meta(ge=0, le=255)]
TdxStatus = Literal[
    "UpToDate",
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
]


class TdxQuote(Record, tag_field="platform", tag="tdx"):
    raw: bytes
    collateral: str  # Intel's signed collateral, in dcap-qvl's JSON form.


class SnpQuote(Record, tag_field="platform", tag="snp"):
    raw: bytes  # The attestation report.
    vcek: bytes  # This and the three below are DER.
    ask: bytes
    ark: bytes
    crl: bytes | None  # Only a saved report may come without one.


Quote = TdxQuote | SnpQuote


class GpuToken(Record):
    response: bytes  # What NRAS answered.
    chains: dict[str, tuple[bytes, ...]]  # The `x5c` of each `kid` in it, as DER.


class TdxImage(Record, tag_field="platform", tag="tdx"):
    """A row of SecretVM's TDX registry."""

    template_name: Label
    vm_type: Label
    artifacts_ver: Label
    mrtd: Sha384
    rtmr0: Sha384
    rtmr1: Sha384
    rtmr2: Sha384
    rootfs_data: Sha256


class OvmfSection(Record):
    gpa: Annotated[int, Meta(ge=0, lt=1 << 52)]
    size: Annotated[int, Meta(ge=0, le=1 << 24)]
    section_type: Literal[1, 2, 3, 4, 16]


class SnpImage(Record, tag_field="platform", tag="snp"):
    """An entry of SecretVM's SEV registry."""

    vm_type: Label
    artifacts_ver: Label
    kernel_hash: Sha256
    initrd_hash: Sha256
    rootfs_hash: Sha256
    ovmf_hash: Sha384
    sev_hashes_table_gpa: Annotated[int, Meta(ge=0, lt=1 << 52)]
    sev_es_reset_eip: Annotated[int, Meta(ge=0, lt=1 << 32)]
    ovmf_sections: Annotated[tuple[OvmfSection, ...], Meta(max_length=32)]
    cmdline_extra: str = ""


Image = TdxImage | SnpImage


class SnpTcb(Record):
    boot_loader: Svn
    tee: Svn
    snp: Svn
    microcode: Svn
    fmc: Svn = 0  # Turin only.


class Policy(Record):
    """What is good enough. Debug mode and dev images never are, so they have no setting."""

    tdx_statuses: tuple[TdxStatus, ...] = ("UpToDate",)
    # Patch levels are numbered per product, so each product has its own floor.
    snp_floor: dict[Literal["Milan", "Genoa", "Turin"], SnpTcb] = {}  # noqa: RUF012


class SimulatedRoots(Record):
    """Roots that stand in place of the vendors'. Evidence under them proves nothing."""

    intel: Annotated[bytes, Meta(min_length=1)]  # A certificate, DER.
    amd: Sha256  # The hash of the ARK's SubjectPublicKeyInfo.
    nvidia: Annotated[bytes, Meta(min_length=1)]  # A certificate, DER.
