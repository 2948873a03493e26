import copy
import json
import ssl
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from support.evidence import COMPOSE, NOW, REPORT_DATA, factory, flip, patch, real, real_tdx
from underseal_core.attestation import pki, quote, tdx
from underseal_core.attestation.types import Policy, TdxQuote
from underseal_core.attestation.untrusted import checking, parsing
from underseal_core.dates import rfc3339
from underseal_core.errors import FormatError, TooLarge, VerificationError
from underseal_core.schema import from_toml
from underseal_sandbox.hardware import Vm
from underseal_sandbox.hardware.authority import Identity, sign

DAY = 86400
JULY_2025, MARCH, MAY = 1751328000, 1772323200, 1777593600
V4, V5 = "tdx/quote_v4_uptodate.bin", "tdx/quote_v5_uptodate.bin"
SMALL, GPU = "secretvm/tdx_small_quote.hex", "secretvm/tdx_gpu_quote.hex"
REFUSED = (FormatError, VerificationError)


def verify(stapled, now=NOW, **policy):
    return quote.verify(stapled, Policy(**policy), None, now)


def verify_simulated(raw, collateral=None, now=NOW):
    collateral = json.dumps(collateral or factory().intel.collateral(NOW))
    return quote.verify(TdxQuote(raw, collateral), Policy(), factory().roots, now)


def simulated(chip="a", *, outdated=False, **options):
    vm = Vm(factory(), "tdx", chip, COMPOSE, outdated=outdated)
    return factory().intel.quote(vm.key, vm.measurements, REPORT_DATA, **options)


@pytest.mark.parametrize(
    ("name", "collateral", "now", "mrtd", "report_data"),
    [
        (V4, "b0c06f_2026-06-29", NOW, "91eb2b44d141d4ec", "9a9d48e7f6799642"),
        (V4, "b0c06f_2026-04-24", MAY, "91eb2b44d141d4ec", "9a9d48e7f6799642"),
        (V4, "b0c06f_2025-06-19", JULY_2025, "91eb2b44d141d4ec", "9a9d48e7f6799642"),
        (V5, "90c06f_2026-06-29", NOW, "7348651a34b2d2d3", "945eaacf5abc1f71"),
        (V5, "90c06f_2026-02-18", MARCH, "7348651a34b2d2d3", "945eaacf5abc1f71"),
        (SMALL, "b0c06f_2026-06-29", NOW, "ba87a34745446668", "0420a01d1553c533"),
        (SMALL, "b0c06f_2026-04-24", MAY, "ba87a34745446668", "0420a01d1553c533"),
        (GPU, "b0c06f_2026-06-29", NOW, "ba87a34745446668", "7e3faaf35ce0d013"),
        (GPU, "b0c06f_2026-04-24", MAY, "ba87a34745446668", "7e3faaf35ce0d013"),
    ],
)
def test_real_quotes(name, collateral, now, mrtd, report_data):
    stapled = real_tdx(name, collateral)
    machine = verify(stapled, now)
    assert machine.platform == "tdx"
    assert machine.measurements.mrtd.startswith(mrtd)
    assert machine.report_data.hex().startswith(report_data)
    assert machine.hardware_id == tdx.parse(stapled.raw).hardware_id
    assert "Intel's root" in machine.summary
    assert "UpToDate" in machine.summary


def test_hardware_id_and_expiry():
    machine = verify(real_tdx(V4))
    assert machine.hardware_id == "811dca2a26b952e85bb6448b097ba4fd"
    assert rfc3339(machine.expires) == "2026-07-29T00:55:06Z"
    verify(real_tdx(V4), machine.expires - 1)
    with pytest.raises(VerificationError, match="Expired"):
        verify(real_tdx(V4), machine.expires + 1)


@pytest.mark.parametrize(
    ("name", "collateral", "now", "reason"),
    [
        ("tdx/quote_v4_outofdate.bin", "b0c06f_2026-06-29", NOW, "OutOfDate .INTEL-SA-01036"),
        ("tdx/quote_v4_outofdate.bin", "b0c06f_2026-04-24", MAY, "OutOfDate .*INTEL-SA-01111"),
        ("tdx/quote_v5_no_tcb_level.bin", "90c06f_2026-06-29", NOW, "No matching TCB level"),
        ("tdx/quote_v5_no_tcb_level.bin", "90c06f_2026-02-18", MARCH, "No matching TCB level"),
        (SMALL, "b0c06f_2025-06-19", JULY_2025, "CertNotValidYet"),
        (GPU, "b0c06f_2025-06-19", JULY_2025, "CertNotValidYet"),
        (GPU, "b0c06f_2026-06-29", NOW - 3 * DAY, "issue date is in the future"),
        (GPU, "b0c06f_2026-06-29", NOW + 29 * DAY, "TCBInfo expired"),
        (GPU, "90c06f_2026-06-29", NOW, "Fmspc mismatch"),
    ],
)
def test_real_quotes_that_fail(name, collateral, now, reason):
    with pytest.raises(VerificationError, match=reason) as caught, checking("hardware"):
        verify(real_tdx(name, collateral), now)
    assert caught.value.check == "hardware"


