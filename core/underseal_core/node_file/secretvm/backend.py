"""The check of a remote backend's compose file.

Such a file has no fixed layout. Compose must take nothing from outside it, or its operator could
change the code under one measurement, and its model servers must keep to their profiles. People
must judge the rest: its images, its mounts and its helpers.
"""

import re
from typing import Any

from underseal_core.node_file.common import layout, reasons
from underseal_core.node_file.common.compare import IMAGE, Problems, differences, refuse
from underseal_core.node_file.common.layout import NodePlan, Tree
from underseal_core.node_file.common.servers import PROFILES
from underseal_core.node_file.common.yaml_source import Document, Place, entries
from underseal_core.node_file.secretvm import backend_server, node
from underseal_core.protocol.manifest import Server
from underseal_core.schema import digest

API_KEYS = tuple(profile.api_key for profile in PROFILES.values() if profile.api_key)
# If every service has `attach: false`, Compose prints the output of all. So one stays attached.
IDLE = "idle"
HELPERS = (IDLE, "proxy", "weights")  # Every service of another name is taken for a model server.

_TOP = {"configs", "name", "networks", "services", "version", "volumes"}
_SERVICE = {
    *("cap_drop", "command", "configs", "container_name", "depends_on", "deploy", "dns"),
    *("entrypoint", "environment", "expose", "healthcheck", "image", "logging", "networks"),
    *("ports", "read_only", "restart", "runtime", "security_opt", "shm_size"),
    *("stop_grace_period", "tmpfs", "ulimits", "user", "volumes", "working_dir"),
}
# Only the present rules say what these may hold, so the backend of an outdated file has none.
_RULED = {node.SETTINGS_KEY, "attach", "devices", "env_file", "network_mode"}


def check_backend(compose: bytes, source: str, plan: NodePlan) -> None:
    """Checks the file as the backend of those models of `plan` that name its digest.

    Raises `ConfigError` with a line `file:line: key: reason` for each refusal.
    """
    document = Document(compose, source)
    refuse(document, _unmeasured(document.root, (), set() if plan.outdated else _RULED))
    if not plan.outdated:
        uses = [
            (model, model.backend.gpu)
            for model in plan.config.models
            if model.backend and model.backend.compose_sha256 == digest(compose)
        ]
        servers = sorted({model.server for model, _ in uses})
        refuse(document, _unsafe(document, servers, all(gpu for _, gpu in uses)))
        services = (("services", name) for name, _ in entries(document.root.get("services")))
        if any("--reranking" in document.words((*place, "command")) for place in services):
            for model, _ in uses:
                if model.server == "llama.cpp":
                    layout.require_reranker(model)


def _unsafe(document: Document, servers: list[Server], gpu: bool) -> Problems:
    if (key := node.SETTINGS_KEY) in document.root:
        yield from differences(document.root[key], node.SETTINGS, (key,))
    unseen = set(servers)
    for name, service in entries(document.root.get("services")):
        place = ("services", name)
        if not isinstance(service, dict):
            yield place, "must be a mapping"
            continue
        if name not in HELPERS:
            found = {each: list(backend_server.problems(document, place, each)) for each in servers}
            server = min(servers, key=lambda each: len(found[each]))
            unseen.discard(server)
            yield from found[server]
            if server != "vllm":
                yield from _has(
                    service.get("ulimits"), {"stack": layout.STACK}, (*place, "ulimits")
                )
        if name == IDLE:
            yield from _has(service, {"network_mode": "none"}, place)
            for key in sorted(service.keys() & {"attach", "volumes"}):
                yield (*place, key), "not allowed: this service stays attached, and sees nothing"
        else:
            yield from _has(service, layout.SILENT, place)
            if "network_mode" in service:
                yield (*place, "network_mode"), _unknown("network_mode")
        yield from _devices(document, place, gpu and name not in HELPERS)
        if "env_file" in service:
            yield from _shielded(document, service, place)
    for server in sorted(unseen):
        yield ("services",), f"has no {server} server; {', '.join(HELPERS)} do not count"
    if document.get(("services", IDLE)) is None:
        yield ("services",), f"has no service `{IDLE}`, without which Compose prints all output"


