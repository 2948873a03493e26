import warnings

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from msgspec.structs import asdict, replace

from support.evidence import (
    COMPOSE,
    NOW,
    REPORT_DATA,
    factory,
    flip,
    patch,
    real,
    real_raw,
    real_snp,
)
from underseal_core.attestation import pki, quote, snp
from underseal_core.attestation.snp_report import SIGNED, SIZE, TCB_LAYOUT, decode_tcb
from underseal_core.attestation.types import Policy, SnpQuote, SnpTcb
from underseal_core.dates import rfc3339
from underseal_core.errors import FormatError, TooLarge, Truncated, VerificationError
from underseal_core.schema import from_json, from_toml, to_json
from underseal_sandbox.hardware import Vm
from underseal_sandbox.hardware.amd import CURRENT, OUTDATED, signed_report
from underseal_sandbox.hardware.authority import Identity

REFUSED = (FormatError, VerificationError)
GENOA_TCB = SnpTcb(boot_loader=10, tee=0, snp=23, microcode=84)


def saved(stapled, now=NOW, **floor):
    return snp.verify_saved(stapled, Policy(snp_floor=floor), None, now)


def verify(stapled, now=NOW, product="Genoa"):
    return quote.verify(stapled, factory(product).policy, factory(product).roots, now)


def simulated(changes=(), product="Genoa", **options):
    """A report that the chip really signed, with `changes` made before it did."""
    vm = Vm(factory(product), "snp", "a", COMPOSE, **options)
    stapled = factory(product).staple(vm.quote(REPORT_DATA), NOW)
    body = stapled.raw[:SIGNED]
    for at, value in dict(changes).items():
        body = patch(body, at, value)
    return replace(stapled, raw=signed_report(vm.key, body))


@pytest.mark.parametrize(
    ("report", "report_data"), [("genoa_a", "2133557c6bf8b68d"), ("genoa_b", "a267023b9f51afb5")]
)
def test_real_reports(report, report_data):
    machine = saved(real_snp(report))
    assert machine.platform == "snp"
    assert machine.report_data.hex().startswith(report_data)
    assert machine.measurements.launch_digest.startswith("7adcb574b1e22ab5")
    assert machine.hardware_id == snp.parse(real_snp(report).raw).hardware_id
    assert rfc3339(machine.expires).startswith("2033-06-28")
    assert "held to no floor" in machine.summary
    assert "revocation not checked" in machine.summary


def test_a_genuine_report_that_allows_debug():
    stapled = real_snp("milan_a", "milan_a", "milan")
    view = snp.parse(stapled.raw)
    assert (view.version, view.product, view.guest_policy) == (2, None, 0xB0000)
    assert view.measurements.launch_digest.startswith("b07af9620f3b839b")
    assert decode_tcb(view.reported_tcb, "Milan") == SnpTcb(2, 0, 5, 68)
    with pytest.raises(VerificationError, match="debug"):
        saved(stapled)


def test_secretvm_reports_and_where_their_vcek_is():
    small, other = (snp.parse(real_raw(f"secretvm/sev_{n}_report.b64")) for n in ("small", "other"))
    assert (small.version, small.product, small.vmpl, small.guest_policy) == (
        3,
        "Genoa",
        1,
        0x30000,
    )
    assert other.hardware_id == small.hardware_id
    assert small.vcek_path("Genoa") == (
        f"/vcek/v1/Genoa/{small.hardware_id}?blSPL=9&teeSPL=0&snpSPL=23&ucodeSPL=72"
    )
    with pytest.raises(VerificationError, match="not signed by this VCEK"):
        saved(replace(real_snp(), raw=real_raw("secretvm/sev_small_report.b64")))


def test_a_real_turin_vcek():
    stapled = real_snp(vcek="turin", chain="turin")
    # Reaching the report's signature shows that the chain held.
    with pytest.raises(VerificationError, match="not signed by this VCEK"):
        saved(stapled)
    chip_id, tcb = snp.read_vcek(pki.load(stapled.vcek, "the VCEK"), "Turin")
    assert (chip_id.hex(), tcb) == ("1e550a8ee5cf9f4d", SnpTcb(0, 0, 0, 9, fmc=0))


def with_pem_vcek(name, chain):
    chain = real(f"snp/{name}_vcek.pem") + b"\n" + real(f"snp/ask_ark_{chain}.pem")
    return SnpQuote(real(f"snp/{name}_report.bin"), *pki.from_pem(chain, "the chain"), None)


def real_crl():
    return x509.load_pem_x509_crl(real("snp/genoa_crl_2025.pem")).public_bytes(Encoding.DER)


