"""What the guides take as given: machines, names, and what the blocks that cannot run leave."""

import asyncio
import io
import json
import re
import shutil
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager, redirect_stdout

import trustme
from msgspec.structs import replace

from support import dstack_image
from support.compose import COMMIT, GATEWAY_IMAGE, SERVER_IMAGE, VERITY_ROOT
from support.containers import registry_csv
from support.data import ROOT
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

PLACEHOLDERS = {
    "https://log.example": "http://127.0.0.1:8090",  # Gateways trust public authorities alone.
    "relay.example": "127.0.0.1",
    "[::]:443": "127.0.0.1:443",
    "node-1.example": "127.0.0.11",
    "node-2.example": "127.0.0.12",
    "node-3.example": "127.0.0.13",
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
            agent = self.agent = SimulatedAgent(vm)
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


@asynccontextmanager
async def surroundings(model):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    async with (
        server.serve(vendors.handler(FACTORY), VENDORS, drain_time=0),
        server.serve(model.handle, MODEL, drain_time=0),
    ):
        yield


def provide(publisher, operator, relay, *others):
    """Leaves what the blocks that cannot run would have left."""
    authority, trusted = trustme.CA(), relay.folder / "authority.crt"
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(trusted)
    certificate.cert_chain_pems[0].write_to_path(relay.folder / "relay.crt")
    certificate.private_key_pem.write_to_path(relay.folder / "relay.key")
    for each in (publisher, operator, relay, *others):
        each.variables |= dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE"), str(trusted))
    (publisher.folder / "tdx.csv").write_text(registry_csv(IMAGE))
    publisher.variables["OS_IMAGE_HASH"] = dstack_image.unpack(publisher.folder / "dstack-0.6.6")
    (publisher.folder / "cpu8.json").write_text(json.dumps(dstack_image.REGISTERS))
    (operator.folder / "smol.gguf").write_bytes(b"GGUF of a stand-in")


def on_simulated_hardware(publisher):
    log = Publisher(publisher.folder)
    simulated = replace(log.service(), simulated=FACTORY.roots)
    log.service_path.write_bytes(service_file.render(simulated))