def _has(found: Any, wanted: Tree, place: Place) -> Problems:
    """Says where `found` lacks what is `wanted`. Unlike `differences`, it allows more keys."""
    return differences({k: v for k, v in entries(found) if k in wanted}, wanted, place)


def _devices(document: Document, service: Place, gpu: bool) -> Problems:
    place = (*service, "devices")
    if not gpu:
        if document.get(place) is not None:
            yield (
                place,
                "not allowed: only a server gets GPUs, and only if the release attests them",
            )
        return
    named = {word if ":" in word else f"{word}:{word}" for word in document.words(place)}
    if not set(node.gpu_devices(0)) < named <= set(node.gpu_devices(layout.MAX_GPUS)):
        wanted = ", ".join(device.partition(":")[0] for device in node.gpu_devices(0))
        yield place, f"must be {wanted} and each /dev/nvidiaN: SecretVM grants a GPU no other way"
    if document.get((*service, "deploy", "resources", "reservations", "devices")) is None:
        yield (*service, "deploy"), "must reserve the GPUs, which brings in their driver"


def _shielded(document: Document, service: Tree, place: Place) -> Problems:
    """Checks that a service keeps SecretVM's `env_file` from its program, as a node's do."""
    wanted = {"env_file": [node.ENV_FILE], "healthcheck": node.NO_HEALTHCHECK}
    yield from _has(service, wanted, place)
    nvidia = node.WITH_GPU if "devices" in service else node.WITHOUT_GPU
    yield from _has(service.get("environment"), node.LOADER | nvidia, (*place, "environment"))
    words = document.words((*place, "entrypoint"))
    if (given := backend_server.assignments(words)) is None:
        clean = words[: len(node.PYTHON_ENV) + 1] == [*node.PYTHON_ENV, "--"]
    else:
        # An option of `env` could bring a variable back.
        program = words[len(node.ENV) + len(given) :]
        clean = bool(program) and not program[0].startswith("-")
    if not clean:
        reason = f"with `env_file`, it must be `{' '.join(node.ENV)} NAME=value... PROGRAM...`"
        yield (*place, "entrypoint"), f"{reason}, or the host could set any variable"


def _unmeasured(value: Any, place: Place, ruled: set[str]) -> Problems:
    match place:
        case (key,) if key not in _TOP | (ruled & {node.SETTINGS_KEY}):
            yield place, _unknown(key)
        case ("services", _, key) if key not in _SERVICE | ruled:
            yield place, _unknown(key)
        case ("services", _, "entrypoint") if isinstance(value, list):
            given = backend_server.assignments([str(word) for word in value]) or ()
            keys = {f"{key}=${{{key}}}" for key in API_KEYS}
            for index, word in enumerate(value):
                if not (index < len(node.ENV) + len(given) and word in given and word in keys):
                    yield from _unmeasured(word, (*place, index), ruled)
        case ("configs", _, key) if key != "content":
            yield place, "not allowed: only a config's inline `content` is measured"
        case ("services", _, "image") if not (isinstance(value, str) and IMAGE.fullmatch(value)):
            yield place, reasons.NO_DIGEST
        case ("services", _, "environment") if not isinstance(value, dict):
            yield place, reasons.LISTED_VARIABLES
        case ("services", _, "environment", _) if value is None:
            yield place, "a variable with no value takes it from the host"
        case ("services", _, "environment", key) if key in API_KEYS and value == f"${{{key}}}":
            pass
        case _ if isinstance(value, str) and (found := _variable(value)):
            allowed = f"{' or '.join(API_KEYS)}, as NAME: ${{NAME}}"
            yield place, f"{reasons.variable(found[0])} A backend takes only {allowed}"
        case _:
            for key, item in entries(value):
                yield from _unmeasured(item, (*place, key), ruled)


def _variable(text: str) -> re.Match[str] | None:
    return re.search(r"\$\S{0,60}", text.replace("$$", ""))  # Compose reads `$$` as a dollar sign.


def _unknown(key: str | int) -> str:
    return f"not allowed: {reasons.NEVER.get(str(key), 'not known to be safe in a backend')}"