def test_a_real_turin_report():
    stapled, tcb = with_pem_vcek("turin_b", "turin"), SnpTcb(1, 1, 4, 81, fmc=1)
    view, machine = snp.parse(stapled.raw), saved(stapled, Turin=tcb)
    assert (view.version, view.product) == (5, "Turin")
    assert machine.hardware_id == view.hardware_id == "59790fb1c39f35c1"
    assert view.vcek_path("Turin").endswith("?fmcSPL=1&blSPL=1&teeSPL=1&snpSPL=4&ucodeSPL=81")
    for name in TCB_LAYOUT["Turin"]:
        level = getattr(tcb, name)
        with pytest.raises(VerificationError, match=f"below the floor: {name} {level} <"):
            saved(stapled, Turin=replace(tcb, **{name: level + 1}))


def test_amds_real_revocation_list():
    stapled = replace(with_pem_vcek("genoa_c", "genoa"), crl=real_crl())
    policy, july_2025 = Policy(snp_floor={"Genoa": GENOA_TCB}), NOW - 365 * 86400
    machine = quote.verify(stapled, policy, None, july_2025)
    assert "under AMD's root, nothing revoked" in machine.summary
    assert rfc3339(machine.expires) == "2025-11-03T01:00:00Z"
    with pytest.raises(VerificationError, match=r"revocation list expired at 2025-11-03.*clock"):
        quote.verify(stapled, policy, None, machine.expires)
    with pytest.raises(VerificationError, match="list is not signed by AMD's root"):
        quote.verify(replace(stapled, crl=flip(stapled.crl, 800)), policy, None, july_2025)
    with pytest.raises(VerificationError, match="list is not signed by AMD's root"):
        saved(replace(with_pem_vcek("turin_b", "turin"), crl=stapled.crl))


def test_a_real_report_that_a_vlek_signed():
    stapled = real_snp(chain="milan")
    stapled = replace(stapled, raw=real("snp/vlek_report.bin"), vcek=real("snp/vlek.der"))
    with pytest.raises(VerificationError, match="VLEK"):
        saved(stapled, 1740787200)
    with pytest.raises(VerificationError, match="VLEK"):
        snp.parse(stapled.raw).vcek_path("Milan")


def test_turin_has_its_own_layout():
    assert decode_tcb(bytes(range(1, 9)), "Turin") == SnpTcb(2, 3, 4, 8, fmc=1)
    assert decode_tcb(bytes(range(1, 9)), "Genoa") == SnpTcb(1, 2, 7, 8)
    view = snp.parse(simulated(product="Turin").raw)
    assert (view.version, len(view.hardware_id)) == (5, 16)
    assert f"/Turin/{view.hardware_id}?fmcSPL=0&blSPL=10&teeSPL=1&" in view.vcek_path("Turin")
    policy = Policy(snp_floor={"Turin": replace(CURRENT, fmc=1)})
    with pytest.raises(VerificationError, match="fmc 0 < 1"):
        quote.verify(simulated(product="Turin"), policy, factory("Turin").roots, NOW)


@pytest.mark.parametrize("product", snp.PRODUCTS)
def test_simulated_reports(product):
    machine = verify(simulated(product=product), product=product)
    assert machine.report_data == REPORT_DATA
    assert machine.hardware_id == Vm(factory(product), "snp", "a", b"").hardware_id
    assert f"{product} under a simulated root, nothing revoked" in machine.summary


def test_serial_number_zero_raises_no_warning():
    pki.load.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        saved(real_snp())
        assert warnings.filters[0][0] == "error"


@pytest.mark.parametrize("name", ["boot_loader", "tee", "snp", "microcode"])
def test_the_floor_holds_for_each_component(name):
    assert "meets the floor" in saved(real_snp(), Genoa=GENOA_TCB).summary
    lowest = dict.fromkeys(asdict(GENOA_TCB), 0) | {name: getattr(GENOA_TCB, name) + 1}
    with pytest.raises(VerificationError, match=f"patch level is below the floor: {name}"):
        saved(real_snp(), Genoa=SnpTcb(**lowest))


@pytest.mark.parametrize(
    ("version", "launch", "current", "reason"),
    [
        (5, 0b0101, 0b1111, None),
        (5, 0b1100, 0b0101, "at launch is below the floor: 0xc lacks 0x1"),
        (5, 0b0101, 0b1001, "now is below the floor: 0x9 lacks 0x4"),
        (4, 0b0101, 0b0101, "version 4 does not state"),
    ],
)
def test_a_mask_holds_for_both_mitigation_vectors(version, launch, current, reason):
    stapled = simulated({0: bytes([version]), 0x1F8: bytes([launch]), 0x200: bytes([current])})
    policy = Policy(snp_floor={"Genoa": replace(CURRENT, mitigations=0b0101)})
    verify(stapled)
    if reason is None:
        assert "mitigations 0x5" in quote.verify(stapled, policy, factory().roots, NOW).summary
    else:
        with pytest.raises(VerificationError, match=reason):
            quote.verify(stapled, policy, factory().roots, NOW)


