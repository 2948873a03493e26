import base64
import json
from hashlib import sha256

import jwt
import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from msgspec.structs import replace

from support.evidence import NOW, factory, flip, real, real_raw
from underseal_core.attestation import gpu_report, nvidia, pki, tdx
from underseal_core.attestation.types import GpuToken
from underseal_core.dates import rfc3339
from underseal_core.errors import FormatError, TooLarge, VerificationError
from underseal_sandbox.hardware.authority import Identity

THEN = 1782700200  # 2026-06-29T02:30:00Z, within the hour of every real answer.
NONCE = bytes(range(32))
REFUSED = (FormatError, VerificationError)


def real_token(name="pass_1gpu"):
    response = real(f"nvidia/nras_{name}_response.json")
    token = nvidia.token_from(response, real("nvidia/jwks_2026-06-29.json"))
    return token, nvidia.claimed_nonce(response)


def certificate(name):
    return pki.from_pem(real(f"nvidia/{name}.pem"), name)[0]


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


def good_claims(version="3.0"):
    (report,) = gpu_report.parse(factory().gpu_document(NONCE)).evidence_list
    return factory().nvidia.judge(report, NONCE.hex(), NOW, version)


def signed(gpus=None, version="3.0", **overall):
    overall = {
        "x-nvidia-ver": version,
        "x-nvidia-overall-att-result": True,
        "eat_nonce": NONCE.hex(),
        **overall,
    }
    gpus = [good_claims(version)] if gpus is None else gpus
    response = factory().nvidia.response(overall, gpus, NOW, 3600)
    return nvidia.token_from(response, factory().jwks(NOW))


def verify(token, nonce=NONCE, now=NOW):
    return nvidia.verify(token, nonce, factory().roots, now)


def with_chain(token, *chain):
    return replace(token, chains=dict.fromkeys(token.chains, chain))


@pytest.mark.parametrize(
    ("count", "nonce", "issued"),
    [(1, "1b63be880a57c6cb", "02:13:00"), (8, "541b6523f9446dcd", "02:06:34")],
)
def test_real_answers(count, nonce, issued):
    token, _ = real_token(f"pass_{count}gpu")
    request = real(f"nvidia/nras_pass_{count}gpu_request.json")
    signed_nonce = nvidia.evidence_nonce(request)
    assert signed_nonce.hex().startswith(nonce)
    gpus = nvidia.verify(token, signed_nonce, None, THEN)
    assert gpus.count == count
    assert gpus.summary.startswith(f"{count} x GH100 attested under NVIDIA's root")
    assert rfc3339(gpus.expires - 3600) == f"2026-06-29T{issued}Z"

    leaves = [gpu_report.verify(each, THEN) for each in gpu_report.parse(request).evidence_list]
    ueids = {claims_of(each)["ueid"] for each in json.loads(token.response)[1].values()}
    assert {str(leaf.parsed.serial_number) for leaf in leaves} == ueids


def test_a_signed_refusal_that_echoes_the_nonce():
    token, nonce = real_token("fail_nonce")
    assert nonce.hex().startswith("c7fe347ecca03db1")
    with pytest.raises(VerificationError, match="4010, NONCE_NOT_MATCHING") as caught:
        nvidia.verify(token, nonce, None, THEN)
    assert caught.value.check == "gpu"


def test_real_claims_of_version_3():
    with pytest.raises(VerificationError, match="has no key nv-eat-kid-prod-20250609"):
        real_token("claims3")
    # NVIDIA's key for them is gone, so the same claims are signed again under the simulated root.
    (_, overall), gpus = json.loads(real("nvidia/nras_claims3_response.json"))
    nonce = claims_of(overall)["eat_nonce"]
    token = signed([claims_of(gpus["GPU-0"])], claims_of(overall)["x-nvidia-ver"], eat_nonce=nonce)
    assert "1 x GH100 A01 GSP BROM" in verify(token, bytes.fromhex(nonce)).summary


def test_the_pinned_roots():
    root = pki.load(certificate("nras_root_ca_001"), "the root")
    assert root.key.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint) == nvidia.ROOT_KEY
    assert sha256(certificate("device_identity_root")).hexdigest() == gpu_report.DEVICE_ROOT


