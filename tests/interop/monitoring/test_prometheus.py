"""A real Prometheus scrapes the real servers, which are made to fail until every alert has fired.

The shipped rules differ only in time: none waits, and the test can put their clock forward.
"""

import asyncio
import json
import os
import signal
import subprocess
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
import yaml
from aiohttp import web

from stress.load import Light
from stress.model import Prompt
from stress.watch import tell_model, until
from support.deployment import BIN, Deployment
from support.operations import MONITORING, PROGRAMS, alerts, listening, replaced
from underseal_core.protocol.gateway_config import ENV_RELAY_CREDENTIAL
from underseal_core.tokens.type2 import DIRECTORY_PATH
from underseal_net import server
from underseal_sandbox.ports import reserved

DAY = 86400
REPORTING = "log", "witness", "issuer"


class Prometheus:
    def __init__(self, http):
        self.http, self.url, self.ahead, self.fired = http, None, 0, set()

    async def clock(self, _):
        return web.Response(text=f"clock_ahead {self.ahead}\n")

    async def ask(self, path, **parameters):
        response = await self.http.get(f"{self.url}/api/v1/{path}", params=parameters)
        return response.raise_for_status().json()["data"]

    async def values(self, query):
        return [each["value"][1] for each in (await self.ask("query", query=query))["result"]]

    async def firing(self):
        found = (await self.ask("alerts"))["alerts"]
        for alert in found:  # A label that the metric lacks would leave a gap.
            assert "" not in alert["annotations"]["summary"].replace(".", "x").split(" "), alert
        return {alert["labels"]["alertname"] for alert in found}

    async def finds(self, query):
        await until(lambda: self.values(query), 0.1)

    @asynccontextmanager
    async def fires(self, *names, meanwhile=None):
        """They are silent before the block, and fire after it."""
        assert not await self.firing() & set(names)
        yield

        async def all_fire():
            if meanwhile:
                await meanwhile()
            return await self.firing() >= set(names)

        await until(all_fire, 0.1)
        self.fired.update(names)


def configure(service, clock):
    folder, listen = service.folder, service.plan.listen
    rules = yaml.safe_load(
        replaced(
            (MONITORING / "alerts.yml").read_text(),
            {"time()": "(time() + scalar(clock_ahead))", "_seconds[5m]": "_seconds[3s]"},
        )
    )
    for group in rules["groups"]:
        for rule in group["rules"]:
            rule.pop("for", None)
    (folder / "alerts.yml").write_text(yaml.safe_dump(rules))
    changes = {
        "30s": "250ms",
        '"node-1.example:443", "node-2.example:443"': f'"{listen("node-1")}"',
        "127.0.0.1:9464": listen("metrics"),
        **{f"127.0.0.1:{9465 + n}": listen(f"{name}-metrics") for n, name in enumerate(REPORTING)},
    }
    config = replaced((MONITORING / "prometheus.yml").read_text(), changes)
    config += f"  - {{job_name: clock, static_configs: [{{targets: ['{clock}']}}]}}\n"
    (folder / "prometheus.yml").write_text(config)


@pytest.fixture
def service(tmp_path):
    environment = {ENV_RELAY_CREDENTIAL: "secret", "VITALS_SECONDS": "0.5"}
    service = Deployment(
        tmp_path, "stress.model", witness=True, tokens=True, slots=1, environment=environment
    )
    service.certify_relay(not_after=datetime.now(UTC) + timedelta(days=30))
    (tmp_path / "credential").write_text("secret\n")
    (tmp_path / "gateways.crt").write_bytes((tmp_path / "ca.crt").read_bytes())
    edit_relay(service, "version = 1", 'version = 1\nworkers = 2\ncredential_file = "credential"')
    service.commands["issuer"] = [
        *(BIN / "underseal-publisher", "issuer", "--dir=publisher"),
        f"--listen={service.plan.listen('issuer')}",
        *("--tls-certificate=relay.crt", "--tls-key=relay.key"),
    ]
    with reserved() as first, reserved() as second, reserved() as third:
        for name, port in zip(REPORTING, (first, second, third), strict=True):
            service.plan.ports[f"{name}-metrics"] = port
            service.commands[name] += [f"--metrics-listen=127.0.0.1:{port}"]
        with service:
            restart(service, "log")  # It may have started before its witness.
            yield service


