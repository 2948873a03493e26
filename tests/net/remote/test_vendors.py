import asyncio
import gzip
import json
import ssl
from contextlib import aclosing
from email.utils import formatdate
from functools import partial

import pytest
import trustme
from aiohttp import web
from yarl import URL

from support.data import data_bytes, data_json
from support.mock_vendors import factory, mock_vendors
from underseal_core.attestation import nvidia, quote, snp
from underseal_core.attestation.types import Policy
from underseal_core.errors import ConfigError, FormatError, NetworkError, VerificationError
from underseal_net import server
from underseal_net.fetch import public_roots
from underseal_net.httpx_fetcher import HttpxFetcher
from underseal_net.remote.vendors import Throttled, Vendors, VendorUrls, http
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_sandbox.hardware import Factory, Vm, amd
from underseal_sandbox.hardware.intel import FMSPC
from underseal_sandbox.hardware.vendors import handler

DAY = 86400
JULY_2026 = 1782864000
NONCE = bytes(range(32))


@pytest.fixture
async def mock():
    async with mock_vendors() as running:
        yield running


def raw_quote(platform, product="Genoa"):
    return Vm(factory(product), platform, "chip", b"compose").quote(bytes(64))


class Subject:
    """One of the three things that a gateway staples."""

    def __init__(self, mock, kind):
        self.mock, self.kind = mock, kind
        if kind == "gpu":
            self.get = partial(mock.client.gpu_token, factory().gpu_document(NONCE))
        else:
            self.get = partial(mock.client.staple, raw_quote(kind))
        self.due = 1800 if kind == "gpu" else DAY

    def expiry(self, evidence):
        roots, now = factory().roots, self.mock.now
        if self.kind == "gpu":
            return nvidia.verify(evidence, NONCE, roots, now).expires
        return quote.verify(evidence, factory().policy, roots, now).expires

    async def renewed(self):
        await self.get()
        await self.mock.settle()
        return await self.get()


@pytest.fixture(params=["tdx", "snp", "gpu"])
def subject(mock, request):
    return Subject(mock, request.param)


def always(**response):
    async def answer(_):
        return web.Response(**response)

    return answer


async def test_intels_recorded_answers_make_collateral_that_verifies_a_real_quote(mock):
    recorded = data_json("attestation/tdx/pcs_2026-06-29/headers.json")
    files = {URL(entry["url"]).path_qs: name for name, entry in recorded.items()}

    async def pcs(request):
        name = files[request.path_qs]
        body = data_bytes(f"attestation/tdx/pcs_2026-06-29/{name}")
        return web.Response(body=body, headers=recorded[name]["headers"])

    mock.answer, mock.now = pcs, JULY_2026
    stapled = await mock.client.staple(data_bytes("attestation/tdx/quote_v4_uptodate.bin"))
    expected = data_json("attestation/tdx/collateral_b0c06f_2026-06-29.json")
    assert json.loads(stapled.collateral) == expected
    assert "UpToDate" in quote.verify(stapled, Policy(), None, JULY_2026).summary
    real = VendorUrls()
    assert {str(URL(e["url"]).origin()) for e in recorded.values()} == {
        real.pcs,
        real.intel_certificates,
    }


@pytest.mark.parametrize(
    ("report", "product", "vcek", "levels"),
    [
        ("genoa_a", "Genoa", "genoa_vcek", "blSPL=10&teeSPL=0&snpSPL=23&ucodeSPL=84"),
        ("milan_a", "Milan", "milan_a_vcek", "blSPL=2&teeSPL=0&snpSPL=5&ucodeSPL=68"),
    ],
)
async def test_amds_real_certificates_are_taken_and_a_list_that_amd_did_not_sign_is_not(
    mock, report, product, vcek, levels
):
    raw, base = data_bytes(f"attestation/snp/{report}_report.bin"), f"/vcek/v1/{product}"
    kds = {
        f"{base}/cert_chain": data_bytes(f"attestation/snp/ask_ark_{product.lower()}.pem"),
        f"{base}/{raw[0x1A0:0x1E0].hex()}?{levels}": data_bytes(f"attestation/snp/{vcek}.der"),
        f"{base}/crl": factory().amd.crl(JULY_2026),
    }
    mock.answer, mock.now = lambda request: always(body=kds[request.path_qs])(request), JULY_2026
    with pytest.raises(NetworkError, match=r"revocation list.*badly signed"):
        await mock.client.staple(raw)
    assert mock.seen == list(kds)


