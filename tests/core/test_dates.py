"""Whichever check a wrong clock trips, the message gives both times and names the clock."""

import pytest

from support.evidence import COMPOSE, NOW, REPORT_DATA, factory, real, real_snp, real_tdx
from support.tlog import NOW as COSIGNED
from support.tlog import TRUST, MemoryLog, filler
from underseal_core.attestation import gpu_report, nvidia, quote, snp
from underseal_core.attestation.types import Policy
from underseal_core.dates import expiry_warning, rfc3339
from underseal_core.errors import VerificationError
from underseal_core.verify import log as head
from underseal_sandbox.hardware import Vm

DAY, YEAR = 86400, 365 * 86400


def intel(now, collateral="b0c06f_2026-06-29"):
    quote.verify(real_tdx("secretvm/tdx_small_quote.hex", collateral), Policy(), None, now)


def older_than_the_chip(now):
    intel(now, "b0c06f_2025-06-19")


def amd(now):
    snp.verify_saved(real_snp(), Policy(), None, now)


def nras(now):
    response = real("nvidia/nras_pass_1gpu_response.json")
    token = nvidia.token_from(response, real("nvidia/jwks_2026-06-29.json"))
    nvidia.verify(token, nvidia.claimed_nonce(response), None, now)


def gpu(now):
    document = gpu_report.parse(real("secretvm/tdx_gpu_evidence.json"))
    gpu_report.verify(document.evidence_list[0], now)


def log(now, cosigned=COSIGNED):
    head.verify(MemoryLog(filler(1)).stapled(dict.fromkeys("abc", cosigned)), TRUST, now)


def message(verify, now, *more):
    with pytest.raises(VerificationError) as caught:
        verify(now, *more)
    return caught.value.detail


@pytest.mark.parametrize(
    ("verify", "now", "words"),
    [
        (intel, NOW - 3 * DAY, "TCB info is not valid until 2026-06-29T01:49:37Z"),
        (intel, 0, "TCB info is not valid until 2026-06-29T01:49:37Z"),
        (intel, NOW + 29 * DAY, "revocation list expired at 2026-07-29T00:55:06Z"),
        (intel, NOW + 20 * YEAR, "revocation list expired at 2026-07-29T00:55:06Z"),
        (older_than_the_chip, NOW - YEAR, "certificate is not valid until 20"),
        (amd, NOW - 4 * DAY, "the VCEK is not valid until 2026-06-28T"),
        (amd, NOW + 8 * YEAR, "the VCEK expired at 2033-06-28T"),
        (nras, 1782699180 - 120, "NVIDIA's token is not valid until 2026-06-29T02:12:00Z"),
        (nras, 1782699180 + 3600, "NVIDIA's token expired at 2026-06-29T03:13:00Z"),
        (gpu, 0, "is not valid until 20"),
        (log, COSIGNED - 301, f"in the future, at {rfc3339(COSIGNED)}"),
        (log, COSIGNED + YEAR, f"went stale at {rfc3339(COSIGNED + TRUST.max_age + 1)}"),
    ],
)
def test_both_times_are_given(verify, now, words):
    detail = message(verify, now)
    assert words in detail
    assert detail.endswith(f"it is {rfc3339(now)} by this device's clock, which may be wrong")


def test_a_date_beyond_any_calendar_is_no_crash():
    assert "at 9999-12-31T23:59:59Z" in message(log, COSIGNED, 2**63 - 1)


def test_other_failures_do_not_blame_the_clock():
    assert "clock" not in message(intel, NOW, "90c06f_2026-06-29")
    raw = Vm(factory(), "tdx", "a", COMPOSE, debug=True).quote(REPORT_DATA)
    with pytest.raises(VerificationError, match="Debug") as caught:
        quote.verify(factory().staple(raw, NOW), factory().policy, factory().roots, NOW)
    assert "clock" not in caught.value.detail


@pytest.mark.parametrize(
    ("left", "words"),
    [
        (14 * 86400 + 1, None),
        (14 * 86400, "it expires in 14 days, at 1970-01-31T00:00:00Z"),
        (1, "it expires in under 2 days, at 1970-01-31T00:00:00Z"),
        (0, "it expired at 1970-01-31T00:00:00Z"),
    ],
)
def test_an_expiry_is_told_two_weeks_ahead(left, words):
    assert expiry_warning("it", 30 * 86400, 30 * 86400 - left) == words
