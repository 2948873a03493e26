"""What a gateway fetches: the vendors' documents, and the lists of a model's weights."""

import json
import os
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import PurePosixPath
from urllib.parse import quote, urlsplit

from fuzz.harness import Target, join, loop, split
from fuzz.simulated import factory, vm
from support.compose import FILES
from support.evidence import NOW, REPORT_DATA
from underseal_core.attestation import snp, tdx
from underseal_core.schema import digest
from underseal_gateway.commands import weights
from underseal_net.fetch import Fetched, Fetcher
from underseal_net.remote.vendors import amd, intel, nvidia
from underseal_net.remote.vendors.cache import Cache
from underseal_net.remote.vendors.http import Throttled, Vendor

target = Target()

BASE = "https://vendor.test"


@cache
def evidence():
    document = factory().gpu_document(REPORT_DATA[32:])
    return tdx.parse(vm("tdx").quote(REPORT_DATA)), vm("snp").quote(REPORT_DATA), document


@cache
def honest():
    """For each vendor, the body and the issuer chain of its answers, by how their paths end."""
    _, report, document = evidence()
    stapled, collateral = factory().staple(report, NOW), factory().intel.collateral(NOW)

    def chain(part):
        return quote(collateral[f"{part}_issuer_chain"]).encode()

    def signed(key, part):
        body = f'{{"{key}":{collateral[part]},"signature":"{collateral[f"{part}_signature"]}"}}'
        return body.encode(), chain(part)

    return {
        "intel": {
            b"tcb": signed("tcbInfo", "tcb_info"),
            b"identity": signed("enclaveIdentity", "qe_identity"),
            b"pckcrl": (bytes.fromhex(collateral["pck_crl"]), chain("pck_crl")),
            b"IntelSGXRootCA.der": (bytes.fromhex(collateral["root_ca_crl"]), b""),
        },
        "amd": {
            b"cert_chain": (factory().amd.ask.chain, b""),
            b"crl": (stapled.crl, b""),
            vm("snp").hardware_id.encode(): (stapled.vcek, b""),
        },
        "nvidia": {
            b"gpu": (factory().nras(document, NOW), b""),
            b"jwks.json": (factory().jwks(NOW), b""),
        },
    }


class Answers(Fetcher):
    failures = ()

    def __init__(self, answers, status):
        self.answers, self.status = answers, status

    @asynccontextmanager
    async def _open(self, method, url, headers, body):
        body, value = self.answers[urlsplit(url).path.rpartition("/")[2].encode()]
        signers = ("tcb-info", "sgx-enclave-identity", "sgx-pck-crl")
        names = ["retry-after", *(f"{signer}-issuer-chain" for signer in signers)]
        pieces = [b"", body]

        async def read():
            return pieces.pop()

        yield Fetched(self.status, dict.fromkeys(names, value.decode("latin-1")), None), read

    async def aclose(self):
        pass


def fetch(name, data, ask, status=200):
    """The input takes the place of one of the vendor's answers."""
    path, *answer = split(data, 3)
    client = Answers(honest()[name] | {path: answer}, status)
    loop().run_until_complete(ask(Vendor(name, client, lambda: NOW), Cache(lambda: NOW)))


def seeds(name):
    return lambda: [join(path, *answer) for path, answer in honest()[name].items()]


def collateral(vendor, held):
    return intel.IntelPcs(vendor, BASE, BASE, held).collateral(evidence()[0])


@target.parser(seeds("intel"))
def pcs(data):
    fetch("intel", data, collateral)


@target.parser(seeds("amd"))
def kds(data):
    report = evidence()[1]
    fetch("amd", data, lambda v, held: amd.AmdKds(v, BASE, held).staple(report, snp.parse(report)))


@target.parser(seeds("nvidia"))
def nras(data):
    fetch("nvidia", data, lambda v, held: nvidia.NvidiaNras(v, BASE, held).token(evidence()[2]))


@target.parser(lambda: [b"120", b"Fri, 31 Dec 2027 23:59:59 GMT"])
def retry_after(data):
    with suppress(Throttled):
        fetch("intel", join(b"tcb", b"", data), collateral, 429)


def require_inside(*paths):
    for path in map(PurePosixPath, paths):
        assert not path.is_absolute()
        assert ".." not in path.parts


@target.parser(lambda: [FILES.encode()])
def listing(data):
    require_inside(*(file.path for file in weights._listed(BASE, os.fsdecode(data), digest(data))))


def manifests():
    blob = {"digest": f"sha256:{digest(b'blob')}", "size": 4}
    yield join(b"library/smol:135m", json.dumps({"config": blob, "layers": [blob]}).encode())


@target.parser(manifests)
def ollama_manifest(data):
    name, manifest = split(data, 2)
    require_inside(weights._manifest_path(os.fsdecode(name)))
    require_inside(*(file.path for file in weights._blobs(f"{BASE}/manifests/tag", manifest)))