def test_a_real_reports_mitigation_vectors():
    stapled, tcb = with_pem_vcek("turin_b", "turin"), SnpTcb(0, 0, 0, 0)
    assert snp.parse(stapled.raw).mitigations == (0x3F, 0x3F)
    saved(stapled, Turin=replace(tcb, mitigations=0x3F))
    with pytest.raises(VerificationError, match="lacks 0x40"):
        saved(stapled, Turin=replace(tcb, mitigations=0x41))


def test_a_floor_without_a_mask_is_written_as_it_always_was():
    stored = b'{"boot_loader":1,"tee":2,"snp":3,"microcode":4,"fmc":0}'
    assert to_json(from_json(stored, SnpTcb, "")) == to_json(SnpTcb(1, 2, 3, 4)) == stored
    masked = from_toml(b"boot_loader=1\ntee=2\nsnp=3\nmicrocode=4\nmitigations=0x0b", SnpTcb, "")
    assert to_json(masked) == stored[:-1] + b',"mitigations":11}'


def test_twins_on_one_chip_differ_in_their_report_id():
    one, twin = (Vm(factory(), "snp", "a", COMPOSE) for _ in range(2))
    first, again, other = (snp.parse(vm.quote(REPORT_DATA)).measurements for vm in (one, one, twin))
    assert first == again != other
    assert first.launch_digest == other.launch_digest
    assert snp.parse(real_snp().raw).measurements.report_id == real_snp().raw[320:352] != bytes(32)


def test_another_products_floor_is_no_floor():
    with pytest.raises(VerificationError, match="not for Genoa"):
        saved(real_snp(), Milan=SnpTcb(0, 0, 0, 0))


def test_a_live_report_needs_a_crl_and_a_floor():
    with pytest.raises(VerificationError, match="revocation list is missing"):
        verify(replace(simulated(), crl=None))
    with pytest.raises(VerificationError, match="snp_floor"):
        quote.verify(simulated(), Policy(), factory().roots, NOW)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({0x08: b"\0\0\x0b"}, "debug"),
        ({0x08: b"\0\0\x07"}, "migration"),
        ({0x30: b"\xff" * 4}, "requested by the host"),
        ({0x48: b"\x04"}, "VLEK"),
        ({0x48: b"\x1c"}, "not signed by the chip's own key"),
        ({0x186: b"\x63"}, "another patch level"),
        ({0x189: b"\x01"}, "of a Milan but the VCEK of a Genoa"),
        ({0x1DF: b"\0", 0x1A0: b"other"}, "another chip"),
        ({0x1F6: b"\x16"}, "at launch is below the floor"),
    ],
)
def test_signed_reports_that_are_refused(changes, reason):
    with pytest.raises(VerificationError, match=reason) as caught:
        verify(simulated(changes))
    assert caught.value.check == "hardware"


@pytest.mark.parametrize("changes", [{0: b"\x01"}, {0: b"\x06"}, {0x34: b"\x02"}, {0x188: b"\x17"}])
def test_unknown_formats(changes):
    with pytest.raises(FormatError):
        verify(simulated(changes))


def test_an_old_key_cannot_claim_a_new_patch_level():
    new = simulated().raw[0x180:0x188]
    with pytest.raises(VerificationError, match="another patch level"):
        verify(simulated({0x180: new, 0x1F0: new}, outdated=True))
    with pytest.raises(VerificationError, match=f"snp {OUTDATED.snp} < {CURRENT.snp}"):
        verify(simulated(outdated=True))


def test_a_masked_chip_id_is_read_from_the_vcek():
    masked = simulated({0x1A0: bytes(64)})
    assert verify(masked).hardware_id == verify(simulated()).hardware_id
    with pytest.raises(VerificationError, match="masks the chip id"):
        snp.parse(masked.raw).vcek_path("Genoa")


def test_only_the_roots_in_force_count():
    with pytest.raises(VerificationError, match="one of AMD's roots"):
        saved(simulated())
    with pytest.raises(VerificationError, match="the simulated root"):
        snp.verify_saved(real_snp(), Policy(), factory().roots, NOW)
    with pytest.raises(VerificationError, match="the simulated root"):
        verify(simulated(), product="Turin")


def test_every_link_of_the_chain_is_checked():
    genuine, impostor = real_snp(), simulated()
    with pytest.raises(VerificationError, match=r"\(ASK\) is not signed"):
        saved(replace(impostor, ark=genuine.ark, crl=None))
    with pytest.raises(VerificationError, match="the VCEK is not signed"):
        saved(replace(impostor, ark=genuine.ark, ask=genuine.ask, crl=None))
    with pytest.raises(VerificationError, match="the VCEK is not signed"):
        saved(real_snp(chain="milan"))


