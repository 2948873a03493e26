"""Verifies AMD SEV-SNP reports from Milan, Genoa and Turin."""

from functools import lru_cache

from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives.asymmetric import rsa

from underseal_core import dates
from underseal_core.attestation import pki
from underseal_core.attestation.machine import Machine
from underseal_core.attestation.snp_report import (
    PRODUCTS,
    SIGNED,
    TCB_LAYOUT,
    Product,
    UnverifiedReport,
    decode_tcb,
    parse,
)
from underseal_core.attestation.types import Policy, SimulatedRoots, SnpQuote, SnpTcb
from underseal_core.attestation.untrusted import failing_as, limit, parsing
from underseal_core.errors import VerificationError

__all__ = ["PRODUCTS", "Product", "UnverifiedReport", "parse", "verify", "verify_saved"]

MAX_CRL = 64 << 10

# SHA-256 of the SubjectPublicKeyInfo of each AMD root key (ARK).
ARKS: dict[str, Product] = {
    "9f056bee44377e29308cb5ffa895bdfb62d18881fa6bed8d6f075b0204089cb9": "Milan",
    "429a69c9422aa258ee4d8db5fcda9c6470ef15f8cd5a9cebd6cbc7d90b863831": "Genoa",
    "4f125410563a2ab9a50356f9243f6fe0b6f73de98603f53f90339c70e9d7ad08": "Turin",
}

# A VCEK's extensions (AMD publication 57230).
PRODUCT_OID = "1.3.6.1.4.1.3704.1.2"
CHIP_ID_OID = "1.3.6.1.4.1.3704.1.4"
TCB_OIDS = {
    "boot_loader": "1.3.6.1.4.1.3704.1.3.1",
    "tee": "1.3.6.1.4.1.3704.1.3.2",
    "snp": "1.3.6.1.4.1.3704.1.3.3",
    "microcode": "1.3.6.1.4.1.3704.1.3.8",
    "fmc": "1.3.6.1.4.1.3704.1.3.9",
}

MIGRATION = 1 << 18
DEBUG = 1 << 19


def verify(quote: SnpQuote, policy: Policy, roots: SimulatedRoots | None, now: int) -> Machine:
    """Verifies a live machine's report, which needs both a CRL and a floor for its product."""
    machine, product = _verify(quote, policy, roots, now)
    if quote.crl is None:
        raise _refused("AMD's revocation list is missing")
    if product not in policy.snp_floor:
        raise _refused(f"the policy states no lowest patch level (snp_floor) for {product}")
    return machine


def verify_saved(
    quote: SnpQuote, policy: Policy, roots: SimulatedRoots | None, now: int
) -> Machine:
    """Verifies a saved report, with a CRL or a floor only if there is one, as its summary says."""
    machine, product = _verify(quote, policy, roots, now)
    if policy.snp_floor and product not in policy.snp_floor:
        raise _refused(f"the policy has a lowest patch level (snp_floor), but not for {product}")
    return machine


def _verify(
    quote: SnpQuote, policy: Policy, roots: SimulatedRoots | None, now: int
) -> tuple[Machine, Product]:
    report = parse(quote.raw)
    report.require_vcek()
    vcek = pki.load(quote.vcek, "the VCEK")
    ask = pki.load(quote.ask, "AMD's signing key (ASK)")
    ark = pki.load(quote.ark, "AMD's root key (ARK)")

    # 1. AMD vouches for the VCEK. Only the ARK's key is pinned, so it must have signed itself.
    product = _product_under(ark, roots)
    expires = pki.verify_chain([vcek, ask, ark, ark], "hardware", now)
    if quote.crl is not None:
        this_update, next_update = _verify_crl(quote.crl, ask, ark)
        dates.require_current("AMD's revocation list", this_update, next_update, "hardware", now)
        expires = min(expires, next_update)

    # 2. The VCEK signed the report, and is the one for its chip and patch level.
    if not pki.signed_p384(vcek.key, *report.signature, quote.raw[:SIGNED]):
        raise _refused("the SEV-SNP report is not signed by this VCEK")
    chip_id, tcb = read_vcek(vcek, product)
    if report.product not in (None, product):
        raise _refused(f"the report is of a {report.product} but the VCEK of a {product}")
    # A host may mask the id in the report. The VCEK names the chip all the same.
    if any(report.chip_id) and report.chip_id_on(product) != chip_id:
        raise _refused("the VCEK is for another chip than the report")
    if decode_tcb(report.reported_tcb, product) != tcb:
        raise _refused("the VCEK is for another patch level than the report")

    # 3. The host cannot look inside the guest.
    if report.guest_policy & DEBUG:
        raise _refused("the SEV-SNP guest allows debug mode, so its host can read its memory")
    if report.guest_policy & MIGRATION:
        raise _refused("the SEV-SNP guest allows a migration agent, which can export its memory")
    if report.vmpl > 3:
        raise _refused("the SEV-SNP report was requested by the host, not by the guest")

    # 4. The firmware is recent enough, and was so at launch: a later patch undoes no break-in.
    floor = policy.snp_floor.get(product)
    if floor is not None:
        _require_floor(tcb, floor, "patch level")
        _require_floor(decode_tcb(report.launch_tcb, product), floor, "patch level at launch")
        _require_mitigations(report, floor.mitigations)

    levels = ", ".join(f"{name} {getattr(tcb, name)}" for name in TCB_LAYOUT[product])
    if report.mitigations:
        launch, current = report.mitigations
        levels += f", mitigations {launch & current:#x}"
    signer = "a simulated root" if roots else "AMD's root"
    revocation = "revocation not checked" if quote.crl is None else "nothing revoked"
    held = "held to no floor" if floor is None else "meets the floor"
    summary = (
        f"AMD SEV-SNP report of a {product} under {signer}, {revocation}, debug off, "
        f"patch level ({levels}) {held}"
    )
    machine = Machine(
        "snp", report.report_data, chip_id.hex(), report.measurements, expires, summary
    )
    return machine, product


