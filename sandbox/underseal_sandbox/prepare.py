"""What the vendors and the publisher do before any party starts."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from underseal_core.protocol.gateway_config import ModelConfig
from underseal_core.protocol.manifest import Backend, Node, Release
from underseal_core.schema import digest, to_json
from underseal_core.verify.trust import Party
from underseal_net.storage import files
from underseal_publisher.issuer import keys
from underseal_publisher.issuer.accounts import Accounts
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox.hardware import Factory, Vm, image
from underseal_sandbox.hardware.dstack import dstack_image
from underseal_sandbox.plan import Fault, Plan, SandboxOptions, model_of
from underseal_sandbox.ports import reserved

# Only their digests matter here: nothing in a sandbox runs from a compose file.
GATEWAY_COMPOSE = b"# The sandbox's gateway, on simulated hardware.\n"
BACKEND_COMPOSE = b"# The sandbox's model server, on simulated hardware.\n"
UNPUBLISHED_COMPOSE = b"# A build that keeps a copy of each prompt.\n"

_RELEASE_LIFETIME = 365 * 86400
_QUOTA = 1_000_000
# No evidence gives these faults away, so the client is only told to judge as on real hardware.
_UNTRUSTED: dict[Fault | None, tuple[Party, ...]] = {
    Fault.UNMEASURED_BOOT: ("operator",),
    Fault.PUBLISHER_QUORUM: ("publisher",),
}


@contextmanager
def prepared(folder: Path, options: SandboxOptions) -> Iterator[Plan]:
    """Publishes a service and yields its plan, whose ports are reserved until the block ends."""
    nodes = [f"node-{number + 1}" for number in range(options.nodes)]
    names = ["vendors", "log", "issuer", "model", "backend", "backend-attest", "relay", *nodes]
    names += map(model_of, nodes if options.own_models else ())
    with ExitStack() as stack:
        ports = {name: stack.enter_context(reserved()) for name in names}
        yield _publish(Plan(options, str(folder), ports))


def _publish(plan: Plan) -> Plan:
    options, factory = plan.options, Factory.generate()
    files.write_atomically(plan.path("hardware.json"), factory.to_bytes())
    backends = (factory.chip_id(options.platform, "backend").hex(),) if options.remote else ()
    dstack, gpu = options.workload == "dstack", options.own_gpu
    publisher = Publisher.create(
        plan.path("publisher"),
        origin="sandbox.underseal.invalid/log",
        relay=plan.url("relay"),
        nodes=[
            Node(name, node_vm(plan, factory, name).hardware_id, backends=backends)
            for name in plan.nodes
        ],
        built_in=3,
        log_url=plan.url("log"),
        hardware=factory.policy,
        simulated=replace(factory.roots, untrusted=_UNTRUSTED.get(options.fault, ())),
        issuer=plan.url("issuer") if options.tokens else None,
    )
    release = Release(
        name="sandbox",
        compose_sha256=digest(GATEWAY_COMPOSE),
        images=(dstack_image(gpu=gpu) if dstack else image(options.platform, gpu=gpu),),
        containers=(),
        source_commit="",
        models=(model_config(plan).published(),),
        gpu=gpu,
        expires=int(time.time()) + _RELEASE_LIFETIME,
        workload=str(options.workload),
    )
    if options.fault is Fault.PUBLISHER_QUORUM:
        # A copy of the folder, witnesses and all, shows the public a release that no node runs.
        public = shutil.copytree(publisher.directory, plan.path("publisher-in-public"))
        _release(Publisher(public), release, GATEWAY_COMPOSE)
        _release(publisher, release, UNPUBLISHED_COMPOSE)
    else:
        _release(publisher, release, GATEWAY_COMPOSE)
    unpublished = options.fault in (Fault.UNPUBLISHED_RELEASE, Fault.PUBLISHER_QUORUM)
    for name in plan.nodes:
        compose = UNPUBLISHED_COMPOSE if unpublished else GATEWAY_COMPOSE
        files.write_atomically(plan.compose_path(name), compose)
    if options.tokens:
        keys.rotate(publisher)
        with Accounts(keys.folder(publisher)) as accounts:
            plan = replace(plan, api_key=accounts.add("sandbox", _QUOTA, days=1))
    if options.fault is Fault.REVOKED_RELEASE:
        publisher.update(lambda manifest: replace(manifest, releases=()))
    files.write_atomically(plan.path("plan.json"), to_json(plan))
    return plan


def _release(publisher: Publisher, release: Release, compose: bytes) -> None:
    releases = (replace(release, compose_sha256=digest(compose)),)
    publisher.update(lambda m: replace(m, releases=releases), [compose, BACKEND_COMPOSE])


def factory_of(plan: Plan) -> Factory:
    return Factory.from_bytes(files.read(plan.path("hardware.json")))


def node_vm(
    plan: Plan, factory: Factory, chip: str, compose: bytes = GATEWAY_COMPOSE, **flaws: bool
) -> Vm:
    platform = plan.options.platform
    row = image(platform, gpu=plan.options.own_gpu)
    return Vm(factory, platform, chip, compose, image=row, app_id=b"", **flaws)


def backend_compose(plan: Plan) -> bytes:
    swapped = plan.options.fault is Fault.SWAPPED_BACKEND
    return UNPUBLISHED_COMPOSE if swapped else BACKEND_COMPOSE


def model_config(plan: Plan, compose: bytes = BACKEND_COMPOSE) -> ModelConfig:
    options = plan.options
    # The sandbox never sees a model's weights, so the digest stands for its name alone.
    local = ModelConfig(options.model, plan.model_url, digest(options.model.encode()), "llama.cpp")
    local = replace(local, parallel=options.slots)
    if not options.remote:
        return local
    return replace(
        local,
        api_url=f"https://{plan.listen('backend')}",
        tags=("tee",),
        attest_port=plan.ports["backend-attest"],
        backend=Backend(digest(compose), (image(options.platform, gpu=True),)),
    )
