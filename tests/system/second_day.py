"""The guides, through a launch, an upgrade of three nodes, a revocation and a restore.

The log, the relay and each gateway are processes. One app sends prompts all the while, and each
must be answered whole and reach the model once. It needs namespaces, as `following_guides` does.
"""

import asyncio
import itertools
import json
import re
import ssl
import sys
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import msgspec
import tomli_w
from msgspec.structs import replace

import underseal
from support.pages import Reader
from support.service import CHAT
from system.guide_scene import (
    FACTORY,
    PLACEHOLDERS,
    VENDORS,
    Machine,
    eventually,
    hand,
    on_simulated_hardware,
    provide,
    surroundings,
)
from underseal._session import relay as relay_rules
from underseal_core.protocol.gateway_config import ENV_CONFIG
from underseal_publisher.compose.generate import _without_none
from underseal_sandbox.parties.model import StandIn

NAMES = "node-1", "node-2", "node-3"
AT_ONCE = 6
# The guides show two nodes.
THIRD = {
    "--node node-2": "--node node-2 --node node-3 --min-nodes 2",
    "underseal-publisher show": (
        'underseal-publisher node add node-3 "$HARDWARE_ID_3"\nunderseal-publisher show'
    ),
    "node-2.crt >": "node-2.crt node-3.crt >",
    "[nodes]\n": '[nodes]\nnode-3 = "https://node-3.example/.well-known/ohttp-gateway"\n',
}
relay_rules.HUNG = 30  # A busy machine is not a hung node.


class Vm(Machine):
    """Its gateway is a process, which gets SIGTERM when the VM is stopped."""

    async def deploy(self, file):
        await self.running.aclose()
        _, config, platform, _ = await self._boot(file)
        config = replace(config, listen=f"{PLACEHOLDERS[f'{self._name}.example']}:443")
        gateway = await asyncio.create_subprocess_exec(
            *(sys.executable, Path(__file__).with_name("dstack_gateway.py"), self.agent.socket),
            *(platform.user_config, self._folder / "hardware.json", f"http://{VENDORS}"),
            env={ENV_CONFIG: tomli_w.dumps(_without_none(msgspec.to_builtins(config)))},
            stderr=asyncio.subprocess.PIPE,
        )

        async def stop():
            gateway.terminate()
            said = (await gateway.communicate())[1].split()
            assert gateway.returncode == 0, said
            assert b"internal_error" not in said

        while (line := await gateway.stderr.readline()) != b"serving\n":
            print(f"{self._name}: {line.decode()}", end="")
            assert line
        self.running.push_async_callback(stop)


class Load:
    def __init__(self, client):
        self.client, self.answered, self.ending = client, {}, False
        self._numbers = itertools.count()

    async def keep_asking(self):
        while not self.ending:
            number = next(self._numbers)
            mark, stream = f"prompt{number}x", number % 2 == 1
            body = {"model": "smol", "messages": [{"role": "user", "content": mark}]}
            answer = await self.client.post(CHAT, json=body | {"stream": stream})
            assert answer.status_code == 200, answer.text
            assert mark in answer.text
            assert not stream or answer.text.endswith("data: [DONE]\n\n")
            by = (answer.headers[f"underseal-{field}"] for field in ("node", "release"))
            self.answered[mark] = tuple(by)

    async def comes_from(self, names, release):
        """Waits for a new answer from each of these nodes."""
        wanted, before = {(name, release) for name in names}, len(self.answered)
        async with asyncio.timeout(120):
            while not wanted <= set(list(self.answered.values())[before:]):
                await asyncio.sleep(0.05)


