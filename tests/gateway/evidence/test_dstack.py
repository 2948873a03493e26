"""The gateway on dstack, against a stand-in for its guest agent."""

import asyncio
import inspect
import json
import time
from contextlib import asynccontextmanager
from hashlib import sha256

import pytest
from aiohttp import web

from support.data import data_json
from support.mock_vendors import factory, mock_vendors
from underseal_core.attestation import nvidia, quote
from underseal_core.errors import Error, FormatError, VerificationError
from underseal_core.protocol.gateway_config import (
    GatewayConfig,
    HardwareConfig,
    LogConfig,
    ModelConfig,
)
from underseal_core.schema import from_json, to_json
from underseal_core.workload.dstack import events
from underseal_core.workload.dstack.events import Event
from underseal_gateway.commands import doctor
from underseal_gateway.evidence.attester import Attester, Platform
from underseal_gateway.evidence.boot.dstack import Dstack
from underseal_gateway.evidence.providers import DstackAgent, MissingGrant, QuoteError, dstack
from underseal_gateway.evidence.quoter import Quoter
from underseal_sandbox.hardware.dstack import DstackVm, boot_events, dstack_image
from underseal_sandbox.parties.dstack import SimulatedAgent


def config(gpu=True):
    model = ModelConfig("model", "http://127.0.0.1:1", "0" * 64, "vllm")
    log = LogConfig("https://log.invalid", "key")
    return GatewayConfig(1, "127.0.0.1:0", HardwareConfig("dstack", gpu=gpu), log, (model,))


def new_agent(*later, kept_disk=False, **options):
    booted = [*boot_events(b"{}", gpu=True, kept_disk=kept_disk), *later]
    return SimulatedAgent(DstackVm(factory(), "chip", booted, dstack_image(gpu=True)), **options)


@asynccontextmanager
async def platform_of(agent, user_config="version = 1"):
    async with mock_vendors() as mock, agent.running():
        path = agent.socket.with_name("user-config")
        path.write_text(user_config)
        yield Platform(DstackAgent(agent.socket), mock.client, factory().roots, path)


async def started(agent, gpu=True):
    async with platform_of(agent) as platform:
        attester = Attester(config(gpu), platform)
        await attester.start()
    return attester


def answering(respond):
    async def handle(_):
        return await respond() if inspect.iscoroutinefunction(respond) else respond()

    agent = new_agent()
    agent.handle = handle
    return agent.running()


async def test_the_boot_is_the_events_and_no_gpu_is_asked_for_unless_configured():
    agent = new_agent(gpus=0)
    attester = await started(agent, gpu=False)
    assert (attester.boot.claim, attester.gpu) == (to_json(agent.vm.events), None)


async def test_each_start_has_every_gpu_sign_a_new_nonce_that_this_vm_quoted():
    nonces = set()
    for _ in range(2):
        gpu = (await started(new_agent(gpus=2))).gpu
        report_data = quote.parse(gpu.boot_quote.raw).report_data
        assert report_data[:32] == sha256(b"underseal gpu nonce v1").digest()
        now = int(time.time())
        assert nvidia.verify(gpu.token, report_data[32:], factory().roots, now).count == 2
        nonces.add(report_data[32:])
    assert len(nonces) == 2


async def test_gpu_evidence_for_another_nonce_stops_the_start():
    agent = new_agent()
    recorded = agent.attest_gpu({"nonce": "ab" * 32})
    agent.attest_gpu = lambda _: recorded
    with pytest.raises(Error, match="nonce"):
        await started(agent)


@pytest.mark.parametrize(
    ("options", "why"), [({"good_gpu": False}, "negative"), ({"gpus": 0}, "400: nvattest found no")]
)
async def test_it_does_not_start_with_a_gpu_in_doubt(options, why):
    with pytest.raises(Error, match=why):
        await started(new_agent(**options))


async def test_events_that_do_not_replay_to_its_own_quote_stop_the_start():
    agent = new_agent()
    agent.vm.events = agent.vm.events[:-1]
    with pytest.raises(VerificationError, match="do not replay"):
        await started(agent)


