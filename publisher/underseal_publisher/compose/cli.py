"""The `compose` and `check-compose` commands."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args

import typer
from msgspec.structs import replace

from underseal_core.errors import ConfigError
from underseal_core.node_file.check import plan_of, releasable, rewritten
from underseal_core.node_file.common import layout, reasons
from underseal_core.node_file.common.choices import backend_parallel
from underseal_core.node_file.common.compare import IMAGE
from underseal_core.node_file.common.layout import LocalServer
from underseal_core.node_file.common.platform import Hosting, Wanted
from underseal_core.node_file.common.servers import PROFILES, allows, context_of
from underseal_core.node_file.common.settings import loopback_warnings
from underseal_core.node_file.common.yaml_source import Document
from underseal_core.node_file.dstack.node import VERITY_ROOT
from underseal_core.node_file.platforms import PROVIDERS
from underseal_core.node_file.secretvm import select_images
from underseal_core.node_file.secretvm.backend import check_backend
from underseal_core.protocol.gateway_config import LogConfig, ModelConfig, TokenConfig
from underseal_core.protocol.manifest import Ability, Backend, Server
from underseal_core.protocol.service import Service
from underseal_core.schema import digest
from underseal_core.verify.witnesses import policy_of
from underseal_net.monitor.registries import read_registries
from underseal_net.storage.files import load_toml, read
from underseal_publisher.cli.console import warn
from underseal_publisher.compose.generate import described, generate, node_config
from underseal_publisher.compose.weights_digest import weights_digest


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def compose(
    platform: Annotated[Hosting, typer.Option(help="dstack, or where the SecretVM runs.")],
    server: Annotated[Server, typer.Option(help="The model server.")],
    model: Annotated[str, _option("NAME", "The name that apps ask for.")],
    gateway_image: Annotated[str, _option("IMAGE", "From `make images`, as name@sha256:digest.")],
    service: Annotated[Path, _option("FILE", "The service file, for log key and hardware policy.")],
    log_url: Annotated[str | None, _option("URL", "If the service file does not say.")] = None,
    log_mirror: Annotated[
        list[str] | None, _option("URL", "Where else the node reads the log. Repeatable.")
    ] = None,
    weights: Annotated[
        Path | None, _option("PATH", "Your copy: a GGUF, a vLLM folder or an Ollama manifest.")
    ] = None,
    weights_sha256: Annotated[str | None, _option("HEX", "Instead of --weights.")] = None,
    weights_url: Annotated[str | None, _option("URL", "Where a SecretVM fetches them.")] = None,
    verity_root: Annotated[str | None, _option("HEX", "Of their volume, on dstack.")] = None,
    server_image: Annotated[str | None, _option("IMAGE", "As name@sha256:digest.")] = None,
    tune: Annotated[
        list[str] | None,
        _option("NAME[=VALUE]", "A server option, like ctx-size=8192. Repeatable."),
    ] = None,
    ability: Annotated[
        list[str] | None,
        _option("NAME", f"What the model can do: {', '.join(get_args(Ability))}. Repeatable."),
    ] = None,
    max_output_tokens: Annotated[
        int | None, typer.Option(min=1, max=1 << 31, metavar="N", help="A cap on each answer.")
    ] = None,
    projector: Annotated[
        Path | None, _option("FILE", "Your copy of the mmproj GGUF, for images on llama.cpp.")
    ] = None,
    projector_url: Annotated[str | None, _option("URL", "Where a SecretVM fetches it.")] = None,
    gpu: Annotated[
        bool | None, typer.Option(help="Use and attest GPUs. Default: only with --backend-url.")
    ] = None,
    gpu_count: Annotated[
        int | None,
        typer.Option(
            min=1, max=layout.MAX_GPUS, help="On SecretVM. Default: tensor-parallel-size, or 1."
        ),
    ] = None,
    tokens: Annotated[
        Literal["sqlite", "valkey"] | None, typer.Option(help="Require tokens, with this store.")
    ] = None,
    keep_models: Annotated[
        Path | None, _option("FILE", "Also serve the models of this compose file.")
    ] = None,
    backend_url: Annotated[str | None, _option("URL", "The model is on this SecretVM.")] = None,
    backend_compose: Annotated[Path | None, _option("FILE", "The backend's compose file.")] = None,
    backend_registry: Annotated[Path | None, _option("FILE", "Its SecretVM registry.")] = None,
    backend_platform: Annotated[Hosting | None, typer.Option(help="Default: --platform.")] = None,
    backend_version: Annotated[
        list[str] | None, _option("VERSION", "Of its SecretVM image. Default: the newest.")
    ] = None,
) -> None:
    """Print a node's measured file: app-compose.json on dstack, else a compose file."""
    for option, image in (("--gateway-image", gateway_image), ("--server-image", server_image)):
        if image is not None and not IMAGE.fullmatch(image):
            raise ConfigError(f"{option} {image!a}: {reasons.NO_DIGEST}")
    trust = load_toml(service, Service)
    log_party = policy_of(trust.log).logs[0]
    if not (log_url := log_url or log_party.url):
        raise ConfigError(f"{service} gives no address for the log; pass --log-url")
    if weights is not None and weights_sha256 is None:
        sha256, listing = weights_digest(server, weights)
    elif weights is None and weights_sha256 is not None and (server != "vllm" or backend_url):
        sha256, listing = weights_sha256.lower().removeprefix("sha256:"), None
    else:
        raise ConfigError("give --weights or --weights-sha256; a local vLLM needs --weights")

    kept = plan_of(read(keep_models), str(keep_models)) if keep_models else None
    models, servers = (list(kept.config.models), list(kept.servers)) if kept else ([], [])
    node_gpu = bool(kept and kept.config.hardware.gpu)
    local = (server_image, weights_url, tune)
    remote = (backend_url, backend_compose, backend_registry, backend_platform, backend_version)
    on_dstack = platform == "dstack-tdx"
    if kept and on_dstack != (kept.config.hardware.provider == "dstack"):
        raise ConfigError(f"{keep_models} is for another platform, so its models cannot be kept")
    if backend_platform == "dstack-tdx" or (on_dstack and any(remote)):
        raise ConfigError("remote backends exist on SecretVM alone, and so do nodes that use them")
    if on_dstack:
        _require_dstack_options(server_image, verity_root, weights_url, gpu_count)
    elif verity_root:
        raise ConfigError("--verity-root is for dstack; a SecretVM fetches from --weights-url")
    if bool(projector_url) != bool(projector and not on_dstack):
        raise ConfigError("--projector-url goes with --projector, and on SecretVM alone")
    if unknown := set(ability or ()) - set(get_args(Ability)):
        raise ConfigError(f"--ability {min(unknown)!a}: choose from {', '.join(get_args(Ability))}")
    projector_sha256 = weights_digest("llama.cpp", projector)[0] if projector else None
    tuning = _tuning(server, tune)
    try:
        if server_image and (weights_url or verity_root) and not any(remote):
            places = (verity_root or "").lower(), projector_url or ""
            servers.append(LocalServer(server_image, weights_url or "", listing, tuning, *places))
            models.append(ModelConfig(model, layout.api_url(len(servers)), sha256, server))
            node_gpu |= bool(gpu)
        elif backend_url and backend_compose and backend_registry and not any(local):
            provider, backend_gpu = PROVIDERS[backend_platform or platform], gpu is not False
            if provider == "sev-guest" and not trust.hardware.snp_floor:
                raise ConfigError(f"{service}: a backend on SEV-SNP needs hardware.snp_floor")
            known = read_registries(backend_registry)
            images = select_images.select(
                known, Wanted(provider, backend_gpu, backend_version or ())
            )
            text = read(backend_compose)
            backend = Backend(digest(text), images, backend_gpu)
            parallel = backend_parallel(Document(text, str(backend_compose)), server)
            models.append(
                ModelConfig(
                    model, backend_url, sha256, server, ("tee",), (), backend, None, parallel
                )
            )
        else:
            raise ConfigError(
                "give --server-image and --weights-url for a model on the node, or else "
                "--backend-url, --backend-compose and --backend-registry; do not mix the two"
            )
        mirrors = tuple(log_mirror or (kept.config.log.mirrors if kept else ()))
        log = LogConfig(log_url, log_party.key.vkey, mirrors)
        store = TokenConfig(layout.SPENT_STORE if tokens == "sqlite" else None) if tokens else None
        if kept and kept.config.tokens:  # With the caps that it had.
            store = replace(kept.config.tokens, sqlite=(store or kept.config.tokens).sqlite)
        cap = _cap(max_output_tokens, store, context_of(tuning) if server == "vllm" else None)
        added = replace(models[-1], projector_sha256=projector_sha256)
        models[-1] = described(added, tuning, cast(list[Ability], ability or []), cap)
        config = node_config(PROVIDERS[platform], node_gpu, log, models, trust.hardware, store)
    except ValueError as error:
        raise ConfigError(f"the gateway's configuration: {error}") from None
    if gpu_count and not node_gpu:
        raise ConfigError("--gpu-count needs --gpu, and a model on the node")
    split = max(
        (int(each.tuning.get("--tensor-parallel-size") or 1) for each in servers), default=1
    )
    gpu_count = gpu_count or min(max(kept.gpu_count if kept else 1, split), layout.MAX_GPUS)
    if node_gpu and gpu_count < split:
        raise ConfigError(f"tensor-parallel-size is {split}, but the node has {gpu_count} GPU(s)")
    data = generate(gateway_image, config, servers, gpu_count=gpu_count)
    plan = releasable(data, "the new file")
    if backend_compose:
        check_backend(text, str(backend_compose), plan)
    for warning in loopback_warnings(plan):
        warn(warning)
    if server == "llama.cpp" and "--ctx-size" in tuning and "--parallel" not in tuning:
        each = models[-1].context_length or 0
        warn(f"llama.cpp's slots share ctx-size, so a request has {each:,} tokens; tune parallel")
    sys.stdout.buffer.write(data)