async def launch(publisher, operator, relay, vms):
    provide(publisher, operator, relay)
    (operator.folder / "hardware.json").write_bytes(FACTORY.to_bytes())
    await publisher.run("underseal-publisher init", instead=THIRD)
    on_simulated_hardware(publisher)
    hand(publisher, "service.toml", operator, relay)
    await relay.run("openssl rand")
    hand(relay, "credential", operator)
    await operator.run("> app-compose.json")
    await operator.run("> doctor.json")
    for number, (name, vm) in enumerate(vms.items(), 1):
        await operator.run("openssl req", instead={"node-1": name})
        publisher.variables[f"HARDWARE_ID_{number}"] = await vm.hardware_id("doctor.json")
        hand(operator, f"{name}.crt", relay)
    hand(operator, "app-compose.json", publisher)
    await publisher.run("dstack-registry")
    await publisher.run("--name v1", instead=THIRD)
    for vm in vms.values():
        await vm.deploy("app-compose.json")
    await relay.run("cat > relay.toml", instead=THIRD)


async def upgrade(publisher, operator, vms, load):
    await operator.run("> app-compose-v2.json")
    hand(operator, "app-compose-v2.json", publisher)
    assert "node-1, node-2, node-3: will keep serving release v1" in await publisher.run(
        "--name v2"
    )
    for name, vm in vms.items():
        await vm.deploy("app-compose-v2.json")
        await operator.run("/healthz", instead={"node-1": name})
        if name == "node-1":  # That would leave one machine, and clients need two.
            assert "add --force" in await publisher.run("revoke v1", 2)
        await load.comes_from([name], "v2")


async def restore(publisher, restored):
    async def nodes_have_the_revocation():
        seen = await publisher.shell("underseal-publisher recover --dry-run")
        assert len(set(re.findall(r"has (?:seen )?(\d+)", seen))) == 1

    await eventually(nodes_have_the_revocation)
    await publisher.shell("kill -KILL $(cat underseal-publisher.pid); rm -r log private")
    restored.variables = publisher.variables
    skipping = {"underseal-publisher recover\n": "", "publisher serve": "publisher  serve"}
    assert "Nothing was signed" in await restored.run("tar -xf", 1, instead=skipping)
    await restored.shell("rm -r ./*")
    assert "- release v1" in await restored.run("tar -xf")

    hand(publisher, "app-compose.json app-compose-v2.json dstack.json", restored)
    assert "never comes back" in await restored.run("--name v1", 2)
    assert "is in force" in await restored.run("--name v2")
    await restored.shell(
        "underseal-publisher monitor --service service.toml --registry dstack.json"
    )


async def main(work):
    pages = "publisher", "node-operator", "relay-operator"
    publisher, operator, relay = (Reader(page, work / page, PLACEHOLDERS, set()) for page in pages)
    restored = Reader("publisher", work / "restored", PLACEHOLDERS, set())
    model, vms = StandIn(delay=0.05), {name: Vm(name, operator.folder) for name in NAMES}
    async with surroundings(model), AsyncExitStack() as stack:
        await launch(publisher, operator, relay, vms)
        tls = ssl.create_default_context(cafile=relay.variables["SSL_CERT_FILE"])
        client = underseal.AsyncClient(relay.folder / "service.toml", tls=tls)
        load = Load(await stack.enter_async_context(client))
        async with asyncio.TaskGroup() as tasks:
            for _ in range(AT_ONCE):
                tasks.create_task(load.keep_asking())
            await load.comes_from(NAMES, "v1")
            await upgrade(publisher, operator, vms, load)
            await publisher.run("tar -cf")
            assert "node-3: will keep serving release v2" in await publisher.run("revoke v1")
            await restore(publisher, restored)
            await load.comes_from(NAMES, "v2")
            load.ending = True

        # The app that saw the old folder's entries finds the new one's on the same history.
        async def all_follow_the_restored_log():
            report = await client.report()
            assert report.ok, report
            logs = [c.detail for node in report.nodes for c in node.checks if c.name == "log"]
            assert [detail.split()[1] for detail in logs] == ["7"] * 3

        await eventually(all_follow_the_restored_log)
        await asyncio.gather(*(vm.running.aclose() for vm in vms.values()))
    posted = (json.loads(each.body) for each in model.received if each.method == "POST")
    ran = Counter(body["messages"][0]["content"] for body in posted if "messages" in body)
    assert ran == dict.fromkeys(load.answered, 1)
    print(f"{len(ran):,} prompts: {sorted(Counter(load.answered.values()).items())}")


asyncio.run(main(Path(sys.argv[1])))
