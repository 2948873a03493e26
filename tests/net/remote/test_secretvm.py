import asyncio
from contextlib import aclosing

import pytest

from support.backends import COMPOSE, machine
from support.backends import rig as rig
from support.data import data_bytes
from underseal_core.errors import FormatError, NetworkError, TooLarge, VerificationError
from underseal_net.httpx_fetcher import HttpxFetcher
from underseal_net.remote import secretvm
from underseal_net.remote.secretvm import AttestServer, NotBound, Origin
from underseal_net.upstream.fetcher import PoolFetcher


@pytest.fixture(params=[HttpxFetcher, PoolFetcher])
def reach(request, rig):
    async def origin(url):
        fetcher = request.param(secretvm.tls_context())
        return Origin(url, await rig.stack.enter_async_context(aclosing(fetcher)))

    return origin


@pytest.mark.parametrize(("platform", "binding"), [("tdx", "spki"), ("snp", "certificate")])
async def test_it_fetches_every_document(rig, reach, platform, binding, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{rig.dead_port()}")
    vm = await rig.boot(machine(platform, app_id=b"a" * 20), binding=binding, html_compose=True)
    server = await AttestServer.connect(await reach(vm.attest_url))
    assert (server.quote, server.binding) == (vm.quote, binding)
    assert server.cpu.certificate == vm.certificate
    assert await server.gpu() == vm.documents["/gpu"]
    assert await server.compose_candidates() == (vm.documents["/docker-compose"], COMPOSE)
    assert await server.app_id() == b"a" * 20


async def test_absent_and_malformed_documents(rig, reach):
    vm = await rig.boot(gpu=False)
    server = await AttestServer.connect(await reach(vm.attest_url))
    with pytest.raises(VerificationError, match="no GPU"):
        await server.gpu()
    for plain in (None, b"{}", b'{"dstack_app_id": "", "more": 1}', b'{"dstack_app_id": null}'):
        vm.documents["/info"] = plain
        assert await server.app_id() == b""
    for malformed in (b"", b"[]", b'{"dstack_app_id": "abc"}', b'{"dstack_app_id": "\xff"}'):
        vm.documents["/info"] = malformed
        assert await server.app_id() == b""
    vm.documents["/info"] = bytes(secretvm.MAX_DOCUMENT + 1)
    assert await server.app_id() == b""
    for spelling in (b"%b", b"0x%b", b" 0X%b\\n"):
        vm.documents["/info"] = b'{"dstack_app_id": "%b"}' % (spelling % (b"aB" * 20))
        assert await server.app_id() == b"\xab" * 20
    for status in (401, 404, 500):
        vm.statuses["/info"] = status
        assert await server.app_id() == b""
    vm.documents["/gpu"] = bytes(secretvm.MAX_DOCUMENT + 1)
    with pytest.raises(TooLarge):
        await server.gpu()


async def test_a_relayed_quote_is_not_bound(rig, reach):
    await rig.boot()
    interceptor = await rig.interceptor()
    with pytest.raises(NotBound):
        await AttestServer.connect(await reach(f"https://127.0.0.1:{interceptor.port}"))


async def test_later_documents_must_come_from_the_bound_key(rig, reach):
    vm = await rig.boot()
    wire, interceptor = await rig.wire(vm.attest_port), await rig.interceptor()
    server = await AttestServer.connect(await reach(f"https://127.0.0.1:{wire.port}"))
    wire.turn(interceptor.port)
    with pytest.raises((NotBound, NetworkError)):  # It may still take the connection that was cut.
        await server.gpu()
    for fetch in (server.gpu, server.compose_candidates, server.app_id):
        with pytest.raises(NotBound):
            await fetch()


async def test_a_closed_or_silent_server_is_a_network_error(rig, reach, monkeypatch):
    with pytest.raises(NetworkError):
        await AttestServer.connect(await reach(f"https://127.0.0.1:{rig.dead_port()}"))
    vm = await rig.boot()
    vm.gates["/cpu"] = asyncio.Event()
    monkeypatch.setattr(secretvm, "TIMEOUT", 0.05)
    with pytest.raises(NetworkError):
        await AttestServer.connect(await reach(vm.attest_url))


@pytest.mark.parametrize("certificate", [None, b"", b"not DER"])
def test_without_a_certificate_nothing_is_bound(certificate):
    with pytest.raises(NotBound):
        secretvm.binding_of(bytes(64), certificate)


@pytest.mark.parametrize("document", [b"", b"0", b"00", b"\xff", b"!" * 1580, b"A" * 1580])
def test_other_text_is_no_quote(document):
    with pytest.raises(FormatError):
        secretvm.decode_quote(document)


def test_real_documents_decode():
    _, report_data = secretvm.decode_quote(data_bytes("attestation/secretvm/tdx_gpu_quote.hex"))
    assert report_data.hex().startswith("7e3faaf35ce0d013")
    assert report_data[32:].hex().startswith("a768bb3a38c48d36")
    raw, _ = secretvm.decode_quote(data_bytes("attestation/secretvm/sev_small_report.b64"))
    assert len(raw) == 1184