def test_a_policy_can_accept_another_status():
    machine = verify(real_tdx("tdx/quote_v4_outofdate.bin"), tdx_statuses=("OutOfDate",))
    assert machine.measurements.mrtd.startswith("f06dfda6dce1cf90")
    assert machine.report_data.hex().startswith("3ad776cb6a39df65")
    assert "OutOfDate" in machine.summary


def test_bytes_after_a_quote_are_unsigned_and_change_nothing():
    view = tdx.parse(real("tdx/quote_v4_gcp_padded.bin"))
    assert (view.version, view.fmspc, view.ca) == (4, "00806f050000", "platform")
    assert view.measurements.mrtd.startswith("dae67181d3d65e07")
    stapled = real_tdx(V4)
    assert verify(replace(stapled, raw=stapled.raw + b"anything")) == verify(stapled)


def test_only_the_roots_in_force_count():
    stapled = factory().staple(simulated(), NOW)
    with pytest.raises(VerificationError):
        verify(stapled)
    with pytest.raises(VerificationError):
        quote.verify(stapled, Policy(), factory("Turin").roots, NOW)
    with pytest.raises(VerificationError):
        quote.verify(real_tdx(V4), Policy(), factory().roots, NOW)


def test_the_built_in_root_is_intels():
    (root,) = pki.from_pem(real("tdx/intel_sgx_root_ca.pem"), "the root")
    assert sha256(root).hexdigest().startswith("44a0196b2b99f889b8e149e95b807a35")
    machine = quote.verify(real_tdx(V4), Policy(), replace(factory().roots, intel=root), NOW)
    assert machine.hardware_id == verify(real_tdx(V4)).hardware_id


@pytest.mark.parametrize("version", [4, 5])
def test_simulated_quotes(version):
    machine = verify_simulated(simulated(version=version))
    assert machine.report_data == REPORT_DATA
    assert machine.measurements == Vm(factory(), "tdx", "b", COMPOSE).measurements
    assert "simulated" in machine.summary


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attributes": 1 << 28 | 1}, "Debug mode"),
        ({"attributes": 0}, "SEPT_VE_DISABLE"),
        ({"attributes": 1 << 28 | 1 << 29}, "(?i)migrat|reserved"),
        ({"qe_vendor": bytes(16)}, "QE vendor"),
        ({"module_signer": b"x" * 48}, "(?i)module"),
        ({"outdated": True}, "OutOfDate"),
    ],
)
def test_genuine_quotes_of_unsafe_machines(options, reason):
    with pytest.raises(VerificationError, match=reason), checking("hardware"):
        verify_simulated(simulated(**options))


def test_a_revoked_chip_cannot_hide_behind_another_crl():
    raw = simulated()
    collateral = json.loads(factory().staple(raw, NOW, revoked=True).collateral)
    with pytest.raises(VerificationError, match="CertRevoked"), checking("hardware"):
        verify_simulated(raw, collateral)
    verify_simulated(simulated("b"), collateral)
    with pytest.raises(VerificationError):
        verify_simulated(raw, collateral | {"pck_crl": collateral["root_ca_crl"]})


@pytest.mark.parametrize("part", ["tcb_info", "qe_identity"])
def test_a_chips_own_key_cannot_sign_collateral(part):
    intel = factory().intel
    stolen = intel.pck(b"x" * 16)
    look_alike = Identity("Simulated SGX PCK Platform CA", intel.platform_ca.key, ca=True)
    relabelled = intel.platform_ca.pem.replace(b"CERTIFICATE", b"OTHER")
    for chain in (
        stolen.chain,
        stolen.pem + intel.platform_ca.pem,
        stolen.pem + look_alike.pem,
        stolen.pem + look_alike.pem + relabelled,
    ):
        collateral = intel.collateral(NOW)
        collateral[f"{part}_signature"] = sign(stolen.key, collateral[part].encode()).hex()
        collateral[f"{part}_issuer_chain"] = chain.decode()
        with pytest.raises(VerificationError):
            verify_simulated(simulated(), collateral)


def test_the_hardware_id_is_that_of_the_chip_that_signed():
    signer, victim = (Vm(factory(), "tdx", chip, COMPOSE) for chip in "ab")
    key = copy.copy(signer.key)
    key.chain = victim.key.chain
    raw = factory().intel.quote(key, signer.measurements, REPORT_DATA)
    assert tdx.parse(raw).hardware_id == victim.hardware_id
    collateral = factory().intel.collateral(NOW)
    collateral["pck_certificate_chain"] = signer.key.chain.decode()
    assert verify_simulated(raw, collateral).hardware_id == signer.hardware_id


