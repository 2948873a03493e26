"""Four people follow the guides, hand each other files, and bring up one service.

It needs network and process namespaces of its own: the guides' ports are fixed, and what they start
must end with this script. It prints a transcript, and writes down which blocks it ran.
"""

import asyncio
import json
import re
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from support.pages import Reader
from system.guide_scene import (
    ANSWER,
    PLACEHOLDERS,
    Machine,
    eventually,
    hand,
    on_simulated_hardware,
    provide,
    surroundings,
)
from underseal_core.protocol.constants import GATEWAY_PATH
from underseal_sandbox.parties.model import StandIn


async def a_service(reader, app, stack):
    publisher, operator, relay = map(reader, ("publisher", "node-operator", "relay-operator"))
    readme = reader("README")
    one, two = (Machine(name, operator.folder) for name in ("node-1", "node-2"))
    for machine in (one, two):
        await stack.enter_async_context(machine.running)

    provide(publisher, operator, relay, app, readme)
    await publisher.run("underseal-publisher init")
    on_simulated_hardware(publisher)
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
    ran = set()

    def reader(page):
        return Reader(page, work / page, PLACEHOLDERS, ran)

    async def service():
        async with AsyncExitStack() as stack:
            await a_service(reader, app, stack)

    app = reader("app-developer")
    async with surroundings(StandIn()):
        await asyncio.gather(a_sandbox(reader, app), service())
    (work / "ran.json").write_text(json.dumps([[block.page, block.number] for block in ran]))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
