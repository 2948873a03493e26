import json
from contextlib import aclosing

import httpx
import pytest

from support.evidence import COMPOSE, NOW, REPORT_DATA, factory
from underseal_core.attestation import nvidia, quote
from underseal_core.errors import FormatError, VerificationError
from underseal_core.schema import digest
from underseal_core.workload.secretvm import matching
from underseal_core.workload.secretvm.images import describe
from underseal_net import server
from underseal_net.remote.vendors import Vendors, VendorUrls
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_sandbox.hardware import Factory, Vm, image
from underseal_sandbox.hardware.vendors import handler

NONCE = REPORT_DATA[32:]
platforms = pytest.mark.parametrize("platform", ["tdx", "snp"])


def verify(stapled, now=NOW):
    return quote.verify(stapled, factory().policy, factory().roots, now)


@platforms
def test_another_process_is_the_same_hardware(platform):
    loaded = Factory.from_bytes(factory().to_bytes())
    assert (loaded.roots, loaded.policy) == (factory().roots, factory().policy)
    vm = Vm(loaded, platform, "a", COMPOSE, image=image(platform, gpu=True))
    machine = verify(factory().staple(vm.quote(REPORT_DATA), NOW))
    assert machine.hardware_id == vm.hardware_id == Vm(factory(), platform, "a", b"").hardware_id
    assert machine.hardware_id != Vm(factory(), platform, "b", COMPOSE).hardware_id
    images = [image(platform), image(platform, gpu=True)]
    assert matching.match(machine, images, digest(COMPOSE)).image == images[1]
    assert "simulated" in describe(images[1])


def test_a_damaged_key_file():
    with pytest.raises(FormatError):
        Factory.from_bytes(factory().to_bytes()[:-1])


@platforms
@pytest.mark.parametrize(
    ("fault", "reason"), [("debug", "(?i)debug"), ("outdated", "OutOfDate|below the floor")]
)
def test_faulty_machines(platform, fault, reason):
    vm = Vm(factory(), platform, "a", COMPOSE, **{fault: True})
    with pytest.raises(VerificationError, match=reason):
        verify(factory().staple(vm.quote(REPORT_DATA), NOW))


@platforms
def test_collateral_lasts_its_lifetime(platform):
    raw = Vm(factory(), platform, "a", COMPOSE).quote(REPORT_DATA)
    stapled = factory().staple(raw, NOW, lifetime=50)
    assert verify(stapled).expires == NOW + 50
    with pytest.raises(VerificationError, match=r"(?i)expired"):
        verify(stapled, NOW + 51)


@pytest.mark.parametrize("version", ["2.0", "3.0"])
def test_gpus(version):
    def verdict(document, now=NOW - 1):  # Signed before midnight, with the keys listed after it.
        response = factory().nras(document, now, claims_version=version)
        token = nvidia.token_from(response, factory().jwks(NOW))
        return nvidia.verify(token, NONCE, factory().roots, NOW)

    assert verdict(factory().gpu_document(NONCE, count=3)).count == 3
    with pytest.raises(VerificationError, match="measres is fail"):
        verdict(factory().gpu_document(NONCE, good=False))
    with pytest.raises(VerificationError, match="INVALID_EVIDENCE"):
        verdict(factory("Turin").gpu_document(NONCE))


@pytest.mark.parametrize(
    ("platform", "product"), [("tdx", "Genoa"), ("snp", "Genoa"), ("snp", "Turin")]
)
async def test_the_vendors_serve_what_verifies(platform, product):
    made = factory(product)
    vm = Vm(made, platform, "a", COMPOSE)
    async with (
        server.serve(handler(made, lambda: NOW), "127.0.0.1:0") as running,
        aclosing(
            Vendors(PoolFetcher(), VendorUrls.under(running.url), clock=lambda: NOW)
        ) as vendors,
    ):
        stapled = await vendors.staple(vm.quote(REPORT_DATA))
        token = await vendors.gpu_token(made.gpu_document(NONCE))
    assert quote.verify(stapled, made.policy, made.roots, NOW).hardware_id == vm.hardware_id
    assert nvidia.verify(token, NONCE, made.roots, NOW).count == 1


async def test_the_vendors_refuse_wrong_requests():
    async with (
        server.serve(handler(factory()), "127.0.0.1:0") as running,
        httpx.AsyncClient(base_url=running.url, trust_env=False) as client,
    ):
        for path, status in {
            "/tdx/certification/v4/tcb?fmspc=b0c06f000000": 404,
            "/tdx/certification/v4/tcb": 400,
            "/vcek/v1/Milan/cert_chain": 404,
            f"/vcek/v1/Genoa/{'0' * 128}?blSPL=1": 400,
        }.items():
            assert (await client.get(path)).status_code == status
        document = json.loads(factory().gpu_document(NONCE))
        for body in ({}, document | {"claims_version": "1.0"}):
            assert (await client.post("/v4/attest/gpu", json=body)).status_code == 400
