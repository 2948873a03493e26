"""A node's evidence through the verifier, and statements and manifests under good signatures."""

import zlib
from functools import cache

from msgspec.structs import replace

from fuzz.harness import Target
from fuzz.simulated import factory, vm
from support.data import ROOT
from support.evidence import COMPOSE
from support.tlog import NOW, TRUST, MemoryLog
from underseal_core import bhttp
from underseal_core.attestation import nvidia
from underseal_core.ohttp import hpke, keyconfig
from underseal_core.protocol import challenge, parcel, token_keys
from underseal_core.protocol.evidence import (
    BackendEvidence,
    Evidence,
    GpuEvidence,
    NonceProof,
    Statement,
    statement_binding,
)
from underseal_core.protocol.manifest import Backend, Manifest, Model, Node, Release, read_roster
from underseal_core.protocol.service import Service
from underseal_core.protocol.token_keys import TokenKey, TokenKeys
from underseal_core.release_log import entries
from underseal_core.schema import digest, to_json
from underseal_core.tlog import merkle, tiles
from underseal_core.verify import node as verifier
from underseal_core.verify.trust import Trust
from underseal_publisher.log import fleet_file

target = Target()

NONCE = bytes(range(32))
KEY = keyconfig.GatewayKey.from_private_bytes(1, hpke.X25519, b"k" * 32).config
STATEMENT = Statement(
    2, keyconfig.encode_list([KEY]), NOW + 60, (), ("near",), {}, None, bytes(16), 5
)


def quote(platform, report_data):
    return factory().staple(vm(platform).quote(report_data), NOW)


def manifest(platform, gpu=False):
    images = (vm(platform).image,)
    far = Model("far", digest(b"far"), "vllm", backend=Backend(digest(COMPOSE), images))
    models = (Model("near", digest(b"near"), "ollama"), far)
    release = Release("r", digest(COMPOSE), images, ("image",), "0" * 40, models, gpu, NOW + 60)
    keys = TokenKeys(b"challenge", (TokenKey(b"new", NOW, 1), TokenKey(b"old", 1)))
    chip = vm(platform).hardware_id
    node = Node("n", chip, ("far", "near"), (chip,))
    return Manifest(2, (release,), (node,), keys)


def logged(entry, roster):
    return replace(MemoryLog([b"earlier", entry]).stapled({"a": NOW, "b": NOW}), roster=roster)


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
        version=2,
        **vouching_for(platform, to_json(statement)),
        boot=b"",
        nonce=NonceProof(0, 1, ()),
        log=logged(*manifest(platform, gpu).encode()),
        gpu=gpus,
        backends=backends,
    )


def passed(check, summary):
    assert summary.isprintable()


def verify(evidence):
    hardware = {"hardware": factory().policy, "simulated": factory().roots}
    service = Service(1, "https://relay.test", ("n",), TRUST, **hardware)
    appraisal = verifier.appraise(evidence, NONCE, service, NOW, passed, Trust(simulated=True))
    node = verifier.admit("n", appraisal, appraisal.head, service, NOW, passed)
    node.seal("GET", "/", (), b"")
    return appraisal


def parcels():
    return [parcel.pack(each) for each in (good("tdx"), good("snp"), good("snp", True))]


@target.parser(lambda: map(zlib.decompress, parcels()))
def evidence(data):
    assert verify(parcel.unpack(zlib.compress(data, 0), {})[0]).key == KEY


@target.parser(parcels)
def compressed_evidence(data):
    whole, parts = parcel.unpack(data, {})
    assert parcel.unpack(parcel.pack(whole, brief=True), parts)[0] == whole


@target.parser(lambda: [NONCE, NONCE + b"\2\0", NONCE + b"\2\1"])
def challenge_content(data):
    head = bhttp.RequestHead("POST", "https", "", "/challenge", ())
    nonce, brief = challenge.read(head, data)
    assert data == nonce + bytes([2, brief])


@target.parser(lambda: [good("snp").statement, good("snp", True).statement])
def quoted_statement(data):
    gpu = b'"far"' in data
    verify(replace(good("snp", gpu), **vouching_for("snp", data)))


@target.parser(lambda: [manifest("tdx").encode()[0], manifest("snp").encode()[0]])
def logged_manifest(data):
    platform = "tdx" if b'"tdx"' in data else "snp"
    appraisal = verify(replace(good(platform), log=logged(data, good(platform).log.roster)))
    if keys := appraisal.head.manifest.tokens:
        token_keys.check_succession(keys, keys, NOW)


@target.parser(lambda: [good("snp").log.roster])
def logged_roster(data):
    entry = good("snp").log.manifest.replace(
        digest(good("snp").log.roster).encode(), digest(data).encode()
    )
    verify(replace(good("snp"), log=logged(entry, data)))


@target.parser(lambda: [manifest("snp").encode()[0], first_version_entry()])
def entry_of_any_version(data):
    entry = entries.read(data)
    assert entries.read(to_json(entry)) == entry
    if isinstance(entry, entries.EntryV1):
        assert entries.read(entry.manifest().encode()[0]).tokens == entry.tokens


def first_version_entry():
    bundle = ROOT / "tests/stored/10234b1/publisher/log/tile/entries/000.p/5"
    return tiles.entries(bundle.read_bytes())[-1]


@target.parser(
    lambda: [
        b'Fleet\r\nName;Hardware ID;models;backends\r\na;%b;"x, y";%b\r\n' % (b"a" * 32, b"B" * 16)
    ]
)
def fleet_csv(data):
    nodes = tuple(fleet_file.nodes_in(data, "fleet.csv"))
    roster = Manifest(2, nodes=nodes).encode()[1]
    assert read_roster(roster, digest(roster)) == nodes
