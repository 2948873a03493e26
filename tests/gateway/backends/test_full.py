"""Full attestation, model identity and the public status."""

from datetime import datetime
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from support.backends import WEIGHTS, expected, factory, machine, refused, until
from support.backends import rig as rig
from underseal_core.schema import digest
from underseal_core.verify import backend
from underseal_gateway.backends.failure import Failure
from underseal_gateway.backends.remote import machine as remote
from underseal_gateway.backends.remote import status
from underseal_sandbox.hardware import Factory, Vm

NRAS = "/v4/attest/gpu"


async def assert_fails(rig, failure, *models, **options):
    backends = await rig.start(*models, api_key="key", **options)
    [entry] = backends.status()
    assert (entry["status"], entry["error"]) == ("failed", failure.value)
    assert "verifiedAt" not in entry
    assert (backends.models(), backends.evidence(), rig.changes) == ((), {}, 0)
    await refused(backends.verified("m"), failure)
    assert rig.prompts == []
    return entry


@pytest.mark.parametrize(
    ("vm", "options", "tee"),
    [
        ({}, {}, "TDX"),
        ({"app_id": b"a" * 20}, {"binding": "certificate", "html_compose": True}, "TDX"),
        ({"platform": "snp"}, {}, "SEV"),
    ],
)
async def test_a_sound_backend_is_served_and_its_evidence_verifies_offline(rig, vm, options, tee):
    secretvm = await rig.boot(machine(**vm), **options)
    backends = await rig.start(api_key="key")

    assert await rig.ask() == digest(secretvm.quote)
    assert rig.requests == [("/v1/models", "Bearer key"), ("/v1/chat/completions", "Bearer key")]
    assert (backends.models(), rig.changes) == (("m",), 1)
    stapled, wanted = backends.evidence()["m"], rig.remote().backend
    found = backend.verify(stapled, wanted, factory().policy, factory().roots, int(rig.clock()))
    assert (stapled.boot_quote.raw, found.gpus.count) == (secretvm.quote, 1)

    [entry] = backends.status()
    assert 0 <= rig.clock() - datetime.fromisoformat(entry.pop("verifiedAt")).timestamp() < 120
    assert entry == {
        "modelId": "m",
        "status": "verified",
        "attestationUrl": secretvm.attest_url,
        "tlsBindingKind": options.get("binding", "spki"),
        "teeType": tee,
        "workloadStatus": "authentic_match",
        "dockerComposeHash": wanted.compose_sha256,
        "artifactsVersion": "simulated",
        **({"vmTemplateName": "simulated"} if tee == "TDX" else {}),
    }


@pytest.mark.parametrize("platform", ["tdx", "snp"])
@pytest.mark.parametrize("fault", ["debug", "outdated", "forged"])
async def test_bad_hardware_is_refused(rig, platform, fault):
    if fault == "forged":
        await rig.boot(Vm(Factory.generate(), platform, "backend", machine().compose))
    else:
        await rig.boot(machine(platform, **{fault: True}))
    await assert_fails(rig, Failure.HARDWARE)
    assert rig.requests == []  # So the API key stayed here too.


@pytest.mark.parametrize(
    ("vm", "result"),
    [
        ({"compose": b"agrees with itself"}, "authentic_mismatch"),
        ({"platform": "snp", "compose": b"agrees with itself"}, "authentic_mismatch"),
        ({"image": Factory.image("tdx", gpu=True)}, "not_authentic"),
        ({"image": Factory.image("tdx", dev=True)}, "authentic_match"),
    ],
)
async def test_another_workload_is_refused(rig, vm, result):
    await rig.boot(machine(**vm))
    entry = await assert_fails(rig, Failure.WORKLOAD)
    assert entry["workloadStatus"] == result
    assert (rig.requests, rig.vendor_calls[NRAS]) == ([], 0)


