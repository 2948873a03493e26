"""Evidence as it travels, and what a verifier holds it against."""

from typing import Annotated, Literal

from msgspec import Meta, field

from underseal_core.schema import Record, Sha256

Svn = Annotated[int, Meta(ge=0, le=255)]
TdxStatus = Literal[
    "UpToDate",
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
    # The host was patched after the VM began, so the VM has run on outdated firmware.
    "TDRelaunchAdvised",
    "TDRelaunchAdvisedConfigurationNeeded",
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


class SnpTcb(Record, omit_defaults=True):
    boot_loader: Svn
    tee: Svn
    snp: Svn
    microcode: Svn
    # Turin only. With a factory it is always written, as it is in files that are measured.
    fmc: Svn = field(default_factory=int)
    # In a floor, the bits that both mitigation vectors must have. JSON holds 53 bits exactly.
    mitigations: Annotated[int, Meta(ge=0, lt=1 << 53)] = 0


class Policy(Record):
    """The patch levels that a verifier accepts. No setting admits debug mode or a dev image."""

    tdx_statuses: tuple[TdxStatus, ...] = ("UpToDate",)
    # Patch levels are numbered per product, so each product has its own floor.
    snp_floor: dict[Literal["Milan", "Genoa", "Turin"], SnpTcb] = {}  # noqa: RUF012


class SimulatedRoots(Record, omit_defaults=True):
    """Roots that stand in place of the vendors'. Evidence under them proves nothing."""

    intel: Annotated[bytes, Meta(min_length=1)]  # A certificate, DER.
    amd: Sha256  # The hash of the ARK's SubjectPublicKeyInfo.
    nvidia: Annotated[bytes, Meta(min_length=1)]  # A certificate, DER.
    # Parties that a client trusts only if the app says so, as it would on real hardware.
    untrusted: tuple[Literal["operator", "publisher"], ...] = ()
