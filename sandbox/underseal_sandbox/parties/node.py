"""A real gateway in a simulated VM, on either platform."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec.structs import replace

from underseal_core.protocol.gateway_config import (
    HardwareConfig,
)
from underseal_gateway import serve
from underseal_gateway.evidence.attester import Attester, Platform
from underseal_gateway.evidence.providers import DstackAgent, QuoteProvider
from underseal_gateway.node import GatewayNode
from underseal_gateway.tokens.redeemer import Redeemer
from underseal_net import server
from underseal_net.remote.vendors import Vendors, VendorUrls
from underseal_net.storage import files
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_sandbox import prepare
from underseal_sandbox.hardware.dstack import DstackVm, boot_events, dstack_image
from underseal_sandbox.parties import faults, twins
from underseal_sandbox.parties.dstack import SimulatedAgent
from underseal_sandbox.parties.secretvm import SimulatedSecretVm
from underseal_sandbox.plan import Fault, Plan, model_of
from underseal_sandbox.ports import reserved

# A gateway on dstack demands a store off its disk. The sandbox never connects to this one.
_USER_CONFIG = b'version = 1\nspent_store = "valkey://sandbox.invalid"\n'
_DRAIN_TIME = 25.0  # Less than a real node's, so that a forgotten stream does not hold up a test.


@asynccontextmanager
async def running(plan: Plan, name: str) -> AsyncIterator[GatewayNode]:
    if plan.options.fault is not Fault.TWIN_NODE:
        async with _gateway(plan, name, plan.listen(name)) as node:
            yield node
        return
    async with AsyncExitStack() as stack:
        addresses = [f"127.0.0.1:{stack.enter_context(reserved())}" for _ in range(twins.COPIES)]
        copies = [await stack.enter_async_context(_gateway(plan, name, at)) for at in addresses]
        host = twins.TwinHost([f"http://{address}" for address in addresses])
        async with server.serve(host.handle, plan.listen(name), drain_time=0):
            yield copies[0]


@asynccontextmanager
async def _gateway(plan: Plan, name: str, listen: str) -> AsyncIterator[GatewayNode]:
    fault, dstack = plan.options.fault, plan.options.workload == "dstack"
    config = prepare.gateway_config(plan, prepare.backend_compose(plan))
    # One file for all nodes, or a token could be spent once at each.
    tokens = config.tokens and replace(config.tokens, sqlite=str(plan.path("spent.sqlite")))
    if plan.options.own_models:
        own = (replace(model, api_url=plan.url(model_of(name))) for model in config.models)
        config = replace(config, models=tuple(own))
    async with _booted(plan, name) as (hardware, platform):
        config = replace(
            config, listen=listen, hardware=hardware, tokens=config.tokens if dstack else tokens
        )
        node = (faults.NODES.get(fault, GatewayNode) if fault else GatewayNode)(
            config, platform, {}
        )
        if tokens and dstack:
            node.redeemer = Redeemer(tokens, None, config.log.key)
        if fault in faults.STOP_AN_HONEST_GATEWAY:
            node.attester = faults.CarelessAttester(config, platform)
        if isinstance(node, faults.BorrowingNode):
            async with _booted(plan, name) as (twin_hardware, twin_platform):
                twin = Attester(replace(config, hardware=twin_hardware), twin_platform)
                await twin.start()
                await twin_platform.vendors.aclose()
            node.borrowed = twin.gpu
        async with serve.running(node, _DRAIN_TIME):
            yield node


@asynccontextmanager
async def _booted(plan: Plan, name: str) -> AsyncIterator[tuple[HardwareConfig, Platform]]:
    """Boots a VM on the node's machine, and yields what a gateway in it is given."""
    options, factory, fault = plan.options, prepare.factory_of(plan), plan.options.fault
    chip = f"a clone of {name}" if fault is Fault.FOREIGN_NODE else name
    compose, gpu = files.read(plan.compose_path(name)), options.own_gpu
    flaws = {"debug": fault is Fault.DEBUG_ENABLED, "outdated": fault is Fault.OUTDATED_TCB}
    good_gpu = fault is not Fault.BAD_GPU
    vendors = Vendors(PoolFetcher(), VendorUrls.under(plan.url("vendors")))

    def hardware_of(vm: QuoteProvider) -> QuoteProvider:
        return faults.Forger(vm) if fault is Fault.FORGED_QUOTE else vm

    if options.workload == "dstack":
        events = boot_events(compose, gpu=gpu, kept_disk=fault is Fault.UNMEASURED_BOOT)
        guest = DstackVm(factory, chip, events, dstack_image(gpu=gpu), **flaws)
        agent = SimulatedAgent(guest, quote=hardware_of(guest).quote, good_gpu=good_gpu)
        async with agent.running():
            user_config = agent.socket.with_name("user-config")
            user_config.write_bytes(_USER_CONFIG)
            platform = Platform(DstackAgent(agent.socket), vendors, factory.roots, user_config)
            yield HardwareConfig("dstack", gpu=gpu), platform
    else:
        vm = prepare.node_vm(plan, factory, chip, compose, **flaws)
        machine = SimulatedSecretVm(vm, factory, model_url=None, gpu=gpu, good_gpu=good_gpu)
        async with machine.running(None, "127.0.0.1:0"):
            # The provider that this names is never opened: the platform has the simulated one.
            hardware = HardwareConfig("configfs-tsm", machine.attest_url, gpu)
            yield hardware, Platform(hardware_of(vm), vendors, factory.roots)