@pytest.mark.parametrize("later", [[Event("more", b"")] * 60, [Event("long", bytes(16 << 10))]])
async def test_a_boot_that_no_client_could_read_stops_the_start(later):
    with pytest.raises(FormatError, match="event log"):
        await started(new_agent(*later))


@pytest.mark.parametrize("name", ["gpu", "kms"])
async def test_a_real_agents_answer_is_read_and_replays(name):
    real = data_json(f"attestation/dstack/getquote_{name}.json")
    async with answering(lambda: web.json_response(real)) as running:
        agent = DstackAgent(running.socket)
        raw = await asyncio.to_thread(agent.quote, bytes(64))
        boot = await Dstack(agent, Quoter(agent), gpu=False).boot(raw)
    claimed = from_json(boot.claim, events.Events, "the events")
    assert events.replay(claimed) == quote.parse(raw).measurements.rtmr3
    assert "disk key outlives a boot" in boot.flaw


@pytest.mark.parametrize(
    ("status", "body", "why"),
    [
        (503, '{"error": "queue\\nfull\\u001b"}', r"status 503: queue full\\x1b"),
        (500, "<html>", "status 500: it gave no reason"),
        (404, "<html>", "too old"),
        (200, "<html>", "answer to /GetQuote is malformed"),
        (200, '{"quote": "zz", "event_log": "[]"}', "no usable quote"),
        (200, '{"quote": "00", "event_log": "[]"}', "no usable quote"),
        (200, None, "over 2,097,152 bytes"),
    ],
)
async def test_a_bad_answer_is_named(status, body, why):
    text = body or " " * (dstack.MAX_ANSWER + 1)
    async with answering(lambda: web.Response(status=status, text=text)) as running:
        with pytest.raises(QuoteError, match=why):
            await Quoter(DstackAgent(running.socket)).quote(b"", bytes(32))


@pytest.mark.parametrize(
    ("bundles", "why"),
    [
        ([], "not one bundle"),
        ([{"format": "nvidia-nvattest-boottime-json-v1", "evidence": ""}], "not one bundle"),
        ([{"format": dstack._GPU_FORMAT, "evidence": "zz"}], "malformed"),
        ([{"format": dstack._GPU_FORMAT, "evidence": json.dumps([]).encode().hex()}], "malformed"),
    ],
)
async def test_gpu_evidence_in_another_form_is_refused(bundles, why):
    async with answering(lambda: web.json_response({"bundles": bundles})) as running:
        with pytest.raises(Error, match=why):
            await DstackAgent(running.socket).gpu_document(bytes(32))


async def test_a_silent_agent_is_given_up(monkeypatch):
    monkeypatch.setattr(dstack, "QUOTE_TIME", 0.05)
    release = asyncio.Event()

    async def stall():
        await release.wait()
        return web.Response()

    async with answering(stall) as running:
        with pytest.raises(QuoteError, match="did not answer /GetQuote"):
            await DstackAgent(running.socket).event_log()
        release.set()


async def test_a_socket_that_is_not_mounted_is_named_as_a_grant(tmp_path):
    for path in (tmp_path / "absent", tmp_path):  # Docker makes a folder of a missing source.
        with pytest.raises(MissingGrant, match=r'volumes: \["/var/run/dstack.sock:'):
            await DstackAgent(path).event_log()


@pytest.mark.parametrize(
    ("kept_disk", "user_config", "last"),
    [
        (False, 'version = 1\nrelay_credential = "sesame"', "ok settings 1 set"),
        (False, "version = 1\nsesame = 1", "FAILED settings"),
        (True, "version = 1", "FAILED boot clients will refuse this VM: its disk key"),
    ],
)
async def test_doctor(capsys, kept_disk, user_config, last):
    agent = new_agent(kept_disk=kept_disk)
    async with platform_of(agent, user_config) as platform:
        assert await doctor.examine(config(), platform) == last.startswith("ok")
    output = capsys.readouterr().out
    assert " ".join(output.splitlines()[-1].split()).startswith(last)
    assert agent.vm.hardware_id in output
    assert (sha256(b"{}").hexdigest() in output) != kept_disk
    assert "sesame" not in output
