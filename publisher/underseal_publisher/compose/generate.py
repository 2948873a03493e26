"""Writes the file that a node's platform measures."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgspec
import tomli_w
from msgspec.structs import replace

from underseal_core.attestation.types import Policy
from underseal_core.node_file import platforms
from underseal_core.node_file.common.layout import LISTEN, LocalServer, NodePlan, local_models
from underseal_core.node_file.common.platform import Provider
from underseal_core.node_file.common.servers import Options, context_of, parallel_of
from underseal_core.protocol.gateway_config import (
    GatewayConfig,
    LogConfig,
    ModelConfig,
    TokenConfig,
)
from underseal_core.protocol.manifest import Ability

LLAMA_SLOTS = 4
_ABILITIES: dict[str, Ability] = {
    "--embeddings": "embeddings",
    "--reranking": "rerank",
    "--enable-auto-tool-choice": "tools",
    "--reasoning-parser": "reasoning",
}


def node_config(
    provider: Provider,
    gpu: bool,
    log: LogConfig,
    models: Sequence[ModelConfig],
    policy: Policy,
    tokens: TokenConfig | None = None,
) -> GatewayConfig:
    hardware = platforms.of_provider(provider).hardware(provider, gpu)
    return GatewayConfig(1, LISTEN, hardware, log, tuple(models), policy, tokens)


def generate(
    gateway_image: str,
    config: GatewayConfig,
    servers: Sequence[LocalServer],
    port: int = 443,
    gpu_count: int = 1,
) -> bytes:
    servers = list(map(with_slots, local_models(config), servers))
    # The gateway sends a server no more prompts at once than `parallel`.
    local = zip(local_models(config), servers, strict=True)
    tuned = {model.name: parallel_of(server.tuning) for model, server in local}
    models = (
        replace(each, parallel=each.parallel or tuned.get(each.name)) for each in config.models
    )
    config = replace(config, models=tuple(models))
    text = tomli_w.dumps(_without_none(msgspec.to_builtins(config)))
    plan = NodePlan(gateway_image, config, text, tuple(servers), port, gpu_count)
    return platforms.of_provider(config.hardware.provider).write(plan)


def described(
    model: ModelConfig, tuning: Options, abilities: Sequence[Ability], cap: int | None
) -> ModelConfig:
    """Fills in what apps are told of a model. Without `abilities`, they follow from the tuning."""
    found: list[Ability] = [able for option, able in _ABILITIES.items() if option in tuning]
    if not abilities and not {"embeddings", "rerank"} & set(found):
        found = ["chat", *found] if model.server == "vllm" else ["chat", "tools"]
        if model.server == "llama.cpp" and not model.remote:
            found.append("cache")
    if model.projector_sha256:
        found.append("vision")
    return replace(
        model,
        context_length=context_of(with_slots(model, LocalServer("", tuning=tuning)).tuning),
        max_output_tokens=cap,
        abilities=tuple(dict.fromkeys([*abilities, *found])),
    )


def with_slots(model: ModelConfig, server: LocalServer) -> LocalServer:
    """Gives each of llama.cpp's slots a context of its own. When a shared one fills, all fail."""
    if model.server != "llama.cpp" or parallel_of(server.tuning):
        return server
    slots = {"--parallel": str(model.parallel or LLAMA_SLOTS)}
    return dataclasses.replace(server, tuning={**server.tuning, **slots})


def _without_none(value: Any) -> Any:
    """Drops each key whose value is None, as TOML has no null."""
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_without_none(item) for item in value]
    return value
