"""From a model to a verified answer, with publisher, gateway and relay each in its own image.

It needs network and process namespaces of its own. There the node's compose file is run as it is
written, with its fixed addresses, and whatever was started ends with this script.
"""

import asyncio
import json
import shutil
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import trustme
import yaml
from aiohttp import web

from support.compose import COMMIT, SERVER_IMAGE
from support.containers import Container, registry_csv
from support.data import ROOT
from underseal_core.protocol import gateway_config as names
from underseal_core.protocol.manifest import Node
from underseal_net import server
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox.hardware import Factory, Vm, image, vendors
from underseal_sandbox.parties.model import StandIn
from underseal_sandbox.parties.secretvm import SimulatedSecretVm

WEIGHTS = b"GGUF of a stand-in"
VENDORS, HUB, LOG, RELAY = (f"127.0.0.1:{port}" for port in (8001, 8002, 8090, 8080))
NETWORK = """
link set lo up
address add 172.17.0.1/32 dev lo
link add internal type veth peer name bridge
address add 10.213.1.2/29 dev internal
address add 10.213.1.3/32 dev bridge
link set internal up
link set bridge up
"""


async def hub(request):
    return web.Response(body=WEIGHTS)


async def listening(process, address):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            _, writer = await asyncio.open_connection(*address.split(":"))
        except OSError:
            await asyncio.sleep(0.1)
        else:
            return writer.close()
    raise SystemExit(f"nothing came to listen on {address}")


async def main(dist, work):
    subprocess.run(["ip", "-batch", "-"], input=NETWORK, text=True, check=True)
    gateway, relay, publisher = (
        Container(dist, name, work) for name in ("gateway", "relay", "publisher")
    )
    shared, log, weights = work / "shared", work / "log", work / "weights"
    factory, row = Factory.generate(), image("tdx", gpu=True)
    Publisher.create(
        log,
        origin="log.example",
        relay=f"http://{RELAY}",
        nodes=[Node("one", Vm(factory, "tdx", "chip", b"").hardware_id)],
        log_url=f"http://{LOG}",
        simulated=factory.roots,
    )
    shutil.copytree(ROOT / "sandbox/underseal_sandbox", shared / "underseal_sandbox")
    shutil.copy(Path(__file__).with_name("simulated_gateway.py"), shared)
    (shared / "hardware.json").write_bytes(factory.to_bytes())
    (shared / "model.gguf").write_bytes(WEIGHTS)
    (shared / "tdx.csv").write_text(registry_csv(row))
    weights.mkdir()
    subprocess.run(["chown", "-R", "65532:65532", log, weights], check=True)
    volumes = [f"{shared}:/shared:ro"]

    def publish(words):
        return publisher.command(words.split(), [*volumes, f"{log}:/var/lib/underseal"])

    # With another owner, the folder looks like a copy.
    subprocess.check_output(publish("recover --assume-newest --dir /var/lib/underseal"))
    compose = subprocess.check_output(
        publish(
            "compose --platform scrt-tdx --gpu --server llama.cpp --model stand-in"
            f" --weights /shared/model.gguf --weights-url http://{HUB}/model.gguf"
            f" --gateway-image {gateway.reference} --server-image {SERVER_IMAGE}"
            " --service /var/lib/underseal/service.toml"
        )
    )
    (shared / "node.yaml").write_bytes(compose)
    services = yaml.safe_load(compose)["services"]
    release = f"release /shared/node.yaml --name one --commit {COMMIT} --registry /shared/tdx.csv"
    subprocess.check_output(publish(f"{release} --dir /var/lib/underseal"))
    await listening(
        subprocess.Popen(publish("serve --dir /var/lib/underseal"), stdout=sys.stderr), LOG
    )

    authority = trustme.CA()
    certificate = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path(shared / "gateways.crt")
    (shared / "credential").write_text("the-relay")
    (shared / "relay.toml").write_text(
        'version = 1\nworkers = 2\ncredential_file = "credential"\n'
        'gateway_ca_file = "gateways.crt"\n'
        '[nodes]\none = "https://localhost:8443/.well-known/ohttp-gateway"\n'
    )
    relaying = subprocess.Popen(
        relay.command(["--config=/shared/relay.toml"], volumes), stdout=sys.stderr
    )

    machine = SimulatedSecretVm(
        Vm(factory, "tdx", "chip", compose, image=row), factory, model_url=None
    )
    async with AsyncExitStack() as stack:
        for party in (
            server.serve(vendors.handler(factory), VENDORS, drain_time=0),
            server.serve(hub, HUB, drain_time=0),
            server.serve(StandIn().handle, "10.213.1.3:8080", drain_time=0),
            machine.running(None, "172.17.0.1:29343"),
        ):
            await stack.enter_async_context(party)

        fetch = services["weights-1"]
        first, *words = *fetch["entrypoint"], *fetch["command"]
        fetching = gateway.command(
            words, [f"{weights}:/weights"], user=fetch["user"], program=first
        )
        await asyncio.to_thread(subprocess.run, fetching, check=True)

        environment = services["gateway"]["environment"] | {
            names.ENV_TLS_CERTIFICATE: certificate.cert_chain_pems[0].bytes().decode(),
            names.ENV_TLS_KEY: certificate.private_key_pem.bytes().decode(),
            names.ENV_RELAY_CREDENTIAL: "the-relay",
        }
        serving = gateway.command(
            ["-IB", "/shared/simulated_gateway.py", f"http://{VENDORS}"],
            volumes,
            user=services["gateway"]["user"],
            environment=environment,
            program="python3.11",
        )
        await listening(subprocess.Popen(serving, stdout=sys.stderr), "127.0.0.1:8443")
        await listening(relaying, RELAY)

        def client(*words):
            command = [sys.executable, "-m", "underseal", *words, f"--service={log}/service.toml"]
            return asyncio.to_thread(subprocess.check_output, command, text=True)

        result = {
            "report": json.loads(await client("verify", "--json")),
            "answer": await client("chat", "What is the capital of France?"),
            "weights": (weights / "model.gguf").read_bytes() == WEIGHTS,
            "written": [path for each in (gateway, relay, publisher) for path in each.written()],
        }
    print(json.dumps(result))


asyncio.run(main(*map(Path, sys.argv[1:])))