def test_any_intermediate_under_the_root_counts():
    token, nonce = real_token()
    ((leaf, intermediate),) = token.chains.values()
    assert intermediate == certificate("nras_intermediate_004")
    # No token under the next one is public. It passes the root and fails only on this leaf.
    with pytest.raises(VerificationError, match="the token's certificate is not signed by"):
        nvidia.verify(
            with_chain(token, leaf, certificate("nras_intermediate_005")), nonce, None, THEN
        )

    vendor = factory().nvidia
    new = Identity("new", ec.generate_private_key(ec.SECP384R1()), vendor.root, ca=True)
    leaf = Identity("leaf", vendor.signer(NOW // 86400)[1].key, new, validity=(0, NOW + 9))
    assert verify(with_chain(signed(), leaf.der, new.der)).expires == NOW + 9


def test_only_the_roots_in_force_count():
    with pytest.raises(VerificationError, match="NVIDIA's root"):
        nvidia.verify(signed(), NONCE, None, NOW)
    with pytest.raises(VerificationError, match="the simulated root"):
        verify(*real_token(), THEN)
    with pytest.raises(VerificationError, match="device root"):
        gpu_report.verify(gpu_report.parse(factory().gpu_document(NONCE)).evidence_list[0], NOW)


def test_chains_that_do_not_hold():
    vendor = factory().nvidia
    signer, tomorrow = (vendor.signer(NOW // 86400 + day)[1] for day in (0, 1))
    not_a_ca = Identity(
        "Simulated Attestation Service Intermediate", vendor.intermediate.key, vendor.root
    )
    for chain, reason in [
        ((), "without the certificates"),
        ((signer.der,), "without the certificates"),
        ((signer.der, not_a_ca.der), "may not issue"),
        ((Identity("own", signer.key).der, vendor.intermediate.der), "is not signed by"),
        ((tomorrow.der, vendor.intermediate.der), "not valid until"),
        ((vendor.signer(NOW // 86400 - 1)[1].der, vendor.intermediate.der), "does not hold"),
    ]:
        with pytest.raises(VerificationError, match=reason):
            verify(with_chain(signed(), *chain))


@pytest.mark.filterwarnings("error")
def test_pyjwt_has_nothing_to_warn_of():
    assert verify(signed())


@pytest.mark.parametrize(
    ("algorithm", "key"),
    [("none", None), ("HS384", jwt.PyJWK({"kty": "oct", "k": "a" * 64}, "HS384"))],
)
def test_only_es384_counts(algorithm, key):
    token = signed()
    (_, overall), gpus = json.loads(token.response)
    forged = jwt.encode(claims_of(overall), key, algorithm, {"kid": next(iter(token.chains))})
    with pytest.raises(VerificationError, match="signature does not hold"):
        verify(replace(token, response=json.dumps([["JWT", forged], gpus]).encode()))


def test_a_token_lasts_its_hour():
    token, nonce = real_token()
    expires = nvidia.verify(token, nonce, None, THEN).expires
    for now in (expires - 3600 - 60, expires - 1):
        assert nvidia.verify(token, nonce, None, now).count == 1
    for now, reason in ((expires - 3600 - 61, "not valid until"), (expires, "token expired")):
        with pytest.raises(VerificationError, match=reason):
            nvidia.verify(token, nonce, None, now)


def test_the_whole_nonce_must_match():
    for nonce in (flip(NONCE, 31), NONCE[:16], NONCE + b"\0", b""):
        with pytest.raises(VerificationError, match="another nonce"):
            verify(signed(), nonce)
    for nonce in (NONCE, NONCE[:16]):
        with pytest.raises(VerificationError, match="another nonce"):
            verify(signed(eat_nonce=NONCE[:16].hex()), nonce)


@pytest.mark.parametrize(
    ("overall", "reason"),
    [
        ({"x-nvidia-overall-att-result": False}, "overall verdict is negative"),
        ({"iss": "https://example.com"}, "not a platform verdict"),
        ({"sub": "NVIDIA-GPU-ATTESTATION"}, "not a platform verdict"),
        ({"x-nvidia-ver": "9.0"}, "unknown version"),
        ({"gpus": []}, "not those"),
    ],
)
def test_signed_answers_that_are_refused(overall, reason):
    with pytest.raises(VerificationError, match=reason):
        verify(signed(**overall))


@pytest.mark.parametrize("version", ["2.0", "3.0"])
def test_every_claim_of_every_gpu_counts(version):
    good = good_claims(version)
    assert verify(signed([good, good], version)).count == 2
    for name in good.keys() - {"hwmodel", "ueid"}:
        values = [None, False, 1, "enabled", {}]
        if isinstance(good[name], dict):
            values += [good[name] | {inner: "revoked"} for inner in good[name]]
        for value in values:
            with pytest.raises(VerificationError, match="negative on GPU-1"):
                verify(signed([good, good | {name: value}], version))


def test_gpu_tokens_cannot_be_dropped_added_or_swapped():
    token, nonce = real_token("pass_8gpu")
    overall, gpus = json.loads(token.response)
    fewer = {name: each for name, each in gpus.items() if name != "GPU-7"}
    for changed in (fewer, gpus | {"GPU-8": gpus["GPU-0"]}, gpus | {"GPU-7": gpus["GPU-0"]}):
        response = json.dumps([overall, changed]).encode()
        with pytest.raises(VerificationError, match="not those"):
            nvidia.verify(replace(token, response=response), nonce, None, THEN)


def test_no_byte_of_a_token_can_change():
    token, nonce = real_token()
    (_, overall), gpus = json.loads(token.response)
    for compact in (overall, gpus["GPU-0"]):
        start = token.response.index(compact.encode())
        for at in range(start, start + len(compact)):
            with pytest.raises(REFUSED):
                nvidia.verify(replace(token, response=flip(token.response, at)), nonce, None, THEN)


def test_no_signed_byte_of_its_certificates_can_change():
    token, nonce = real_token()
    (chain,) = token.chains.values()
    for index, der in enumerate(chain):
        parsed = pki.load(der, "it").parsed
        for part in (parsed.tbs_certificate_bytes, parsed.signature):
            for at in range(der.index(part), der.index(part) + len(part)):
                changed = (*chain[:index], flip(der, at), *chain[index + 1 :])
                with pytest.raises(REFUSED):
                    nvidia.verify(with_chain(token, *changed), nonce, None, THEN)


def test_truncated_oversized_and_misshapen():
    token = signed()
    odd = [
        b"[" * 100_000,
        b'[["JWT", ""], {}]',
        b'[["JWT", "e30.e30."], {}]',
        b'[["JWT","\xff"],{}]',
    ]
    for response in (*(token.response[:size] for size in range(len(token.response))), *odd):
        with pytest.raises(FormatError):
            verify(GpuToken(response, token.chains))
    with pytest.raises(TooLarge):
        verify(replace(token, response=token.response + b" " * (1 << 20)))
    for jwks in (b"", b"{}", b'{"keys": [{"x5c": ["!"]}]}'):
        with pytest.raises(FormatError):
            nvidia.token_from(token.response, jwks)
    for overall in ({"exp": 1 << 62}, {"x-nvidia-overall-att-result": "true"}):
        with pytest.raises(FormatError):
            verify(signed(**overall))


def test_a_secretvms_gpu_signed_the_nonce_of_its_quote():
    document = real("secretvm/tdx_gpu_evidence.json")
    nonce = nvidia.evidence_nonce(document)
    assert nonce.hex() == "a768bb3a38c48d3636b9e8250a3b12da05f557eca0b484bf9d8fa5719c0341bd"
    assert nonce == tdx.parse(real_raw("secretvm/tdx_gpu_quote.hex")).report_data[32:]
    (report,) = gpu_report.parse(document).evidence_list
    gpu_report.verify(report, NOW)
    for at in (*range(40), *range(40, len(report.evidence), 41), len(report.evidence) - 1):
        with pytest.raises(VerificationError, match="not signed by its certificate"):
            gpu_report.verify(replace(report, evidence=flip(report.evidence, at)), NOW)
    own = gpu_report.parse(factory().gpu_document(NONCE)).evidence_list[0]
    chain = own.certificate + real("nvidia/device_identity_root.pem")
    with pytest.raises(VerificationError, match="certificate 2 is not signed by"):
        gpu_report.verify(replace(own, certificate=chain), NOW)


def test_an_edited_nonce_over_old_evidence():
    old, new = (gpu_report.parse(factory().gpu_document(each)) for each in (bytes(32), NONCE))
    for reports in (old.evidence_list, new.evidence_list + old.evidence_list):
        edited = msgspec.json.encode(replace(new, evidence_list=reports))
        with pytest.raises(VerificationError, match="not the one its GPUs signed"):
            nvidia.evidence_nonce(edited)
        with pytest.raises(VerificationError, match="NONCE_NOT_MATCHING"):
            verify(nvidia.token_from(factory().nras(edited, NOW), factory().jwks(NOW)))


def test_malformed_gpu_documents():
    document = json.loads(factory().gpu_document(NONCE))
    (report,) = document["evidence_list"]
    exchange = base64.b64decode(report["evidence"])
    broken = [
        report | {"evidence": base64.b64encode(e).decode()}
        for e in (exchange[:36], flip(exchange, 2))
    ]
    for reports in ([], [{}], broken[:1], broken[1:], [report] * 65):
        with pytest.raises(FormatError):
            nvidia.evidence_nonce(json.dumps(document | {"evidence_list": reports}).encode())