async def test_nvidias_recorded_answers_make_a_token_that_verifies(mock):
    document = data_json("attestation/nvidia/nras_pass_8gpu_request.json")
    posted = []

    async def nras(request):
        if request.method == "GET":
            return web.Response(body=data_bytes("attestation/nvidia/jwks_2026-06-29.json"))
        posted.append((request.content_type, await request.json()))
        return web.Response(body=data_bytes("attestation/nvidia/nras_pass_8gpu_response.json"))

    mock.answer, mock.now = nras, JULY_2026 - 2 * DAY + 3 * 3600
    token = await mock.client.gpu_token(json.dumps(document).encode())
    assert nvidia.verify(token, bytes.fromhex(document["nonce"]), None, mock.now).count == 8
    assert mock.seen == ["/v4/attest/gpu", "/.well-known/jwks.json"]
    assert posted == [("application/json", document | {"claims_version": "3.0"})]


@pytest.mark.parametrize("product", ["Milan", "Turin"])
async def test_other_products(product):
    async with mock_vendors(product) as mock:
        stapled = await mock.client.staple(raw_quote("snp", product))
    made = factory(product)
    assert product in quote.verify(stapled, made.policy, made.roots, mock.now).summary


async def test_the_product_of_a_version_2_report_is_found_once(mock):
    vm = Vm(factory(), "snp", "chip", b"compose")
    raw = amd.signed_report(vm.key, b"\2" + vm.quote(bytes(64))[1:0x2A0])
    stapled = await mock.client.staple(raw)
    assert "Genoa" in snp.verify(stapled, factory().policy, factory().roots, mock.now).summary
    mock.seen.clear()
    mock.now += 3600
    assert (await mock.client.staple(raw), mock.seen) == (stapled, [])


async def test_callers_share_one_fetch_that_outlives_any_of_them(mock, subject):
    callers = [asyncio.create_task(subject.get()) for _ in range(50)]
    await asyncio.sleep(0)
    callers[0].cancel()
    first, *others = await asyncio.gather(*callers[1:])
    mock.now += subject.due - 1
    assert others == [first] * 48
    assert await subject.renewed() == first
    assert len(mock.seen) == len(set(mock.seen))


async def test_renewal_comes_early_and_nobody_waits_for_it(mock, subject):
    first, release = await subject.get(), asyncio.Event()
    expiry = subject.expiry(first)

    async def slow(request):
        await release.wait()
        return await mock.honest(request)

    mock.answer = slow
    mock.now += subject.due
    assert [await subject.get() for _ in range(3)] == [first] * 3
    release.set()
    assert subject.expiry(await subject.renewed()) > expiry


def changed(mock, change):
    async def answer(request):
        response = await mock.honest(request)
        response.body = change(response.body)
        return response

    return answer


def flip(body):
    at = len(body) - 9  # Inside the signature of a certificate, a CRL or a signed document.
    if body.startswith(b'[["JWT"'):
        at = body.index(b'"]') - 9
    return body[:at] + (b"1" if body[at : at + 1] == b"0" else b"0") + body[at + 1 :]


async def hang_up(request):
    server.abort(request)
    return web.Response()


RUBBISH = {
    "down": lambda _: always(status=500),
    "hangs up": lambda _: hang_up,
    "page": lambda _: always(body=b"<html>Back soon</html>"),
    "cut": lambda mock: changed(mock, lambda body: body[:-20]),
    "badly signed": lambda mock: changed(mock, flip),
    "expired": lambda mock: handler(factory(), lambda: mock.now - 100 * DAY),
    "not yet valid": lambda mock: handler(factory(), lambda: mock.now + 3 * DAY),
}


