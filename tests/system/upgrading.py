"""Commit 10234b1 runs a service by its own guides, which then takes the changelog's upgrade steps.

Every block is from that commit's pages, whichever code runs it. It needs namespaces, as
`following_guides` does.
"""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

from support.containers import registry_csv
from support.data import ROOT
from support.pages import Reader
from system.following_guides import a_sandbox
from system.guide_scene import (
    ANSWER,
    FACTORY,
    IMAGE,
    PLACEHOLDERS,
    Machine,
    eventually,
    hand,
    on_simulated_hardware,
    provide,
    surroundings,
)
from underseal_sandbox.parties.model import StandIn

RELEASED = "10234b1"
FOLDERS = "client", "core", "gateway", "publisher", "relay", "sandbox", "tests"
NAMES = "node-1", "node-2"
CHAT = "chat --service service.toml"
TRUSTING = {"--service": "--trust-operator --trust-publisher --service"}


def check_out(folder):
    folder.mkdir()
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASED])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    (folder / ".cache").symlink_to(ROOT / ".cache")
    return {"PYTHONPATH": ":".join(str(folder / name) for name in FOLDERS)}


async def restart(reader, command, line):
    pid = f"$(cat {command}.pid)"
    await reader.shell(
        f"kill {pid}; while grep -qs underseal /proc/{pid}/cmdline; do sleep .1; done"
    )
    await reader.start(line)


async def launch(publisher, operator, relay, app, released):
    await publisher.run("underseal-publisher init")
    on_simulated_hardware(publisher)
    hand(publisher, "service.toml", operator, relay, app)
    await relay.run("openssl rand")
    hand(relay, "credential", operator)
    await operator.run("> node.yaml")
    await operator.run("> doctor.yaml")
    (operator.folder / "hardware.json").write_bytes(FACTORY.to_bytes())
    gateways = []
    for number, name in enumerate(NAMES, 1):
        await operator.run("openssl req", instead={"node-1": name})
        hand(operator, f"{name}.crt", relay)
        gateway = await asyncio.create_subprocess_exec(
            *(sys.executable, Path(__file__).with_name("released_gateway.py"), name, released),
            cwd=operator.folder,
            env=operator.variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        hardware_id = await gateway.stdout.readline()
        publisher.variables[f"HARDWARE_ID_{number}"] = hardware_id.decode().strip()
        gateways.append(gateway)
    hand(operator, "node.yaml", publisher)
    await publisher.run("--name v1")
    for gateway in gateways:
        gateway.stdin.write(b"\n")
        assert await gateway.stdout.readline() == b"serving\n"
    await relay.run("cat > relay.toml")
    for each in (publisher, app):
        assert ANSWER in await each.run(CHAT)
    return gateways


async def a_service(reader, released, old):
    pages = "publisher", "node-operator", "relay-operator", "README"
    publisher, operator, relay, readme = everyone = list(map(reader, pages))
    app = reader("app-developer", "app")
    provide(publisher, operator, relay, readme, app)
    for each in (*everyone, app):
        each.variables |= old
    gateways = await launch(publisher, operator, relay, app, released)
    hand(publisher, "service.toml", readme)
    assert ANSWER in await readme.run("import underseal")

    # The publisher and the relay go first, and the old app notices nothing.
    for each in everyone:
        del each.variables["PYTHONPATH"]
    await restart(publisher, "underseal-publisher", "underseal-publisher serve")
    await restart(relay, "underseal-relay", "underseal-relay --config relay.toml")
    assert ANSWER in await app.run(CHAT)
    assert "must upgrade the gateway" in await readme.run("import underseal", 1)

    await operator.run("> node-v2.yaml")
    hand(operator, "node-v2.yaml", publisher)
    (publisher.folder / "tdx.csv").write_text(registry_csv(IMAGE))
    await publisher.run("--name v2")
    machines = [Machine(name, operator.folder) for name in NAMES]
    for gateway, machine in zip(gateways, machines, strict=True):
        gateway.stdin.close()
        assert await gateway.wait() == 0
        await machine.deploy("node-v2.yaml")
    assert "Upgrade Required" in await app.run(CHAT, 1)

    del app.variables["PYTHONPATH"]
    assert ANSWER in await app.run(CHAT, instead=TRUSTING)
    trusting = {'.toml")': '.toml", trust_operator=True, trust_publisher=True)'}
    assert ANSWER in await readme.run("import underseal", instead=trusting)
    await publisher.run("revoke v1")
    assert ANSWER in await eventually(lambda: publisher.run(CHAT))
    report = json.loads(await app.shell("underseal verify --json --service service.toml"))
    assert [node["name"] for node in report["nodes"]] == list(NAMES)
    await asyncio.gather(*(machine.running.aclose() for machine in machines))


async def main(work):
    released = work / "released"
    old = check_out(released)

    def reader(page, folder=None):
        return Reader(page, work / (folder or page), PLACEHOLDERS, set(), released)

    async with surroundings(StandIn()):
        await asyncio.gather(
            a_sandbox(reader, reader("app-developer")), a_service(reader, released, old)
        )


asyncio.run(main(Path(sys.argv[1])))
