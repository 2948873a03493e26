"""A fleet of real processes hangs, restarts and loses its relay, and no app may notice."""

import asyncio
import signal
import subprocess
import time
from collections import Counter
from contextlib import asynccontextmanager

import httpx
import pytest

from stress.load import ask_sdk, sdk
from stress.model import Prompt
from stress.watch import PATIENCE, tell_model, until
from support.metrics import samples
from support.service import CHAT, edited_service
from underseal_core.protocol.gateway_config import ENV_RELAY_CREDENTIAL as CREDENTIAL
from underseal_core.protocol.gateway_config import ENV_TLS_CERTIFICATE as CERTIFICATE
from underseal_core.protocol.gateway_config import ENV_TLS_KEY as KEY

pytestmark = pytest.mark.timeout(3600)


@asynccontextmanager
async def losing_nothing(service, report, streams=False):
    """Gives a function that waits for so many more answers, from one node if it is named.

    Without `streams` they are all held, so a party that is killed cuts none.
    """
    answered, times, stop = Counter(), [], asyncio.Event()

    async def ask(stream):
        while not stop.is_set():
            began = time.monotonic()
            async with asyncio.timeout(PATIENCE):
                answered[await ask_sdk(client, Prompt(stream, gap=0.02))] += 1
            times.append(time.monotonic() - began)

    async def more(count, node=None):
        counted = (lambda: answered[node]) if node else answered.total
        goal = counted() + count
        await until(lambda: counted() >= goal)

    async with sdk(service) as client, asyncio.TaskGroup() as tasks:
        for stream in (False, False, streams, streams):
            tasks.create_task(ask(stream))
        await more(20)
        yield more
        stop.set()
    report(f"{answered.total():,} whole; the slowest took {max(times):.1f} s")


async def test_a_node_hangs(deploy, size, report):
    service = deploy(nodes=3, reruns=True)
    async with losing_nothing(service, report) as more:
        service.running["node-2"].send_signal(signal.SIGSTOP)
        await more(size(60, 600))
    async with sdk(service) as client:
        began, nodes = time.monotonic(), (await client.verify()).nodes
    report(f"verify took {time.monotonic() - began:.1f} s")
    assert [(node.ok, bool(node.unreachable)) for node in nodes] == [(1, 0), (0, 1), (1, 0)]


async def test_a_model_is_dead(deploy, size, report):
    service = deploy(nodes=3, own_models=True, reruns=True)
    async with losing_nothing(service, report) as more:
        service.kill("model-2")
        await more(size(60, 600))


async def test_models_say_429(deploy, size, report):
    service = deploy(nodes=3, own_models=True)
    async with losing_nothing(service, report, streams=True) as more:
        await tell_model(service, "full", "model-2")
        await more(size(60, 600))
    for name in ("model-1", "model-3"):
        await tell_model(service, "full", name)
    async with sdk(service) as client:
        response = await client.post(CHAT, json=Prompt().document())
    assert (response.status_code, response.headers["retry-after"]) == (429, "5")


async def restart(service, name):
    process = service.running[name]
    process.terminate()
    await until(lambda: process.poll() is not None)
    assert process.returncode == 0
    service.kill(name)
    service.spawn(name)
    await until(lambda: service.ready(name))


async def test_a_rolling_restart(deploy, size, timed, report):
    service = deploy(nodes=3)
    service.service = edited_service(service, min_nodes=2)
    async with losing_nothing(service, report, streams=True) as more:
        for name in service.plan.nodes * size(2, 5):
            await restart(service, name)
            # On a busy machine, 2 s may be too few answers to pay for the next restart.
            await (asyncio.sleep(2) if timed else more(10, name))
        await more(20)


async def test_the_credential_and_every_certificate_are_replaced(deploy, report):
    service = deploy(nodes=2)
    folder, old, new = service.folder, self_signed(service.folder), self_signed(service.folder)
    settings = 'credential_file = "credential"\ngateway_ca_file = "gateways.crt"\n'
    (folder / "relay.toml").write_text(settings + (folder / "relay.toml").read_text())

    async def reload(credential, *trusted):
        (folder / "credential").write_text(credential)
        (folder / "gateways.crt").write_text("".join(each[CERTIFICATE] for each in trusted))
        assert await asyncio.to_thread(service.reload_relay) == "reloaded"
        await more(10)

    async def restart_nodes(credentials, identity):
        service.environment |= {CREDENTIAL: credentials, **identity}
        for name in service.plan.nodes:
            await restart(service, name)
            await more(10, name)

    async with losing_nothing(service, report, streams=True) as more:
        await reload("old", {CERTIFICATE: (folder / "ca.crt").read_text()}, old)
        await restart_nodes("old", old)
        await reload("old", old, new)
        await restart_nodes("old new", new)
        service.certify_relay()
        await reload("new", new)
    # The client draws again after a failure, so only the relay can say that no request was cut.
    text = httpx.get(service.plan.url("metrics") + "/metrics", trust_env=False).text
    endings = {key[1] for key, n in samples(text).items() if n and "relay_requests_total" in key[0]}
    assert endings <= {"relayed", "client_left", "gateway_unreachable", "gateway_refused"}


def self_signed(folder):
    """Made as the node operator's guide says, so old and new have one name and no authority."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=node"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        " -keyout new.key -out new.crt"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return {CERTIFICATE: (folder / "new.crt").read_text(), KEY: (folder / "new.key").read_text()}


async def test_the_relay_is_away(deploy, size, report):
    service = deploy(nodes=3, reruns=True)
    async with losing_nothing(service, report) as more:
        service.kill("relay")
        await asyncio.sleep(size(1, 4))
        service.spawn("relay")
        await until(lambda: service.ready("relay"))
        await more(20)