@pytest.mark.parametrize("fault", RUBBISH)
async def test_what_is_held_is_served_until_it_expires(mock, subject, fault):
    first = await subject.get()
    expiry = subject.expiry(first)
    mock.answer = RUBBISH[fault](mock)
    mock.now = expiry - 1
    assert await subject.renewed() == first
    mock.now = expiry
    with pytest.raises(NetworkError, match="cannot get"):
        await subject.get()
    mock.answer = mock.honest
    mock.now += 5
    assert subject.expiry(await subject.get()) > expiry


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        *(("tdx", path) for path in ("/tcb", "/identity", "/pckcrl", "/IntelSGXRootCA.der")),
        *(("snp", path) for path in ("/cert_chain", "blSPL", "/crl")),
        *(("gpu", path) for path in ("/gpu", "/jwks.json")),
    ],
)
async def test_one_document_under_another_root_spoils_the_set(mock, kind, path):
    stranger = handler(Factory.generate() if kind == "snp" else factory("Milan"), lambda: mock.now)
    mock.answer = lambda r: (stranger if path in r.path_qs else mock.honest)(r)
    with pytest.raises(NetworkError, match="badly signed"):
        await Subject(mock, kind).get()


@pytest.mark.parametrize("path", ["/tcb", "/identity"])
async def test_each_of_intels_signatures_is_checked(mock, path):
    mock.answer = lambda r: (changed(mock, flip) if path in r.path else mock.honest)(r)
    with pytest.raises(NetworkError, match="badly signed"):
        await Subject(mock, "tdx").get()


async def test_a_genuine_answer_to_another_question_is_rubbish(mock):
    other = factory().nras(factory().gpu_document(bytes(32)), mock.now)
    mock.answer = changed(mock, lambda body: other if body.startswith(b"[") else body)
    with pytest.raises(NetworkError, match="GPU token"):
        await Subject(mock, "gpu").get()

    vcek = Vm(factory(), "snp", "another chip", b"").key.der
    mock.answer = lambda r: (always(body=vcek) if r.query else mock.honest)(r)
    with pytest.raises(NetworkError, match="the VCEK"):
        await Subject(mock, "snp").get()

    mock.answer = lambda r: mock.honest(r.clone(rel_url=r.rel_url.update_query(fmspc=FMSPC)))
    with pytest.raises(NetworkError, match="Intel's collateral"):
        await mock.client.staple(data_bytes("attestation/tdx/quote_v4_gcp_padded.bin"))


async def test_amds_chain_for_another_product_is_rubbish(mock):
    mock.answer = always(body=factory("Milan").amd.ask.chain)
    with pytest.raises(NetworkError, match="AMD's certificates"):
        await Subject(mock, "snp").get()


async def test_a_gpu_key_that_its_intermediate_did_not_issue_is_rubbish(mock):
    ours, theirs = (json.loads(f.jwks(mock.now)) for f in (factory(), factory("Milan")))
    for key in ours["keys"]:
        key["x5c"][1] = theirs["keys"][0]["x5c"][1]
    mock.answer = lambda r: (always(text=json.dumps(ours)) if "jwks" in r.path else mock.honest)(r)
    with pytest.raises(NetworkError, match="badly signed"):
        await Subject(mock, "gpu").get()


async def test_the_cache_is_bounded_and_keeps_what_is_in_use(mock, monkeypatch):
    monkeypatch.setattr("underseal_net.remote.vendors.cache._MAX_ENTRIES", 2)
    used, old, new = (factory().gpu_document(bytes([n]) * 32) for n in range(3))
    fetches = []
    for document in (used, old, used, new, used, old):
        await mock.client.gpu_token(document)
        fetches.append(mock.seen.count("/v4/attest/gpu"))
    assert fetches == [1, 2, 2, 3, 3, 4]


async def test_a_revocation_is_passed_on(mock):
    subject = Subject(mock, "snp")
    await subject.get()
    mock.now += DAY
    mock.answer = always(body=factory().amd.crl(mock.now, revoked=True))
    with pytest.raises(VerificationError, match="revoked"):
        subject.expiry(await subject.renewed())
    # A stale mirror does not take it back.
    mock.answer = always(body=factory().amd.crl(mock.now - DAY))
    mock.now += DAY
    with pytest.raises(VerificationError, match="revoked"):
        subject.expiry(await subject.renewed())
    assert sum("blSPL" in path for path in mock.seen) == 1