def check_compose(
    file: Annotated[Path, typer.Argument(help="A node's compose file or app-compose.json.")],
    rewrite: Annotated[
        bool, typer.Option("--rewrite", help="Print the file in the form that is released.")
    ] = False,
) -> None:
    """Check a node's file, and print its digest."""
    data = read(file)
    if rewrite:
        data = rewritten(data, str(file))
    for warning in loopback_warnings(releasable(data, str(file))):
        warn(warning)
    sys.stdout.buffer.write(data if rewrite else f"{digest(data)}\n".encode())


def _require_dstack_options(
    server_image: str | None, root: str | None, weights_url: str | None, gpu_count: int | None
) -> None:
    if weights_url or not (server_image and root):
        raise ConfigError("on dstack, give --server-image and --verity-root, and no --weights-url")
    if not VERITY_ROOT.fullmatch(root.lower()):
        raise ConfigError("--verity-root is 64 hex digits: the root hash of the weights' volume")
    if gpu_count:
        raise ConfigError(
            "--gpu-count is for SecretVM; on dstack the server gets all the VM's GPUs"
        )


def _cap(asked: int | None, store: TokenConfig | None, context: int | None) -> int | None:
    """Returns the cap on an answer. vLLM takes all of it from the `context` that a prompt needs."""
    cap = asked
    if store:
        usual = (context + 1) // 2 if context else store.max_output_tokens
        cap = min(asked or usual, store.max_output_tokens)
    if cap and context and cap >= context:
        raise ConfigError("--max-output-tokens leaves a prompt no room in vLLM's max-model-len")
    return cap


def _tuning(server: Server, settings: list[str] | None) -> dict[str, str | None]:
    profile, tuning = PROFILES[server], {}
    options = {option.removeprefix("--"): option for option in profile.tuning}
    for setting in settings or ():
        name, equals, text = setting.removeprefix("--").partition("=")
        if name not in options:
            raise ConfigError(f"--tune {name!a}: {server} may be given only {', '.join(options)}")
        value = text if equals else None
        if not allows(profile.tuning, options[name], value):
            pattern = profile.tuning[options[name]]
            wanted = f"a value that matches {pattern}" if pattern else "no value"
            raise ConfigError(f"--tune {name} takes {wanted}")
        tuning[options[name]] = value
    return tuning