@pytest.mark.parametrize(
    ("name", "collateral"), [(SMALL, "b0c06f_2026-06-29"), (V5, "90c06f_2026-06-29")]
)
def test_no_signed_byte_of_a_quote_can_change(name, collateral):
    stapled = real_tdx(name, collateral)
    verify(stapled)
    # All but the types and lengths of containers, which nobody signs, and the certificates.
    signed = 632 if name == SMALL else 702
    framing = {*range(signed, signed + 4), *range(signed + 132, signed + 138)}
    for at in set(range(stapled.raw.index(b"-----BEGIN") - 6)) - framing:
        with pytest.raises(REFUSED):
            verify(replace(stapled, raw=flip(stapled.raw, at)))


def test_no_byte_of_the_pck_certificate_can_change():
    stapled = real_tdx(SMALL)
    start = stapled.raw.index(b"-----BEGIN")
    leaf = pki.from_pem(stapled.raw[start:], "the chain")[0]

    def with_leaf(der):
        return replace(
            stapled, raw=patch(stapled.raw, start, ssl.DER_cert_to_PEM_cert(der).encode())
        )

    assert with_leaf(leaf) == stapled
    for at in range(len(leaf)):
        with pytest.raises(REFUSED):
            verify(with_leaf(flip(leaf, at)))


@pytest.mark.parametrize("part", ["tcb_info", "qe_identity", "root_ca_crl", "pck_crl"])
def test_collateral_cannot_change(part):
    stapled = real_tdx(SMALL)
    collateral = json.loads(stapled.collateral)
    is_der = part.endswith("crl")
    data = bytes.fromhex(collateral[part]) if is_der else collateral[part].encode()
    for at in range(0, len(data), len(data) // 150 | 1):
        changed = flip(data, at).hex() if is_der else flip(data, at).decode("latin-1")
        with pytest.raises(REFUSED):
            verify(replace(stapled, collateral=json.dumps(collateral | {part: changed})))


def test_truncated_and_oversized():
    stapled = real_tdx(V4)
    for size in range(636 + int.from_bytes(stapled.raw[632:636], "little")):
        with pytest.raises(FormatError):
            verify(replace(stapled, raw=stapled.raw[:size]))
    for text in ("", "{}", stapled.collateral[:-9], "[" * 100_000, "\ud800"):
        with pytest.raises(FormatError):
            verify(replace(stapled, collateral=text))
    with pytest.raises(TooLarge):
        verify(replace(stapled, raw=stapled.raw + bytes(tdx.MAX_QUOTE)))
    with pytest.raises(TooLarge):
        verify(replace(stapled, collateral=stapled.collateral + " " * tdx.MAX_COLLATERAL))


def test_an_sgx_quote_is_not_a_tdx_quote():
    raw = simulated()
    # The same signature data after the header and the 384-byte body of an enclave's quote.
    with pytest.raises(FormatError, match="SGX enclave"):
        tdx.parse(patch(raw[:48], 4, bytes(4)) + bytes(384) + raw[632:])


@given(st.integers(0, 1300), st.binary(min_size=1, max_size=8), st.integers(-1, 1 << 70))
def test_only_typed_errors_escape(at, junk, now):
    with pytest.raises(REFUSED):
        verify_simulated(patch(simulated(), at, junk), {"tcb_info": "{}"}, now)
    with pytest.raises(VerificationError):
        verify_simulated(simulated(), None, now if abs(now - NOW) > 40 * DAY else 0)


def test_a_panic_is_a_typed_error_but_an_interrupt_is_not():
    panic = type("PanicException", (BaseException,), {})
    with pytest.raises(FormatError, match=r"bounds \\x1b"), parsing("it"):
        raise panic("out of\nbounds \x1b[2J")
    with pytest.raises(KeyboardInterrupt), parsing("it"):
        raise KeyboardInterrupt


def test_a_quote_signed_by_a_key_of_no_chip():
    intel, vm = factory().intel, Vm(factory(), "tdx", "a", COMPOSE)
    with pytest.raises(FormatError, match="no readable PCK certificate"):
        verify_simulated(intel.quote(intel.signer, vm.measurements, REPORT_DATA))


@pytest.mark.parametrize(
    ("platform", "status"),
    [
        ("UpToDate", "TDRelaunchAdvised"),
        ("ConfigurationNeeded", "TDRelaunchAdvisedConfigurationNeeded"),
    ],
)
def test_a_vm_that_began_before_its_host_was_patched(platform, status):
    intel = factory().intel
    collateral = intel.collateral(NOW)
    info = json.loads(collateral["tcb_info"])
    info["tcbLevels"][0]["tcbStatus"] = platform
    collateral["tcb_info"] = text = json.dumps(info)
    collateral["tcb_info_signature"] = sign(intel.signer.key, text.encode()).hex()
    raw = simulated(version=5, patched_since_launch=True)
    with pytest.raises(VerificationError, match=f"status is {status};"):
        verify_simulated(raw, collateral)
    policy = from_toml(b'tdx_statuses = ["%b"]' % status.encode(), Policy, "the policy")
    machine = quote.verify(TdxQuote(raw, json.dumps(collateral)), policy, factory().roots, NOW)
    assert machine.summary.endswith(status)
