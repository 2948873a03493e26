import asyncio
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from hashlib import sha256
from types import SimpleNamespace

import pytest
from aiohttp import web

from support.mock_vendors import factory, mock_vendors
from underseal_core.attestation import nvidia, quote
from underseal_core.errors import ConfigError, NetworkError, VerificationError
from underseal_core.protocol.gateway_config import GatewayConfig, HardwareConfig
from underseal_core.schema import from_toml
from underseal_gateway.__main__ import main
from underseal_gateway.commands import doctor
from underseal_gateway.evidence import attester as attester_module
from underseal_gateway.evidence import quoter as quoter_module
from underseal_gateway.evidence.attester import Attester, Platform, real_platform
from underseal_gateway.evidence.providers import (
    ConfigfsTsm,
    DstackAgent,
    QuoteError,
    SevGuest,
    TdxGuest,
)
from underseal_net.remote.vendors import Throttled
from underseal_sandbox.hardware import Vm
from underseal_sandbox.parties.secretvm import SimulatedSecretVm

ROOT = bytes(range(32))
BOTH = pytest.mark.parametrize("platform", ["tdx", "snp"])


def config_text(hardware=""):
    return f"""
        version = 1
        listen = "127.0.0.1:0"
        log = {{ url = "https://log.example", key = "key" }}
        [hardware]
        provider = "tdx-guest"
        {hardware}
        [[models]]
        name = "model"
        api_url = "http://model:8000"
        weights_sha256 = "{"0" * 64}"
        server = "vllm"
    """.encode()


def config(hardware=""):
    return from_toml(config_text(hardware), GatewayConfig, "gateway.toml")


def new_vm(platform="tdx", chip="chip", compose=b"compose", **options):
    return Vm(factory(), platform, chip, compose, **options)


@pytest.fixture
async def mock():
    async with mock_vendors() as running:
        yield running


def platform_of(mock, provider):
    return Platform(provider, mock.client, factory().roots)


@asynccontextmanager
async def attest_server(vm, wanted=True, **options):
    """Gives the configuration of a gateway that relies on it."""
    simulated = SimulatedSecretVm(vm, factory(), model_url=None, **options)
    async with simulated.running(None, "127.0.0.1:0"):
        yield config(f'attest_url = "{simulated.attest_url}"\ngpu = {str(wanted).lower()}')


async def started(mock, vm, boot_vm=None, kind=Attester, **options):
    async with attest_server(boot_vm or vm, **options) as settings:
        attester = kind(settings, platform_of(mock, vm))
        await attester.start()
    return attester


@BOTH
@pytest.mark.parametrize("statement", [b"a statement", b"k" * 32])
async def test_the_first_half_of_report_data_is_always_a_labelled_hash(mock, platform, statement):
    attester = Attester(config(), platform_of(mock, new_vm(platform)))
    await attester.start()
    stapled = await attester.attest(statement, ROOT)
    machine = quote.verify(stapled, factory().policy, factory().roots, mock.now)
    assert machine.report_data == sha256(b"underseal statement v2" + statement).digest() + ROOT
    assert (attester.boot.claim, attester.gpu) == (b"", None)
    with pytest.raises(ValueError, match="32 bytes"):
        await attester.attest(statement, bytes(64))


@BOTH
async def test_the_host_must_return_a_quote_of_what_was_sent(mock, platform):
    vm = new_vm(platform)
    for swap, why in (
        (lambda data: vm.quote(data[:32] + bytes(32)), "does not hold the reportData"),
        (lambda data: vm.quote(bytes(32) + data[32:]), "does not hold the reportData"),
        (lambda data: vm.quote(data)[:700], "no usable quote"),
    ):
        with pytest.raises(QuoteError, match=why):
            await Attester(config(), platform_of(mock, SimpleNamespace(quote=swap))).attest(
                b"", ROOT
            )
    assert not mock.seen


async def test_a_stalled_quote_blocks_nothing_and_piles_nothing_up(mock, monkeypatch):
    vm, release, calls = new_vm(), threading.Event(), []

    def stall(report_data):
        calls.append(report_data)
        release.wait()
        return vm.quote(report_data)

    attester = Attester(config(), platform_of(mock, SimpleNamespace(quote=stall)))
    with monkeypatch.context() as patch:
        patch.setattr(quoter_module, "QUOTE_TIMEOUT", 0.02)
        try:
            for _ in range(4):
                with pytest.raises(QuoteError, match="no quote came"):
                    await attester.attest(b"", ROOT)
        finally:
            await asyncio.sleep(0)
            release.set()
    assert await attester.attest(b"", ROOT)
    assert len(calls) <= 2


