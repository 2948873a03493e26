"""GPU documents, the answers of NRAS, their claims, and NVIDIA's key set."""

import json
from functools import cache

from msgspec.structs import replace

from fuzz.harness import Target, join, public, split
from fuzz.simulated import factory
from support.evidence import NOW
from underseal_core.attestation import gpu_report, nvidia
from underseal_core.schema import digest, from_json

target = Target()

NONCE = bytes(range(32))


@cache
def document():
    return factory().gpu_document(NONCE)


@cache
def good():
    return nvidia.token_from(factory().nras(document(), NOW), factory().jwks(NOW))


def verify(token):
    gpus = nvidia.verify(token, NONCE, factory().roots, NOW)
    assert gpus.summary.isprintable()
    return gpus


@target.parser(lambda: [document()])
def gpu_document(data):
    nonce = gpu_report.evidence_nonce(data)
    for report in gpu_report.parse(data).evidence_list:
        gpu_report.verify(report, NOW, digest(factory().nvidia.device_root.der))
    assert nonce == NONCE


@target.parser(lambda: [good().response, *public("attestation/nvidia/*1gpu_response.json")])
def response(data):
    nvidia.claimed_nonce(data)
    assert verify(replace(good(), response=data)).count == 1


@target.parser(lambda: [factory().jwks(NOW)])
def key_set(data):
    verify(nvidia.token_from(good().response, data))


@target.parser(lambda: [join(*chain) for chain in good().chains.values()])
def certificates(data):
    verify(replace(good(), chains=dict.fromkeys(good().chains, tuple(split(data, 2)))))


def claims():
    report = gpu_report.parse(document()).evidence_list[0]
    for version in nvidia.REQUIRED:
        overall = {"x-nvidia-ver": version, "x-nvidia-overall-att-result": True}
        for nonce in (NONCE.hex(), "00"):
            gpu = factory().nvidia.judge(report, nonce, NOW, version)
            yield json.dumps([overall | {"eat_nonce": NONCE.hex()}, gpu]).encode()


@target.parser(claims)
def signed_claims(data):
    overall, *gpus = from_json(data, list[dict], "the input") or [{}]
    if all(isinstance(each.get("iss", ""), str) for each in (overall, *gpus)):  # Or PyJWT balks.
        verify(replace(good(), response=factory().nvidia.response(overall, gpus[:3], NOW, 60)))
