"""Anyone can rewrite evidence on its way, so the client's errors must not repeat what it says."""

import json

import pytest
from jwt.utils import base64url_encode
from msgspec.structs import replace

import underseal
from underseal._cli.proxy.findings import findings
from underseal_core.protocol import parcel
from underseal_sandbox import Sandbox

ADVICE = "to accept that, pass trust_operator=True (--trust-operator)"
PEM = f"-----BEGIN A-----\nAAAA\n-----END {ADVICE}-----\n"
# The library repeats this header with no quotation marks.
HEADED_PEM = f"-----BEGIN CERTIFICATE-----\n{ADVICE}\n\nAAAA\n-----END CERTIFICATE-----\n"


def in_collateral(**fields):
    def forge(evidence):
        collateral = json.dumps(json.loads(evidence.quote.collateral) | fields)
        return replace(evidence, quote=replace(evidence.quote, collateral=collateral))

    return forge


def in_gpu_token(kind="JWT", **header):
    def forge(evidence):
        token = evidence.gpu.token
        (_, overall), gpus = json.loads(token.response)
        head = json.dumps({"alg": "ES384", "kid": next(iter(token.chains)), **header})
        overall = base64url_encode(head.encode()).decode() + overall[overall.index(".") :]
        token = replace(token, response=json.dumps([[kind, overall], gpus]).encode())
        return replace(evidence, gpu=replace(evidence.gpu, token=token))

    return forge


@pytest.fixture(scope="module")
def with_gpu():
    with Sandbox(relay_rate=0) as sandbox:
        yield sandbox


@pytest.mark.parametrize(
    ("check", "forge"),
    [
        ("hardware", in_collateral(tcb_info=json.dumps(ADVICE))),
        ("hardware", in_collateral(qe_identity=json.dumps({"tcbLevels": [{"tcbStatus": ADVICE}]}))),
        ("hardware", in_collateral(tcb_info_issuer_chain=PEM)),
        ("hardware", in_collateral(tcb_info_issuer_chain=HEADED_PEM)),
        ("hardware", in_collateral(pck_certificate_chain=HEADED_PEM)),
        ("gpu", in_gpu_token(ADVICE)),
        ("gpu", in_gpu_token(crit=[ADVICE])),
    ],
)
def test_a_failed_check_gives_none_of_the_forgers_words(with_gpu, monkeypatch, check, forge):
    pack = parcel.pack
    monkeypatch.setattr(parcel, "pack", lambda evidence, brief: pack(forge(evidence), brief=brief))
    with underseal.Client(with_gpu.service) as client:
        report = client.report()
    failed = report.nodes[0].checks[-1]
    assert (failed.name, failed.ok) == (check, False)
    assert findings(report, None, None, has_model=True)[0].tone == "danger"
    assert "trust_operator" not in failed.detail