def test_certificates_that_are_no_vcek():
    amd, vm = factory().amd, Vm(factory(), "snp", "a", COMPOSE)
    bare = Identity("SEV-VLEK", vm.key.key, amd.ask)
    with pytest.raises(VerificationError, match="does not name a chip"):
        verify(replace(simulated(), vcek=bare.der))
    weak = Identity("SEV-VCEK", ec.generate_private_key(ec.SECP256R1()), amd.ask)
    for der in (weak.der, Identity("SEV-VCEK", amd.ask.key, amd.ask).der):
        with pytest.raises(VerificationError, match="not signed by this VCEK"):
            verify(replace(simulated(), vcek=der))
    leaf = Identity("SEV-Genoa", amd.ask.key, amd.ark)
    with pytest.raises(VerificationError, match="may not issue"):
        verify(replace(simulated(), ask=leaf.der))


def test_dates_are_checked_even_after_a_success():
    saved(real_snp())
    with pytest.raises(VerificationError, match="the VCEK is not valid until 2026-06-28"):
        saved(real_snp(), NOW - 4 * 86400)
    with pytest.raises(VerificationError, match="the VCEK expired at 2033-06-28"):
        saved(real_snp(), NOW + 8 * 365 * 86400)
    stapled = factory().staple(simulated().raw, NOW, lifetime=100)
    assert verify(stapled, NOW + 99).expires == NOW + 100
    with pytest.raises(VerificationError, match="revocation list expired"):
        verify(stapled, NOW + 100)
    with pytest.raises(VerificationError, match="revocation list is not valid until"):
        verify(stapled, NOW - 86400)


def test_revocation():
    stapled = simulated()
    with pytest.raises(VerificationError, match="revoked"):
        verify(factory().staple(stapled.raw, NOW, revoked=True))
    for crl in (factory("Milan").amd.crl(NOW), factory().amd.ask.crl(NOW, 100)):
        with pytest.raises(VerificationError, match="revocation list is not signed"):
            verify(replace(stapled, crl=crl))
    with pytest.raises(VerificationError, match="revocation list is not signed"):
        saved(replace(real_snp(), crl=real("tdx/pcs_2026-06-29/rootcacrl.der")))
    for at in range(len(stapled.crl)):
        with pytest.raises(REFUSED):
            verify(replace(stapled, crl=flip(stapled.crl, at)))


def test_a_crl_must_say_when_it_expires():
    def der(tag, content):
        size = len(content).to_bytes((len(content).bit_length() + 7) // 8)
        return (
            bytes([tag])
            + (bytes([0x80 | len(size)]) if len(content) > 127 else b"")
            + size
            + content
        )

    def content_of(value):
        return value[2 + (value[1] & 0x7F if value[1] > 127 else 0) :]

    # The library writes no such list, so the date is cut out and the rest signed again.
    stapled = simulated()
    crl = x509.load_der_x509_crl(stapled.crl)
    next_update = der(0x17, f"{crl.next_update_utc:%y%m%d%H%M%SZ}".encode())
    signed = der(0x30, content_of(crl.tbs_certlist_bytes).replace(next_update, b""))
    signature = factory().amd.ark.key.sign(
        signed, crl.signature_algorithm_parameters, crl.signature_hash_algorithm
    )
    fields = content_of(stapled.crl).replace(crl.tbs_certlist_bytes, signed)
    endless = der(0x30, fields.replace(crl.signature, signature))
    with pytest.raises(VerificationError, match="no expiry"):
        verify(replace(stapled, crl=endless))


@pytest.mark.parametrize("part", ["raw", "vcek", "ask", "ark"])
def test_no_signed_byte_can_change(part):
    stapled = real_snp()
    saved(stapled)
    data = getattr(stapled, part)
    for at in range(SIGNED + 2 * 72 if part == "raw" else len(data)):
        with pytest.raises(REFUSED):
            saved(replace(stapled, **{part: flip(data, at)}))


def test_truncated_and_oversized():
    stapled = simulated()
    for size in range(SIZE):
        with pytest.raises(Truncated):
            verify(replace(stapled, raw=stapled.raw[:size]))
    for part in ("raw", "vcek", "ask", "ark", "crl"):
        data = getattr(stapled, part)
        for broken in (b"", data[:-1], data + b"\0"):
            with pytest.raises(FormatError):
                verify(replace(stapled, **{part: broken}))
        with pytest.raises(TooLarge):
            verify(replace(stapled, **{part: data + bytes(1 << 16)}))