STALLED_SERVER = """
import asyncio, os, signal, threading
from underseal_gateway.evidence.quoter import Quoter
from underseal_net import server

class Stalled:
    def quote(self, report_data):
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()

async def main():
    quoting = asyncio.create_task(Quoter(Stalled()).quote(b"", bytes(32)))
    await server.terminated()

server.run(main())
"""


def test_a_quote_that_never_comes_does_not_keep_the_process_after_sigterm():
    ended = subprocess.run([sys.executable, "-c", STALLED_SERVER], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")


async def test_the_provider_is_called_once_at_a_time_and_each_caller_gets_its_own_result():
    vm, inside = new_vm(), threading.Lock()

    def alone(report_data):
        assert inside.acquire(blocking=False)
        try:
            if not report_data[-1]:
                raise QuoteError("not this one")
            return vm.quote(report_data)
        finally:
            inside.release()

    quoter = quoter_module.Quoter(SimpleNamespace(quote=alone))
    calls = (quoter.quote(b"", bytes([number] * 32)) for number in (0, 1, 0, 2))
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert list(map(type, results)) == [QuoteError, bytes, QuoteError, bytes]


@BOTH
@pytest.mark.parametrize("fault", ["debug", "outdated"])
async def test_its_own_weaknesses_are_for_clients_to_judge(mock, platform, fault):
    attester = await started(mock, new_vm(platform, **{fault: True}), wanted=fault != "debug")
    with pytest.raises(VerificationError, match="hardware"):
        quote.verify(await attester.attest(b"", ROOT), factory().policy, factory().roots, mock.now)


@BOTH
async def test_its_gpu_is_verified_and_bound_to_the_boot_quote(mock, platform):
    gpu = (await started(mock, new_vm(platform))).gpu
    boot = quote.verify(gpu.boot_quote, factory().policy, factory().roots, mock.now)
    assert nvidia.verify(gpu.token, boot.report_data[32:], factory().roots, mock.now).count == 1


async def test_the_app_id_comes_from_the_attest_server(mock):
    attester = await started(mock, new_vm(app_id=b"\7" * 20), wanted=False)
    assert (attester.boot.claim, attester.gpu) == (b"\7" * 20, None)


def forged(vm):
    def sign_badly(report_data):
        raw = bytearray(vm.quote(report_data))
        raw[40 if vm.platform == "tdx" else 0xC0] ^= 1  # Signed, and otherwise unused.
        return bytes(raw)

    return SimpleNamespace(**vars(vm), quote=sign_badly)


def other_nonce(vm):
    return SimpleNamespace(
        **vars(vm), quote=lambda data: vm.quote(data[:63] + bytes([data[63] ^ 1]))
    )


@BOTH
@pytest.mark.parametrize(
    ("boot_vm", "options", "why"),
    [
        (lambda vm: vm, {"good_gpu": False}, "negative"),
        (lambda vm: vm, {"gpu": False}, "no GPU evidence"),
        (lambda vm: new_vm(vm.platform, chip="another"), {}, "not of this VM"),
        (lambda vm: new_vm(vm.platform, compose=b"another"), {}, "not of this VM"),
        (forged, {}, "boot quote fails"),
        (other_nonce, {}, "another nonce"),
    ],
)
async def test_it_does_not_start_with_a_gpu_in_doubt(mock, platform, boot_vm, options, why):
    vm = new_vm(platform)
    with pytest.raises(VerificationError, match=why) as caught:
        await started(mock, vm, boot_vm(vm), **options)
    assert caught.value.check == "gpu"


async def test_it_does_not_start_with_the_gpu_of_a_twin_on_its_sev_snp_chip(mock):
    with pytest.raises(VerificationError, match="not of this VM"):
        await started(mock, new_vm("snp"), new_vm("snp"))


@BOTH
async def test_the_boot_quote_is_verified_even_if_the_fresh_one_fails(mock, platform):
    vm = new_vm(platform)
    with pytest.raises(VerificationError, match="boot quote fails"):
        await started(mock, forged(vm), forged(vm))


@pytest.mark.parametrize("host", ["twin.invalid", "172.17.0.2", "172.17.0.1.invalid"])
async def test_an_attest_server_outside_the_vm_is_never_asked(mock, monkeypatch, host):
    monkeypatch.setattr("underseal_gateway.evidence.boot.secretvm.PoolFetcher", None)
    settings = config(f'attest_url = "https://{host}:29343"\ngpu = true')
    with pytest.raises(ConfigError, match="this VM's own"):
        await Attester(settings, platform_of(mock, new_vm())).start()


async def test_a_subclass_can_staple_a_negative_verdict(mock):
    class Careless(Attester):
        def verify_gpu(self, gpu, fresh):
            pass

    attester = await started(mock, new_vm(), kind=Careless, good_gpu=False)
    assert attester.gpu
    assert not await attester.renew()


async def down(_):
    return web.Response(status=500)


async def test_it_does_not_start_without_collateral_but_waits_out_short_throttling(mock):
    attester = Attester(config(), platform_of(mock, new_vm()))
    mock.answer = down
    with pytest.raises(NetworkError, match="Intel's collateral"):
        await attester.start()

    waits = [0.01, 0.01, 61]

    async def throttled():
        raise Throttled("busy", waits.pop(0))

    with pytest.raises(Throttled):
        await attester_module.retry_if_throttled(throttled)
    assert not waits


async def test_an_idle_gateway_renews_and_says_when_it_cannot(mock, monkeypatch, capsys):
    monkeypatch.setattr(attester_module, "RENEWAL_CHECK", 0.005)
    monkeypatch.setattr(attester_module, "time", SimpleNamespace(time=lambda: mock.now))
    attester = await started(mock, new_vm())
    first, log = attester.gpu, []

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.005)
            log.extend(capsys.readouterr().err.split())

    maintaining = asyncio.create_task(attester.maintain())
    try:
        mock.now += 1800
        await until(lambda: attester.gpu != first)
        second = attester.gpu
        assert (second.boot_quote, log) == (first.boot_quote, [])
        mock.answer = down
        mock.now += 3600
        await until(lambda: log)
        assert attester.gpu == second
        mock.answer = mock.honest
        mock.now += 86400
        await until(lambda: len(log) == 2 and attester.gpu.boot_quote != first.boot_quote)
    finally:
        maintaining.cancel()
    assert log == ["hardware_evidence_lapsed", "hardware_evidence_restored"]
    assert attester.gpu.boot_quote.raw == first.boot_quote.raw


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("tdx-guest", TdxGuest),
        ("configfs-tsm", ConfigfsTsm),
        ("sev-guest", SevGuest),
        ("dstack", DstackAgent),
    ],
)
def test_the_configuration_chooses_the_provider(monkeypatch, name, kind):
    monkeypatch.setattr(attester_module, "Vendors", lambda _: None)
    platform = real_platform(HardwareConfig(name))
    assert (type(platform.provider), platform.roots) == (kind, None)