@pytest.fixture
async def prometheus(service, port):
    command = [PROGRAMS / "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    async with httpx.AsyncClient(trust_env=False, verify=service.tls(), timeout=60) as http:
        prometheus = Prometheus(http)
        prometheus.url = f"http://127.0.0.1:{port}"

        async def ready():
            return (await http.get(f"{prometheus.url}/-/ready")).is_success

        async with server.serve(prometheus.clock, "127.0.0.1:0", drain_time=0) as clock:
            configure(service, clock.url.removeprefix("http://"))
            with listening(
                [*command, f"--web.listen-address=127.0.0.1:{port}"], service.folder, port
            ):
                await until(ready)
                yield prometheus


def restart(service, name):
    service.kill(name)
    service.start(name)


def edit_relay(service, old, new):
    path = service.folder / "relay.toml"
    path.write_text(replaced(path.read_text(), {old: new}))


async def fail_the_gateway(service, prometheus):
    async with Light(service) as light:

        async def ask():
            sealed, _ = light.seal(Prompt(stream=False, pieces=1, gap=0.002), covered=False)
            await (await light.post(sealed, chunked=False)).read_all(1 << 16)

        async def crowd():
            await asyncio.gather(*(ask() for _ in range(50)))

        async with prometheus.fires("GatewayFull", meanwhile=crowd):
            pass
        async with prometheus.fires("GatewayFailingPrompts", meanwhile=crowd):
            await tell_model(service, "full")
    async with prometheus.fires("GatewayCannotServe"):
        service.kill("model")

    async def start_again():
        await asyncio.to_thread(restart, service, "node-1")
        await prometheus.finds(f"timestamp(underseal_gateway_slots) > {time.time()}")

    async with prometheus.fires("GatewayRestarting", "GatewaySlowQuotes"):
        await start_again()
        await start_again()
        service.environment |= {"QUOTE_SECONDS": "2.01"}
        await asyncio.to_thread(restart, service, "node-1")


async def fail_the_relay(service, prometheus):
    async def ask():
        url = f"{service.relay_url}/node-1"
        for _ in range(50):
            await prometheus.http.get(url)

    async with prometheus.fires("RelayNodeFailing", meanwhile=ask):
        service.kill("node-1")
    async with prometheus.fires("RelayTurningClientsAway", meanwhile=ask):
        edit_relay(service, "rate = 1000000", "rate = 0.1")
        service.reload_relay()
    async with prometheus.fires("RelayHasNoNodes"):
        edit_relay(service, "node-1 =", "# node-1 =")
        service.reload_relay()
    async with prometheus.fires("RelayReloadFailed"):
        edit_relay(service, "relay.key", "absent.key")
        service.reload_relay()
    async with prometheus.fires("RelayWorkerDied"):
        pid = service.running["relay"].pid
        worker, *_ = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        os.kill(int(worker), signal.SIGKILL)


async def fail_the_publisher(service, prometheus):
    plan, http = service.plan, prometheus.http
    async with prometheus.fires("WitnessSawInconsistency"):
        checkpoint = (service.publisher.log_directory / "checkpoint").read_text()
        bad_proof = f"old {service.publisher.size()}\n{'A' * 43}=\n\n{checkpoint}"
        await http.post(f"{plan.url('witness')}/add-checkpoint", content=bad_proof)
    async with prometheus.fires("WitnessFailing", "LogWitnessFailing", "LogNotCosigned"):
        plan.path("witness/witness.state").write_text("damaged")
        add = [BIN / "underseal-publisher", "node", "add", "spare", "ab" * 16, "--dir=publisher"]
        await asyncio.to_thread(subprocess.run, add, cwd=service.folder, env=service.environment)
        await asyncio.to_thread(restart, service, "log")  # Its next renewal is a minute away.

    async def ask():
        await http.get(f"https://{plan.listen('issuer')}{DIRECTORY_PATH}")

    async with prometheus.fires("IssuerNotReady", "IssuerTurningClientsAway", meanwhile=ask):
        (service.publisher.log_directory / "checkpoint").write_text("damaged")
    (service.publisher.log_directory / "checkpoint").write_text(checkpoint)


@pytest.mark.timeout(900)
async def test_every_alert_fires_and_every_panel_has_data(service, prometheus):
    began = time.time()
    await prometheus.finds("sum(up) == 6")

    async def silent():
        return not await prometheus.firing()

    async def pass_time(seconds, *names):
        async with prometheus.fires(*names):
            prometheus.ahead = seconds

    await prometheus.finds("count_over_time(underseal_gateway_slots[1m]) > 4")
    await until(silent)
    await pass_time(1900, "GatewayCheckpointOld", "LogCheckpointExpiring")
    await pass_time(DAY, "GatewayEvidenceNotRenewed")
    await pass_time(17 * DAY, "RelayCertificateExpiring", "IssuerCertificateExpiring")
    await pass_time(1000 * DAY, "GatewayExpiring", "ReleaseExpiring")
    prometheus.ahead = 0
    await until(silent)

    await fail_the_publisher(service, prometheus)
    await fail_the_gateway(service, prometheus)
    await fail_the_relay(service, prometheus)
    await prometheus.finds('ALERTS{alertname="UndersealDown", job="underseal-gateway"}')
    assert prometheus.fired | {"UndersealDown"} == {rule["alert"] for rule in alerts()}

    span = {"start": began, "end": time.time(), "step": 0.25}
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel.get("targets", ()):
            found = await prometheus.ask("query_range", query=target["expr"], **span)
            assert found["result"], target["expr"]