async def test_a_negative_verdict_is_passed_on_and_soon_asked_for_again(mock):
    document = factory().gpu_document(NONCE, good=False)
    with pytest.raises(VerificationError, match="negative"):
        nvidia.verify(await mock.client.gpu_token(document), NONCE, factory().roots, mock.now)
    mock.now += 60
    await mock.client.gpu_token(document)
    await mock.settle()
    assert mock.seen.count("/v4/attest/gpu") == 2


@pytest.mark.parametrize(
    ("status", "retry_after", "seconds"),
    [
        (429, "300", 300),
        (429, "date", 200),
        (429, "", 10),
        (429, "soon", 10),
        (429, "0", 1),
        (429, "9" * 400, 3600),
        (503, "30", 30),
    ],
    ids=lambda value: str(value)[:9],
)
async def test_a_vendor_that_asks_for_quiet_gets_it(mock, status, retry_after, seconds):
    retry_after = retry_after.replace("date", formatdate(mock.now + 200, usegmt=True))
    mock.answer = always(status=status, headers={"Retry-After": retry_after})
    subject = Subject(mock, "gpu")
    with pytest.raises(Throttled) as caught:
        await subject.get()
    assert caught.value.seconds == seconds
    mock.answer = mock.honest
    mock.now += seconds - 1
    for get in (subject.get, partial(mock.client.gpu_token, factory().gpu_document(bytes(32)))):
        with pytest.raises(Throttled):
            await get()
    assert len(mock.seen) == 1
    assert await Subject(mock, "snp").get()  # Another vendor.
    mock.now += 1
    assert subject.expiry(await subject.get())


async def test_failures_are_retried_ever_more_slowly(mock):
    mock.answer, subject, start, tries = always(status=500), Subject(mock, "tdx"), mock.now, []
    for second in range(400):
        mock.now, before = start + second, len(mock.seen)
        with pytest.raises(NetworkError, match="Intel's PCS answered with status 500"):
            await subject.get()
        tries += [second] * (len(mock.seen) - before)
    assert tries == [0, 1, 3, 7, 15, 31, 63, 127, 247, 367]


async def test_answers_are_bounded_and_redirects_are_not_followed(mock, monkeypatch):
    async def endless(request, piece):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(piece)
            await asyncio.sleep(0.001)

    compressed = {"body": gzip.compress(bytes(8 << 20)), "headers": {"Content-Encoding": "gzip"}}
    subject = Subject(mock, "snp")
    for answer, timeout, why in (
        (partial(endless, piece=bytes(1 << 20)), 60, "more than 4,194,304 bytes"),
        (always(**compressed), 60, "malformed"),
        (always(status=302, headers={"Location": "/elsewhere"}), 60, "status 302"),
        (partial(endless, piece=b" "), 0.1, "TimeoutError"),
    ):
        monkeypatch.setattr(http, "_TIMEOUT", timeout)
        mock.answer = answer
        mock.now += 200
        with pytest.raises(NetworkError, match=why):
            await subject.get()
    assert "/elsewhere" not in mock.seen


@pytest.mark.parametrize("form", [PoolFetcher, HttpxFetcher])
async def test_the_environment_names_no_proxy_and_no_trust_store(mock, form, tmp_path, monkeypatch):
    authority, trust = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(trust)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with (
        server.serve(mock.honest, "127.0.0.1:0", tls, drain_time=0) as vendor,
        server.serve(mock.handle, "127.0.0.1:0", drain_time=0) as proxy,
    ):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("https_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        public_roots.cache_clear()
        async with aclosing(Vendors(form(trust), VendorUrls.under(vendor.url))) as vendors:
            assert await vendors.staple(raw_quote("tdx"))
        async with aclosing(Vendors(form(), VendorUrls.under(vendor.url))) as vendors:
            with pytest.raises(NetworkError, match="did not answer"):
                await vendors.staple(raw_quote("tdx"))
    assert not mock.seen


async def test_bad_input_reaches_no_vendor(mock):
    for raw in (b"", bytes(1184), raw_quote("tdx")[:700]):
        with pytest.raises(FormatError):
            await mock.client.staple(raw)
    with pytest.raises(FormatError):
        await mock.client.gpu_token(b"{}")
    with pytest.raises(ConfigError, match="https"):
        VendorUrls.under("http://vendor.example")
    assert not mock.seen