@BOTH
async def test_doctor_passes_a_sound_vm(mock, platform, capsys):
    vm = new_vm(platform)
    async with attest_server(vm) as settings:
        assert await doctor.examine(settings, platform_of(mock, vm))
    lines = capsys.readouterr().out.splitlines()
    passed = [line.split()[1] for line in lines if line.startswith("ok")]
    assert passed == ["quote", "collateral", "hardware", "boot", "gpu", "settings"]
    assert lines[1].split() == ["hardware", "id", vm.hardware_id]
    assert any("snp_floor" in line for line in lines) == (platform == "snp")


@pytest.mark.parametrize(
    ("vm", "options", "step", "why"),
    [
        ({"outdated": True}, {}, "hardware", "OutOfDate"),
        ({"debug": True}, {}, "hardware", "Debug"),
        ({}, {"good_gpu": False}, "gpu", "negative"),
    ],
)
async def test_doctor_names_what_fails(mock, capsys, vm, options, step, why):
    vm = new_vm(**vm)
    async with attest_server(vm, **options) as settings:
        assert not await doctor.examine(settings, platform_of(mock, vm))
    output = capsys.readouterr().out
    last = output.splitlines()[-1]
    assert (last.split()[:2], why in last, vm.hardware_id in output) == (
        ["FAILED", step],
        True,
        True,
    )


def test_the_doctor_command_names_a_missing_grant(tmp_path, monkeypatch, capsys):
    no_vendors = SimpleNamespace(aclose=lambda: asyncio.sleep(0))
    platform = Platform(TdxGuest(tmp_path / "absent"), no_vendors, None)
    monkeypatch.setattr(doctor, "real_platform", lambda _: platform)
    monkeypatch.setenv("UNDERSEAL_CONFIG", config_text().decode())
    monkeypatch.setattr("sys.argv", ["underseal-gateway", "doctor"])
    with pytest.raises(SystemExit, match="1"):
        main()
    output = capsys.readouterr().out
    assert output.startswith("FAILED quote")
    assert "needs devices: [" in output
    assert "seccomp=unconfined" in output
