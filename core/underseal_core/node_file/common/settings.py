"""What a release allows in the gateway's configuration, beyond what the gateway would run."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from msgspec.structs import astuple

from underseal_core.attestation.types import Policy
from underseal_core.errors import ConfigError
from underseal_core.node_file.common import layout
from underseal_core.node_file.common.servers import PROFILES
from underseal_core.protocol.gateway_config import GatewayConfig, ModelConfig
from underseal_core.urls import host_of, is_loopback


def problems(config: GatewayConfig) -> Iterator[str]:
    if config.listen != layout.LISTEN:
        yield f'listen must be "{layout.LISTEN}"'
    if config.tokens and config.tokens.sqlite not in (None, layout.SPENT_STORE):
        yield f'tokens.sqlite must be "{layout.SPENT_STORE}"'
    local = layout.local_models(config)
    if len(local) > layout.MAX_LOCAL_MODELS:
        yield f"at most {layout.MAX_LOCAL_MODELS} models may be local"
    for number, model in enumerate(local, 1):
        yield from _local(model, number)
    for model in config.models:
        if model.remote and urlsplit(model.api_url).path not in ("", "/"):
            yield f"api_url of model {model.name} must have no path, not even /v1"


def _local(model: ModelConfig, number: int) -> Iterator[str]:
    profile = PROFILES[model.server]
    if not re.fullmatch(profile.name, model.name):
        yield f"the name of model {model.name} must have {profile.name_hint}"
    if model.api_url != layout.api_url(number):
        yield (
            f'api_url of model {model.name} must be "{layout.api_url(number)}", the fixed address '
            f'of service model-{number}; a server elsewhere needs tags = ["tee"]'
        )


def loopback_warnings(plan: layout.NodePlan) -> Iterator[str]:
    """Warns of each loopback address. Such a file still works for a gateway outside a container."""
    backends = (model.api_url for model in plan.config.models if model.remote)
    log = plan.config.log
    for url in (log.url, *log.mirrors, *backends, *(each.weights_url for each in plan.servers)):
        if url and is_loopback(host_of(url, url)):
            yield f"{url} is a loopback address, which leads nowhere inside a node's containers"


def require_policy(config: GatewayConfig, policy: Policy, source: str) -> None:
    """Raises `ConfigError` if the gateway would accept a backend that `policy` refuses.

    Clients judge only the gateway's machine, so they would never see the difference.
    """
    looser: list[str] = sorted(set(config.policy.tdx_statuses) - set(policy.tdx_statuses))
    for product, floor in config.policy.snp_floor.items():
        least = policy.snp_floor.get(product)
        levels = zip(astuple(floor), astuple(least or floor), strict=True)
        lower = any(level < wanted for level, wanted in levels)
        if least is None or lower or least.mitigations & ~floor.mitigations:
            looser.append(f"snp_floor.{product}")
    if looser and any(model.remote for model in config.models):
        raise ConfigError(
            f"{source}: its policy for remote backends is looser than the service file's, "
            f"in {', '.join(looser)}\nhint: `underseal-publisher compose` copies the service file's"
        )