@pytest.mark.parametrize(
    ("path", "document", "failure"),
    [
        ("/cpu", None, Failure.UNREACHABLE),
        ("/cpu", b"<html>", Failure.UNREACHABLE),
        ("/cpu", b"00" * (1 << 20), Failure.UNREACHABLE),
        ("/docker-compose", None, Failure.UNREACHABLE),
        ("/docker-compose", b"another file", Failure.WORKLOAD),
        ("/info", b'{"dstack_app_id": "%b"}' % (b"1" * 40), Failure.WORKLOAD),
        ("/gpu", None, Failure.GPU),
        ("/gpu", b"{}", Failure.GPU),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_missing_or_wrong_document_fails(rig, path, document, failure):
    vm = await rig.boot()
    vm.documents[path] = document
    await assert_fails(rig, failure)


async def test_the_gpu_of_another_quote_is_refused_without_asking_nvidia(rig):
    vm = await rig.boot()
    vm.documents["/gpu"] = factory().gpu_document(b"n" * 32)
    await assert_fails(rig, Failure.GPU)
    assert rig.vendor_calls[NRAS] == 0


@pytest.mark.parametrize("required", [True, False])
async def test_a_gpu_that_nvidia_refuses_is_fatal(rig, required):
    await rig.boot(good_gpu=False)
    await assert_fails(rig, Failure.GPU, rig.remote(backend=expected(gpu=required)))


@pytest.mark.parametrize(
    ("prefix", "failure"), [(NRAS, Failure.NO_NRAS), ("/tdx", Failure.NO_COLLATERAL)]
)
async def test_a_silent_vendor_is_fatal(rig, prefix, failure):
    rig.vendor_down = (prefix,)
    await assert_fails(rig, failure)


async def test_no_gpu_is_accepted_only_if_configured(rig):
    vm = await rig.boot(gpu=False)
    vm.documents["/gpu"] = factory().gpu_document(bytes(32))  # Any GPU would sign this.
    await assert_fails(rig, Failure.GPU)

    backends = await rig.start(rig.remote(backend=expected(gpu=False)))
    await rig.ask()
    assert (backends.evidence()["m"].token, rig.vendor_calls[NRAS]) == (None, 0)


@pytest.mark.parametrize("listening", [False, True])
async def test_the_second_port_is_tried_and_then_goes_first(rig, listening):
    vm = await rig.boot()
    stranger = await rig.interceptor(SimpleNamespace(documents={}))
    first = stranger.port if listening else rig.dead_port()
    backends = await rig.start(rig.remote(attest_port=None), ports=(first, vm.attest_port))
    await backends.refresh()
    await rig.ask()
    assert backends.status()[0]["attestationUrl"] == vm.attest_url
    assert stranger.seen.count(b"GET /cpu") == listening


async def test_the_first_port_wins_and_a_configured_port_is_the_only_one(rig):
    vm = await rig.boot()
    other = await rig.interceptor()
    await rig.start(rig.remote(attest_port=None), ports=(vm.attest_port, other.port))
    await rig.ask()
    assert other.seen == b""
    rig.changes, rig.prompts = 0, []
    model = rig.remote(attest_port=rig.dead_port())
    await assert_fails(rig, Failure.UNREACHABLE, model, ports=(vm.attest_port,))


@pytest.mark.parametrize(
    ("server", "listed", "failure"),
    [
        ("vllm", {"m:latest": WEIGHTS}, Failure.NOT_LISTED),
        ("llama.cpp", {}, Failure.NOT_LISTED),
        ("ollama", {"m:7b": WEIGHTS}, Failure.NOT_LISTED),
        ("ollama", {"m:latest": "cd" * 32}, Failure.OTHER_WEIGHTS),
    ],
)
async def test_the_backend_must_list_the_model(rig, server, listed, failure):
    await rig.boot()
    rig.listed = listed
    await assert_fails(rig, failure, rig.remote(server=server))


async def test_a_failed_listing_fails(rig):
    rig.listing_status = 401
    await assert_fails(rig, Failure.NO_LISTING)


async def test_models_share_an_attestation_and_come_and_go_singly(rig):
    vm = await rig.boot()
    rig.listed = {"a:latest": WEIGHTS, "host:5000/b:latest": WEIGHTS}
    names = ("a", "host:5000/b", "c:7b")
    models = [rig.remote(name, server="ollama") for name in names]
    models[1] = replace(models[1], backend=expected(pins_weights=True))
    backends = await rig.start(*models)
    assert (backends.models(), vm.asked["/gpu"], rig.changes) == (names[:2], 1, 1)

    rig.listed |= {"c:7b": WEIGHTS, "a:latest": "cd" * 32}
    await backends.refresh()
    assert (backends.models(), tuple(backends.evidence()), rig.changes) == (names[1:], names[1:], 2)
    assert [entry["status"] for entry in backends.status()] == ["failed", "verified", "verified"]
    await rig.ask(model="c:7b")
    await refused(backends.verified("a"), Failure.OTHER_WEIGHTS)
    await refused(backends.verified("d"), Failure.UNKNOWN_MODEL)


async def test_the_status_shows_nothing_that_a_prompt_set_off(rig):
    backends = await rig.start()
    [before] = backends.status()
    rig.skew += 100
    await rig.ask()
    rig.vm.reboot()
    await rig.ask()
    rig.vm.reboot(machine(compose=b"other"))
    await refused(backends.verified("m"), Failure.WORKLOAD)
    assert backends.status() == [before]

    await backends.refresh()
    [failed] = backends.status()
    assert (failed["status"], failed["verifiedAt"]) == ("failed", before["verifiedAt"])


async def test_maintenance_recovers_and_sees_a_reboot_without_any_prompt(rig, monkeypatch):
    monkeypatch.setattr(remote, "HEARTBEAT", 0.01)
    vm = await rig.boot()
    vm.statuses["/cpu"] = 404
    backends = await rig.start()
    assert backends.models() == ()
    rig.maintain()
    vm.statuses.clear()
    rig.skew += remote.FIRST_PAUSE
    await until(lambda: rig.changes == 1)
    vm.reboot()
    await until(lambda: backends.evidence()["m"].boot_quote.raw == vm.quote)
    assert rig.changes == 2


async def test_maintenance_renews_a_token_early_without_a_change(rig, monkeypatch):
    monkeypatch.setattr(status, "INTERVAL", 0.01)
    backends = await rig.start()
    old, [before] = backends.evidence()["m"].token, backends.status()
    rig.maintain()
    rig.skew += 2000
    await until(lambda: backends.evidence()["m"].token != old and backends.status() != [before])
    assert (rig.changes, backends.status()[0]["status"]) == (1, "verified")


async def test_a_later_verdict_withdraws_the_evidence(rig):
    backends = await rig.start()
    upstream = await backends.verified("m")
    rig.vm.documents["/gpu"] = b"{}"
    await backends.refresh()
    assert (backends.evidence(), rig.changes) == ({}, 2)
    await refused(rig.ask(upstream=upstream), Failure.CHANGED)
