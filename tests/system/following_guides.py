"""Four people follow the guides, hand each other files, and bring up one service.

It needs network and process namespaces of its own: the guides' ports are fixed, and what they start
must end with this script. It prints a transcript, and writes down which blocks it ran.
"""

import asyncio
import io
import json
import re
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack, redirect_stdout
from pathlib import Path

import trustme
from msgspec.structs import replace

from support import dstack_image
from support.compose import COMMIT, GATEWAY_IMAGE, SERVER_IMAGE, VERITY_ROOT
from support.containers import registry_csv
from support.data import ROOT
from support.pages import Reader
from underseal_core.protocol.constants import GATEWAY_PATH
from underseal_core.protocol.gateway_config import ENV_CONFIG, GatewayConfig
from underseal_core.schema import from_toml
from underseal_core.workload.dstack.images import DstackImage
from underseal_gateway import serve
from underseal_gateway.commands import doctor
from underseal_gateway.evidence.attester import Platform
from underseal_gateway.evidence.providers import DstackAgent
from underseal_gateway.node import GatewayNode
from underseal_net import server
from underseal_net.remote.vendors import Vendors, VendorUrls
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_publisher.log import service_file
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox.hardware import Factory, Vm, image, vendors
from underseal_sandbox.hardware.dstack import DstackVm, boot_events
from underseal_sandbox.parties.dstack import SimulatedAgent
from underseal_sandbox.parties.model import StandIn

PLACEHOLDERS = {
    "https://log.example": "http://127.0.0.1:8090",  # Gateways trust public authorities alone.
    "relay.example": "127.0.0.1",
    "[::]:443": "127.0.0.1:443",
    "node-1.example": "127.0.0.11",
    "node-2.example": "127.0.0.12",
    "DNS:": "IP:",
    "$GATEWAY_IMAGE": GATEWAY_IMAGE,
    "$SERVER_IMAGE": SERVER_IMAGE,
    "$VERITY_ROOT": VERITY_ROOT,
    "$COMMIT": COMMIT,
    "$RELAY_PID": "$(cat underseal-relay.pid)",
}
VENDORS, MODEL = "127.0.0.1:8001", "127.0.0.1:8002"
ANSWER = "You said: Hello"
FACTORY, IMAGE = Factory.generate(), image("tdx")
DSTACK = DstackImage("0.6.5", dstack_image.image_files()[0], "any", **dstack_image.REGISTERS)


class Machine:
    """Stands in for a VM: Compose reads the files, and the gateway runs in this process."""

    def __init__(self, name, folder):
        self._name, self._folder = name, folder
        self.running = AsyncExitStack()

    async def _boot(self, file):
        measured = (self._folder / file).read_bytes()
        services = Vendors(PoolFetcher(), VendorUrls.under(f"http://{VENDORS}"))
        if file.endswith(".json"):
            text, options = json.loads(measured)["docker_compose_file"] + "\n", []
            vm = DstackVm(FACTORY, self._name, boot_events(measured, gpu=False), DSTACK)
            agent = SimulatedAgent(vm)
            await self.running.enter_async_context(agent.running())
            user_config = self._folder / f"{self._name}.toml"
            platform = Platform(DstackAgent(agent.socket), services, FACTORY.roots, user_config)
        else:
            text, options = measured.decode(), [f"--env-file={self._name}.env"]
            (self._folder / "usr").mkdir(exist_ok=True)
            shutil.copy(self._folder / f"{self._name}.env", self._folder / "usr/.env")
            vm = Vm(FACTORY, "tdx", self._name, measured, image=IMAGE)
            platform = Platform(vm, services, FACTORY.roots)
        (self._folder / "booted.yaml").write_text(text)
        compose = ROOT / ".cache/docker-compose/bin/docker-compose"
        command = [compose, "-f", "booted.yaml", *options, "config", "--format=json"]
        service = json.loads(subprocess.check_output(command, cwd=self._folder))["services"]
        environment = service["gateway"]["environment"]
        config = from_toml(environment[ENV_CONFIG].encode(), GatewayConfig, file)
        config = replace(
            config,
            hardware=replace(config.hardware, attest_url=None),
            models=tuple(replace(model, api_url=f"http://{MODEL}") for model in config.models),
        )
        return service["gateway"]["command"], config, platform, environment

    async def hardware_id(self, file):
        command, config, platform, environment = await self._boot(file)
        assert command == ["doctor"]
        with redirect_stdout(io.StringIO()) as log:
            assert await doctor.examine(config, platform, environment)
        return re.search(r"hardware id +(\w+)", log.getvalue())[1]

    async def deploy(self, file):
        await self.running.aclose()
        _, config, platform, environment = await self._boot(file)
        listen = f"{PLACEHOLDERS[f'{self._name}.example']}:443"
        self.node = GatewayNode(replace(config, listen=listen), platform, environment)
        await self.running.enter_async_context(serve.running(self.node))


def hand(giver, names, *takers):
    for name in names.split():
        for taker in takers:
            shutil.copy(giver.folder / name, taker.folder)


async def eventually(attempt):
    for _ in range(60):
        try:
            return await attempt()
        except AssertionError:
            await asyncio.sleep(1)
    return await attempt()


