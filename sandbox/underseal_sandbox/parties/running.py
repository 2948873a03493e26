"""Each party of a sandbox, as a block that runs it. The same code serves a thread or a process."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from msgspec.structs import replace

from underseal_net import server
from underseal_publisher.issuer.server import issuing
from underseal_publisher.log.publisher import Publisher
from underseal_publisher.log.server import running, serving
from underseal_relay import relay
from underseal_relay.config import RelayConfig
from underseal_sandbox import prepare
from underseal_sandbox.hardware import Vm, image, vendors
from underseal_sandbox.parties import faults, node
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
        return node.running(plan, name)
    if name.startswith("model"):
        return _model(plan, name)
    return {"log": _log, "relay": _relay, "backend": _backend}[name](plan)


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
async def _model(plan: Plan, name: str) -> AsyncIterator[StandIn]:
    model = StandIn(plan.options.delay, plan.options.slots)
    async with server.serve(model.handle, plan.listen(name), drain_time=0):
        yield model


def _backend(plan: Plan) -> AbstractAsyncContextManager[object]:
    factory, platform = prepare.factory_of(plan), plan.options.platform
    chip = "a clone of backend" if plan.options.fault is Fault.FOREIGN_BACKEND else "backend"
    vm = Vm(factory, platform, chip, prepare.backend_compose(plan), image=image(platform, gpu=True))
    machine = SimulatedSecretVm(vm, factory, model_url=plan.model_url)
    return machine.running(plan.listen("backend"), plan.listen("backend-attest"))