def read_vcek(vcek: pki.Certificate, product: Product) -> tuple[bytes, SnpTcb]:
    """Returns the chip id and the patch level that a VCEK stands for."""
    extensions = vcek.vendor_extensions
    with failing_as(lambda _: _refused("the VCEK does not name a chip and a patch level")):
        levels = {
            name: asn1.decode_der(int, extensions[TCB_OIDS[name]]) for name in TCB_LAYOUT[product]
        }
        return extensions[CHIP_ID_OID], SnpTcb(**levels)


def _product_under(ark: pki.Certificate, roots: SimulatedRoots | None) -> Product:
    if roots is None and ark.key_sha256 in ARKS:
        return ARKS[ark.key_sha256]
    if roots is not None and ark.key_sha256 == roots.amd:
        with parsing(ark.role):
            name = ark.parsed.subject.rfc4514_string()
        for product in PRODUCTS:
            if f"CN=ARK-{product}" in name:
                return product
    trusted = "the simulated root" if roots else "one of AMD's roots"
    raise _refused(f"the SEV-SNP certificates do not end at {trusted}")


@lru_cache(maxsize=8)
def _verify_crl(der: bytes, ask: pki.Certificate, ark: pki.Certificate) -> tuple[int, int]:
    """Verifies AMD's CRL and returns its dates. It can revoke only an ASK: VCEKs have serial 0."""
    limit(der, MAX_CRL, "AMD's revocation list")
    with parsing("AMD's revocation list"):
        crl = x509.load_der_x509_crl(der)
        if not isinstance(ark.key, rsa.RSAPublicKey) or not crl.is_signature_valid(ark.key):
            raise _refused("the revocation list is not signed by AMD's root key (ARK)")
        if crl.get_revoked_certificate_by_serial_number(ask.parsed.serial_number) is not None:
            raise _refused("AMD has revoked the signing key (ASK) above this VCEK")
        if crl.next_update_utc is None:
            raise _refused("AMD's revocation list has no expiry")
        return int(crl.last_update_utc.timestamp()), int(crl.next_update_utc.timestamp())


def _require_floor(tcb: SnpTcb, floor: SnpTcb, what: str) -> None:
    for name in TCB_OIDS:
        level, lowest = getattr(tcb, name), getattr(floor, name)
        if level < lowest:
            raise _refused(f"the SEV-SNP {what} is below the floor: {name} {level} < {lowest}")


def _require_mitigations(report: UnverifiedReport, mask: int) -> None:
    if not mask:
        return
    if report.mitigations is None:
        raise _refused(
            f"the floor names mitigations, which an SEV-SNP report of version {report.version} "
            "does not state; the host needs newer firmware"
        )
    for when, vector in zip(("at launch", "now"), report.mitigations, strict=True):
        if missing := mask & ~vector:
            raise _refused(
                f"the SEV-SNP mitigation vector {when} is below the floor: "
                f"{vector:#x} lacks {missing:#x}"
            )


def _refused(detail: str) -> VerificationError:
    return VerificationError("hardware", detail)