async def a_service(reader, app, stack):
    publisher, operator, relay = map(reader, ("publisher", "node-operator", "relay-operator"))
    readme = reader("README")
    one, two = (Machine(name, operator.folder) for name in ("node-1", "node-2"))
    for machine in (one, two):
        await stack.enter_async_context(machine.running)

    # What the blocks that cannot run would have left.
    authority, trusted = trustme.CA(), relay.folder / "authority.crt"
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(trusted)
    certificate.cert_chain_pems[0].write_to_path(relay.folder / "relay.crt")
    certificate.private_key_pem.write_to_path(relay.folder / "relay.key")
    for each in (publisher, operator, relay, app, readme):
        each.variables |= dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE"), str(trusted))
    (publisher.folder / "tdx.csv").write_text(registry_csv(IMAGE))
    publisher.variables["OS_IMAGE_HASH"] = dstack_image.unpack(publisher.folder / "dstack-0.6.6")
    (publisher.folder / "cpu8.json").write_text(json.dumps(dstack_image.REGISTERS))
    (operator.folder / "smol.gguf").write_bytes(b"GGUF of a stand-in")

    await publisher.run("underseal-publisher init")
    log = Publisher(publisher.folder)
    simulated = replace(log.service(), simulated=FACTORY.roots)
    log.service_path.write_bytes(service_file.render(simulated))
    hand(publisher, "service.toml", operator, relay, app, readme)
    await relay.run("openssl rand")
    hand(relay, "credential", operator)

    await operator.run("> app-compose.json")
    await operator.run("openssl req")
    await operator.run("openssl req", instead={"node-1": "node-2"})
    await operator.run("> doctor.json")
    publisher.variables["HARDWARE_ID_1"] = await one.hardware_id("doctor.json")
    publisher.variables["HARDWARE_ID_2"] = await two.hardware_id("doctor.json")
    hand(operator, "app-compose.json", publisher)
    hand(operator, "node-1.crt node-2.crt", relay)

    await publisher.run("dstack-registry")
    assert "trust_operator" not in await publisher.run("--name v1")
    assert "warning" not in await publisher.run("fleet.csv")
    await one.deploy("app-compose.json")
    await two.deploy("app-compose.json")
    await operator.run("/healthz")
    await relay.run("cat > relay.toml")
    for each in (relay, operator, publisher):
        assert ANSWER in await each.run("underseal chat")
    assert ANSWER in await app.run("chat --service service.toml")
    assert ANSWER in await readme.run("import underseal")
    stranger = f"curl -si --cacert node-1.crt https://127.0.0.11{GATEWAY_PATH}"
    assert "HTTP/1.1 403" in await operator.shell(stranger)

    # An upgrade of node-1. The gateways read the log now, to save waiting for their timers.
    await operator.run("> app-compose-v2.json")
    hand(operator, "app-compose-v2.json", publisher)
    await publisher.run("--name v2")
    await one.running.aclose()
    await two.node.log.refresh()
    assert ANSWER in await app.shell("underseal chat --service service.toml Hello")
    await one.deploy("app-compose-v2.json")

    await publisher.run("revoke v1")
    await asyncio.gather(one.node.log.refresh(), two.node.log.refresh())
    report = json.loads(await app.shell("underseal verify --json --service service.toml", 1))
    failed = {n["name"]: [c["name"] for c in n["checks"] if not c["ok"]] for n in report["nodes"]}
    assert failed == {"node-1": [], "node-2": ["release"]}

    # node-2 comes back on SecretVM.
    await operator.run("> node.yaml", instead={"node-1": "node-2"})
    assert await two.hardware_id("doctor.yaml") == publisher.variables["HARDWARE_ID_2"]
    hand(operator, "node.yaml", publisher)
    assert "trust_operator" in await publisher.run("--name secretvm-1")
    await two.deploy("node.yaml")
    await one.node.log.refresh()
    await app.shell("underseal verify --trust-operator --service service.toml")

    await relay.run("kill -HUP")
    await eventually(lambda: relay.shell("curl -s https://127.0.0.1/node-2 | grep unknown_node"))
    assert ANSWER in await relay.run("underseal chat")


async def a_sandbox(reader, app):
    await app.run("underseal-sandbox up")
    assert ANSWER in await app.run("chat --service sandbox/")
    assert ANSWER in await app.run("stream=True")
    await app.run("underseal proxy")
    assert ANSWER in await app.run("curl")
    await app.run("underseal-publisher revoke")

    # Meanwhile its node reads the log.
    assert "1 passed" in await app.run("def test_")
    page = reader("sandbox")
    printed = await page.run("underseal-sandbox demo", instead={"swapped-key": "swapped-key || :"})
    assert "the key check failed" in printed
    assert printed.endswith(f"{ANSWER}\n")
    await page.run("import Sandbox")

    report = await eventually(lambda: app.run("verify --service sandbox/", 1, last=True))
    assert re.search(r"FAILED +release", report)


async def main(work):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    ran = set()

    def reader(page):
        return Reader(page, work / page, PLACEHOLDERS, ran)

    async def service():
        async with AsyncExitStack() as stack:
            await a_service(reader, app, stack)

    app = reader("app-developer")
    async with (
        server.serve(vendors.handler(FACTORY), VENDORS, drain_time=0),
        server.serve(StandIn().handle, MODEL, drain_time=0),
    ):
        await asyncio.gather(a_sandbox(reader, app), service())
    (work / "ran.json").write_text(json.dumps([[block.page, block.number] for block in ran]))


asyncio.run(main(Path(sys.argv[1])))
