from contextlib import AsyncExitStack

import pytest
from typer.testing import CliRunner

from support.backends import WatchedVm
from support.evidence import COMPOSE, factory
from underseal._cli.inspect import live
from underseal._cli.inspect.command import inspect
from underseal._cli.inspect.expected import Expected
from underseal_net import server
from underseal_net.process.command import new_app
from underseal_net.remote.vendors import VendorUrls
from underseal_sandbox.hardware import Vm, image
from underseal_sandbox.hardware.vendors import handler

IMAGES = tuple(image(platform, dev=dev) for platform in ("tdx", "snp") for dev in (False, True))
WANTED = Expected(COMPOSE, IMAGES)


class Rig:
    def __init__(self, stack, urls):
        self.stack, self.urls = stack, urls

    async def boot(self, platform="tdx", machine=None, **options):
        vm = Vm(factory(), platform, "a", COMPOSE, **machine or {})
        host = WatchedVm(vm, factory(), model_url=None, **options)
        return await self.stack.enter_async_context(host.running(None, "127.0.0.1:0"))

    async def attest(self, host, wanted=WANTED):
        found = await live.attest(host.attest_url, wanted, self.urls, factory().roots)
        return found, {check.name: check.ok for check in found.checks}


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack:
        vendors = await stack.enter_async_context(server.serve(handler(factory()), "127.0.0.1:0"))
        yield Rig(stack, VendorUrls.under(vendors.url))


async def test_tdx_with_an_app_id_and_a_gpu(rig):
    host = await rig.boot(machine={"app_id": b"a" * 20})
    found, marks = await rig.attest(host)
    assert found.exit_status == 0
    assert marks == {"hardware": True, "workload": True, "gpu": True, "tls": True}
    assert (found.claims["hardware_id"], found.claims["app_id"]) == (host.vm.hardware_id, "61" * 20)


async def test_an_older_snp_machine_with_the_compose_file_it_serves(rig):
    host = await rig.boot("snp", gpu=False, binding="certificate", html_compose=True)
    found, marks = await rig.attest(host, Expected(None, IMAGES))
    assert (found.exit_status, found.workload) == (0, "authentic_match")
    assert {name for name, ok in marks.items() if not ok} == {"patch-level", "approval", "gpu"}
    found, marks = await rig.attest(host, Expected())
    assert (found.exit_status, marks["workload"]) == (0, None)


@pytest.mark.parametrize(
    ("options", "wanted", "failed"),
    [
        ({"machine": {"debug": True}}, WANTED, "hardware"),
        ({"machine": {"image": image("tdx", dev=True)}}, WANTED, "workload"),
        ({}, Expected(b"other", IMAGES), "workload"),
        ({"good_gpu": False}, WANTED, "gpu"),
    ],
)
async def test_faults(rig, options, wanted, failed):
    found, marks = await rig.attest(await rig.boot(**options), wanted)
    assert found.exit_status == 1
    assert [name for name, ok in marks.items() if ok is False] == [failed]


async def test_documents_of_another_machine(rig):
    host, other = await rig.boot(), await rig.boot()
    for document in (other.documents["/gpu"], None):
        host.documents["/gpu"] = document
        found, marks = await rig.attest(host)
        assert (found.exit_status, marks["gpu"]) == (1, False)
    host.documents = other.documents
    found, marks = await rig.attest(host)
    assert (found.exit_status, marks) == (1, {"tls": False})


@pytest.mark.parametrize(
    ("path", "document", "check", "words"),
    [("/docker-compose", None, "workload", "/docker-compose"), ("/gpu", b"{", "gpu", "malformed")],
)
async def test_a_document_that_does_not_come_is_never_passed_over(
    rig, path, document, check, words
):
    host = await rig.boot()
    host.documents[path] = document
    found, marks = await rig.attest(host, Expected(None, IMAGES))
    assert (found.exit_status, marks["hardware"], marks[check]) == (2, True, None)
    assert words in found.missing[0]


async def test_a_vendor_that_is_down_gives_no_pass_and_hides_no_failure(rig, port):
    host, up, down = await rig.boot(), rig.urls.pcs, f"http://127.0.0.1:{port}"
    rig.urls = VendorUrls(up, up, up, down)
    found, marks = await rig.attest(host)
    assert (found.exit_status, marks["workload"], marks["gpu"]) == (2, True, None)
    assert "NRAS" in found.missing[0]
    found, marks = await rig.attest(host, Expected(b"other", IMAGES))
    assert (found.exit_status, marks["workload"]) == (1, False)
    rig.urls = VendorUrls.under(down)
    found, marks = await rig.attest(host)
    assert (found.exit_status, marks) == (2, {"hardware": None})


async def test_without_a_port_each_usual_one_is_tried(rig, port):
    ports = (port, (await rig.boot()).attest_port)
    found = await live.attest("https://127.0.0.1/v1", WANTED, rig.urls, factory().roots, ports)
    assert found.exit_status == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("https://127.0.0.1:{}", "did not deliver /cpu"),
        ("http://127.0.0.1:{}", "must start with https://"),
        ("https://me@127.0.0.1:{}", "user name"),
        ("https://127.0.0.1:{} --at 2026-07-01T00:00:00Z", "only for saved evidence"),
    ],
)
def test_addresses_that_give_no_verdict(port, arguments, words):
    app = new_app("")
    app.command()(inspect)
    result = CliRunner().invoke(app, arguments.format(port), catch_exceptions=False)
    assert result.exit_code == 2
    assert words in result.stderr
