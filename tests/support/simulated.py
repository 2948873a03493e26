"""The simulated parts of a `Deployment`, as programs.

With a folder, it serves the vendors and each node's attest server. With a node's name too, it is
the real `underseal-gateway` command on that node's simulated chip.
"""

import os
import sys
import time
from contextlib import AsyncExitStack
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_gateway import __main__
from underseal_gateway.evidence import attester
from underseal_gateway.monitoring import metrics, vitals
from underseal_net import server
from underseal_net.remote.vendors import Vendors, VendorUrls
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_sandbox import prepare
from underseal_sandbox.hardware import Vm, vendors
from underseal_sandbox.parties.secretvm import SimulatedSecretVm
from underseal_sandbox.plan import Plan


def known_key(key_id, kem_id):
    """A key that a test holds too, so that it can read what the gateway reads."""
    return GatewayKey.from_private_bytes(key_id, kem_id, sha256(bytes([key_id])).digest())


class Slow(NamedTuple):
    vm: Vm
    seconds: float

    def quote(self, report_data):
        time.sleep(self.seconds)
        return self.vm.quote(report_data)


async def hardware(plan):
    factory = prepare.factory_of(plan)
    async with AsyncExitStack() as stack:
        serving = server.serve(vendors.handler(factory), plan.listen("vendors"))
        await stack.enter_async_context(serving)
        for node in plan.nodes:
            vm = prepare.node_vm(plan, factory, node)
            machine = SimulatedSecretVm(vm, factory, model_url=None, gpu=plan.options.own_gpu)
            await stack.enter_async_context(machine.running(None, plan.listen(f"attest-{node}")))
        print("ready", flush=True)
        await server.terminated()


def gateway(plan, node):
    factory = prepare.factory_of(plan)
    vm, urls = prepare.node_vm(plan, factory, node), VendorUrls.under(plan.url("vendors"))
    provider = Slow(vm, float(os.environ.get("QUOTE_SECONDS", 0)))
    attester.real_platform = lambda _: attester.Platform(
        provider, Vendors(PoolFetcher(), urls), factory.roots
    )
    if os.environ.get("KNOWN_KEYS"):
        GatewayKey.generate = known_key
    if seconds := os.environ.get("VITALS_SECONDS"):
        metrics.PERIOD = vitals.INTERVAL = float(seconds)
    sys.argv[1:] = ["--config", f"{node}.toml"]
    __main__.main()


if __name__ == "__main__":
    loaded = Plan.load(Path(sys.argv[1]))
    if sys.argv[2:]:
        gateway(loaded, sys.argv[2])
    else:
        server.run(hardware(loaded))
