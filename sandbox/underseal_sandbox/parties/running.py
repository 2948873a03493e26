"""Each party of a sandbox, as a block that runs it. The same code serves a thread or a process."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from msgspec.structs import replace

from underseal_core.protocol.gateway_config import (
    GatewayConfig,
    HardwareConfig,
    LogConfig,
    TokenConfig,
)
from underseal_gateway import serve
from underseal_gateway.evidence.attester import Platform
from underseal_gateway.node import GatewayNode
from underseal_net import server
from underseal_net.remote.vendors import Vendors, VendorUrls
from underseal_net.storage import files
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_publisher.issuer.server import issuing
from underseal_publisher.log.publisher import Publisher
from underseal_publisher.log.server import running, serving
from underseal_relay import relay
from underseal_relay.config import RelayConfig
from underseal_sandbox import prepare
from underseal_sandbox.hardware import Vm, image, vendors
from underseal_sandbox.parties import faults
from underseal_sandbox.parties.model import StandIn
from underseal_sandbox.parties.secretvm import SimulatedSecretVm
from underseal_sandbox.plan import Fault, Plan


def party(plan: Plan, name: str) -> AbstractAsyncContextManager[object]:
    match name:
        case "vendors":
            return server.serve(vendors.handler(prepare.factory_of(plan)), plan.listen(name))
        case "issuer":
            return issuing(Publisher(plan.path("publisher")), plan.listen(name))
    if name in plan.nodes:
        return _node(plan, name)
    return {"log": _log, "relay": _relay, "model": _model, "backend": _backend}[name](plan)


def _log(plan: Plan) -> AbstractAsyncContextManager[object]:
    publisher, fault = Publisher(plan.path("publisher")), plan.options.fault
    if fault is Fault.UNWITNESSED_LOG or fault is Fault.STALE_CHECKPOINT:
        faults.spoil_log(publisher, fault)
        return serving(publisher.log_directory, plan.listen("log"))
    return running(publisher, plan.listen("log"))


def _relay(plan: Plan) -> AbstractAsyncContextManager[object]:
    nodes = {name: plan.gateway_url(name) for name in plan.nodes}
    config, rate = RelayConfig(1, nodes, plan.listen("relay")), plan.options.relay_rate
    return relay.running(config if rate is None else replace(config, rate=rate))


@asynccontextmanager
async def _model(plan: Plan) -> AsyncIterator[StandIn]:
    model = StandIn(plan.options.delay)
    async with server.serve(model.handle, plan.listen("model"), drain_time=0):
        yield model


def _backend(plan: Plan) -> AbstractAsyncContextManager[object]:
    factory, platform = prepare.factory_of(plan), plan.options.platform
    vm = Vm(factory, platform, "backend", _backend_compose(plan), image=image(platform, gpu=True))
    machine = SimulatedSecretVm(vm, factory, model_url=plan.model_url)
    return machine.running(plan.listen("backend"), plan.listen("backend-attest"))


def _backend_compose(plan: Plan) -> bytes:
    swapped = plan.options.fault is Fault.SWAPPED_BACKEND
    return prepare.UNPUBLISHED_COMPOSE if swapped else prepare.BACKEND_COMPOSE


@asynccontextmanager
async def _node(plan: Plan, name: str) -> AsyncIterator[GatewayNode]:
    options, factory, fault = plan.options, prepare.factory_of(plan), plan.options.fault
    vm = prepare.node_vm(
        plan,
        factory,
        f"a clone of {name}" if fault is Fault.FOREIGN_NODE else name,
        files.read(plan.compose_path(name)),
        debug=fault is Fault.DEBUG_ENABLED,
        outdated=fault is Fault.OUTDATED_TCB,
    )
    provider = faults.Forger(vm) if fault is Fault.FORGED_QUOTE else vm
    platform = Platform(
        provider, Vendors(PoolFetcher(), VendorUrls.under(plan.url("vendors"))), factory.roots
    )
    gpu = options.own_gpu
    machine = SimulatedSecretVm(
        vm, factory, model_url=None, gpu=gpu, good_gpu=fault is not Fault.BAD_GPU
    )
    async with machine.running(None, "127.0.0.1:0"):
        config = GatewayConfig(
            version=1,
            listen=plan.listen(name),
            # The provider that this names is never opened: `platform` has the simulated one.
            hardware=HardwareConfig("configfs-tsm", machine.attest_url, gpu),
            log=LogConfig(plan.url("log"), Publisher(plan.path("publisher")).vkey),
            models=(prepare.model_config(plan, _backend_compose(plan)),),
            policy=factory.policy,
            # One file for all nodes, or a token could be spent once at each.
            tokens=TokenConfig(str(plan.path("spent.sqlite"))) if options.tokens else None,
        )
        node = (faults.NODES.get(fault, GatewayNode) if fault else GatewayNode)(
            config, platform, {}
        )
        if fault is Fault.BAD_GPU:
            node.attester = faults.CarelessAttester(config, platform)
        async with serve.running(node, config.listen):
            yield node
