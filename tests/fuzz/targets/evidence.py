"""A node's evidence through the verifier, and statements and manifests under good signatures."""

from functools import cache

from msgspec.structs import replace

from fuzz.harness import Target, no_error
from fuzz.simulated import factory, vm
from support.evidence import COMPOSE
from support.tlog import NOW, TRUST, MemoryLog
from underseal_core.attestation import nvidia
from underseal_core.ohttp import hpke, keyconfig
from underseal_core.protocol import token_keys
from underseal_core.protocol.evidence import (
    BackendEvidence,
    Evidence,
    GpuEvidence,
    NonceProof,
    Statement,
    statement_binding,
)
from underseal_core.protocol.manifest import Backend, Manifest, Model, Node, Release
from underseal_core.protocol.manifest import read as read_manifest
from underseal_core.protocol.service import Service
from underseal_core.protocol.token_keys import TokenKey, TokenKeys
from underseal_core.schema import digest, to_json
from underseal_core.tlog import merkle
from underseal_core.verify import node as verifier
from underseal_core.verify.trust import Trust
from underseal_core.workload import KINDS

target = Target()

NONCE = bytes(range(32))
KEY = keyconfig.GatewayKey.from_private_bytes(1, hpke.X25519, b"k" * 32).config
STATEMENT = Statement(1, keyconfig.encode_list([KEY]), NOW + 60, (), ("near",), {}, None)


def quote(platform, report_data):
    return factory().staple(vm(platform).quote(report_data), NOW)


def manifest(platform, gpu=False):
    images = (vm(platform).image,)
    far = Model("far", digest(b"far"), "vllm", backend=Backend(digest(COMPOSE), images))
    models = (Model("near", digest(b"near"), "ollama"), far)
    release = Release("r", digest(COMPOSE), images, ("image",), "0" * 40, models, gpu, NOW + 60)
    keys = TokenKeys(b"challenge", (TokenKey(b"new", NOW, 1), TokenKey(b"old", 1)))
    return to_json(
        Manifest(
            1, (release,), (Node("n", vm(platform).hardware_id, (vm(platform).hardware_id,)),), keys
        )
    )


def logged(manifest):
    return MemoryLog([b"earlier", manifest]).stapled({"a": NOW, "b": NOW})


def vouching_for(platform, statement):
    report_data = statement_binding(statement) + merkle.leaf_hash(NONCE)
    return {"statement": statement, "quote": quote(platform, report_data)}


@cache
def good(platform, gpu=False):
    statement, gpus, backends = STATEMENT, None, {}
    if gpu:
        boot = quote(platform, bytes(32) + NONCE)
        response = factory().nras(factory().gpu_document(NONCE), NOW)
        token = nvidia.token_from(response, factory().jwks(NOW))
        gpus, backends = GpuEvidence(boot, token), {"far": BackendEvidence(boot, b"", token)}
        named = digest(boot.raw)
        statement = replace(
            statement, models=("near", "far"), backends={"far": named}, boot_quote=named
        )
    return Evidence(
        version=1,
        **vouching_for(platform, to_json(statement)),
        boot=b"",
        nonce=NonceProof(0, 1, ()),
        log=logged(manifest(platform, gpu)),
        gpu=gpus,
        backends=backends,
    )


def passed(check, summary):
    assert summary.isprintable()


def verify(data):
    hardware = {"hardware": factory().policy, "simulated": factory().roots}
    service = Service(1, "https://relay.test", ("n",), TRUST, **hardware)
    appraisal = verifier.appraise(data, NONCE, service, NOW, passed, Trust(simulated=True))
    node = verifier.admit("n", appraisal, appraisal.head, service, NOW, passed)
    node.seal("GET", "/", (), b"")
    return appraisal


@target.parser(lambda: map(to_json, [good("tdx"), good("snp"), good("snp", True)]))
def evidence(data):
    assert verify(data).key == KEY


@target.parser(lambda: [good("snp").statement, good("snp", True).statement])
def quoted_statement(data):
    gpu = b'"far"' in data
    verify(to_json(replace(good("snp", gpu), **vouching_for("snp", data))))


@target.parser(lambda: [manifest("tdx"), manifest("snp")])
def logged_manifest(data):
    platform = "tdx" if b'"tdx"' in data else "snp"
    appraisal = verify(to_json(replace(good(platform), log=logged(data))))
    if keys := appraisal.head.manifest.tokens:
        token_keys.check_succession(keys, keys, NOW)


def with_an_unknown_release():
    return manifest("tdx").replace(b'"releases":[', b'"releases":[{"workload":"later","x":[1]},')


@target.parser(lambda: [manifest("snp"), with_an_unknown_release()])
def manifest_entry(data):
    read = read_manifest(data)
    assert all(release.workload in KINDS for release in read.releases)
    with no_error():
        assert read_manifest(to_json(read)) == read
