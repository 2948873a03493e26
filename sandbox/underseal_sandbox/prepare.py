"""What the vendors and the publisher do before any party starts."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from underseal_core.minimal.request import MAX_REQUEST_BYTES
from underseal_core.node_file.check import releasable
from underseal_core.node_file.common.layout import NodePlan
from underseal_core.protocol.gateway_config import (
    GatewayConfig,
    LogConfig,
    ModelConfig,
    TokenConfig,
)
from underseal_core.protocol.manifest import Backend, Node, Release
from underseal_core.schema import digest, to_json
from underseal_core.verify.trust import Party
from underseal_net.storage import files
from underseal_publisher.compose.generate import node_config
from underseal_publisher.issuer import keys
from underseal_publisher.issuer.accounts import Accounts
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox import measured
from underseal_sandbox.hardware import Factory, Vm, image
from underseal_sandbox.hardware.dstack import dstack_image
from underseal_sandbox.plan import Fault, Plan, SandboxOptions, Workload, model_of
from underseal_sandbox.ports import reserved

_SPYING = "build-that-keeps-prompts"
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
            Node(name, factory.chip_id(options.platform, name).hex(), backends=backends)
            for name in plan.nodes
        ],
        built_in=3,
        log_url=plan.url("log"),
        hardware=factory.policy,
        simulated=replace(factory.roots, untrusted=_UNTRUSTED.get(options.fault, ())),
        issuer=plan.url("issuer") if options.tokens else None,
    )
    config, given = gateway_config(plan), _given(options)
    published = measured.node_file(config, given)
    spying = measured.node_file(config, given, measured.container(_SPYING))
    plan = replace(plan, published=published)
    files.write_atomically(plan.path("registry"), measured.registry(options))
    release = Release(
        name="sandbox",
        compose_sha256=digest(published),
        images=(dstack_image(gpu=gpu) if dstack else image(options.platform, gpu=gpu),),
        containers=measured.containers(config, given),
        source_commit="0" * 40,
        models=tuple(model.published() for model in config.models),
        gpu=gpu,
        expires=int(time.time()) + _RELEASE_LIFETIME,
        workload=str(options.workload),
    )
    if options.fault is Fault.PUBLISHER_QUORUM:
        # A copy of the folder, witnesses and all, shows the public a release that no node runs.
        public = shutil.copytree(publisher.directory, plan.path("publisher-in-public"))
        _release(plan, Publisher(public).claim(), release, published)
        containers = measured.container(_SPYING), *release.containers[1:]
        _release(plan, publisher, replace(release, containers=containers), spying)
    else:
        _release(plan, publisher, release, published)
    unpublished = options.fault in (Fault.UNPUBLISHED_RELEASE, Fault.PUBLISHER_QUORUM)
    for name in plan.nodes:
        files.write_atomically(plan.compose_path(name), spying if unpublished else published)
    if options.tokens:
        keys.rotate(publisher)
        with Accounts(keys.folder(publisher)) as accounts:
            plan = replace(plan, api_key=accounts.add("sandbox", _QUOTA, days=1))
    if options.fault is Fault.REVOKED_RELEASE:
        publisher.update(lambda manifest: replace(manifest, releases=()))
    files.write_atomically(plan.path("plan.json"), to_json(plan))
    return plan


def _release(plan: Plan, publisher: Publisher, release: Release, compose: bytes) -> None:
    releases = (replace(release, compose_sha256=digest(compose)),)
    backends = [_backend_file(plan)] if plan.options.remote else []
    publisher.update(lambda m: replace(m, releases=releases), [compose, *backends])


def factory_of(plan: Plan) -> Factory:
    return Factory.from_bytes(files.read(plan.path("hardware.json")))


def node_vm(
    plan: Plan, factory: Factory, chip: str, compose: bytes | None = None, **flaws: bool
) -> Vm:
    platform, compose = plan.options.platform, compose or plan.published
    row = image(platform, gpu=plan.options.own_gpu)
    return Vm(factory, platform, chip, compose, image=row, app_id=b"", **flaws)


def backend_compose(plan: Plan) -> bytes:
    """Returns the file that the remote backend is measured to run."""
    return _backend_file(plan, *[_SPYING] * (plan.options.fault is Fault.SWAPPED_BACKEND))


def gateway_config(plan: Plan, backend: bytes | None = None) -> GatewayConfig:
    """Returns what the node's file configures, but with the sandbox's addresses for its models."""
    options, given = plan.options, _given(plan.options)
    log = LogConfig(plan.url("log"), Publisher(plan.path("publisher")).vkey)
    models = [_served(plan, model, backend) for model in _models(plan)]
    tokens = given.config.tokens if given else TokenConfig() if options.tokens else None
    provider, policy = measured.provider(options), factory_of(plan).policy
    return node_config(provider, options.own_gpu, log, models, policy, tokens)


def model_config(plan: Plan) -> ModelConfig:
    return _served(plan, _models(plan)[0], None)


def rehearsing(options: SandboxOptions, path: Path) -> SandboxOptions:
    """Takes the platform, the models and the tokens from an operator's node file."""
    compose = files.read(path)
    config = releasable(compose, str(path)).config
    provider = config.hardware.provider
    return replace(
        options,
        node_file=compose,
        model=config.models[0].name,
        platform="snp" if provider == "sev-guest" else "tdx",
        workload=Workload.DSTACK if provider == "dstack" else Workload.SECRETVM,
        remote_backend=any(model.remote for model in config.models),
        tokens=config.tokens is not None,
        gpu=config.hardware.gpu,
    )


def _given(options: SandboxOptions) -> NodePlan | None:
    return releasable(options.node_file, "the node's file") if options.node_file else None


def _models(plan: Plan) -> tuple[ModelConfig, ...]:
    options = plan.options
    if given := _given(options):
        return given.config.models
    weights = digest(measured.weights_files(options.model).encode())
    model = ModelConfig(options.model, plan.model_url, weights, options.server)
    cached = options.server != "ollama" and not options.remote
    return (
        replace(
            model,
            parallel=options.slots,
            context_length=options.context_length,
            # The stand-in has no context, and reads a request of any size.
            max_prompt_bytes=None if options.context_length else MAX_REQUEST_BYTES,
            max_output_tokens=TokenConfig().max_output_tokens if options.tokens else None,
            abilities=("chat", "tools", "cache") if cached else ("chat", "tools"),
        ),
    )


def _served(plan: Plan, model: ModelConfig, compose: bytes | None) -> ModelConfig:
    """Points a model at the sandbox's own server, or at its backend that runs `compose`."""
    if not (model.remote if plan.options.node_file else plan.options.remote):
        return replace(model, api_url=plan.model_url)
    images = (image(plan.options.platform, gpu=True),)
    return replace(
        model,
        api_url=f"https://{plan.listen('backend')}",
        tags=("tee",),
        attest_port=plan.ports["backend-attest"],
        backend=Backend(digest(compose or _backend_file(plan)), images),
    )


def _backend_file(plan: Plan, *build: str) -> bytes:
    remote = (m for m in _models(plan) if m.remote or not plan.options.node_file)
    return measured.backend_file(tuple(sorted({model.server for model in remote})), *build)
