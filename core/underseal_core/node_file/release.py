"""Makes a release from a node's file and a pinned registry of its platform's images."""

import re
from collections.abc import Collection, Sequence

import msgspec

from underseal_core.errors import ConfigError
from underseal_core.node_file import platforms
from underseal_core.node_file.check import releasable
from underseal_core.node_file.common.layout import NodePlan
from underseal_core.node_file.common.platform import Wanted
from underseal_core.protocol.manifest import Release
from underseal_core.schema import Label, digest
from underseal_core.workload import Image, kind_of


def release_of(
    compose: bytes,
    source: str,
    registry: Sequence[Image],
    *,
    name: str,
    source_commit: str,
    expires: int,
    versions: Collection[str] = (),
    templates: Collection[str] = (),
) -> Release:
    """Makes the file's release, or raises `ConfigError` with the place and the reason.

    The release runs on the production images of the gateway's platform that have one of
    `versions` (by default the newest) and one of `templates` (by default any).
    """
    platform = platforms.of_file(compose)
    plan = releasable(compose, source)
    _require_backends(plan, registry, source)
    hardware = plan.config.hardware
    images = platform.select(registry, Wanted(hardware.provider, hardware.gpu, versions, templates))
    return _release(compose, plan, images, name, source_commit, expires)


def recompute(compose: bytes, source: str, registry: Sequence[Image], logged: Release) -> None:
    """Raises `ConfigError` unless `logged` follows from the file and from this registry.

    The registry may be a later one than the publisher's, with more rows.
    """
    platform, images = platforms.of_file(compose), logged.images
    plan = platform.read(compose, source)
    if logged.workload != platform.workload:
        raise ConfigError(f"release {logged.name}: `workload` does not follow from {source}")
    _require_backends(plan, registry, source)
    for image in images:
        if objection := platform.objection(image, registry, plan.config.hardware.provider):
            row = kind_of(logged).describe(image)
            raise ConfigError(f"release {logged.name}: its image ({row}) {objection}")
    release = _release(compose, plan, images, logged.name, logged.source_commit, logged.expires)
    for field in Release.__struct_fields__:
        if getattr(release, field) != getattr(logged, field):
            raise ConfigError(f"release {logged.name}: `{field}` does not follow from {source}")


def containers_of(plan: NodePlan) -> tuple[str, ...]:
    return tuple(dict.fromkeys([plan.gateway_image, *(server.image for server in plan.servers)]))


def _require_backends(plan: NodePlan, registry: Sequence[Image], source: str) -> None:
    if require := platforms.of_provider(plan.config.hardware.provider).require_backends:
        require(plan, registry, source)


def _release(
    compose: bytes, plan: NodePlan, images: tuple[Image, ...], name: str, commit: str, expires: int
) -> Release:
    try:
        msgspec.convert(name, Label)
    except msgspec.ValidationError:
        raise ConfigError("a release's name is 1 to 200 ASCII characters, with no space") from None
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", commit):
        raise ConfigError("the source commit must be a full Git id, as `git rev-parse` prints it")
    return Release(
        name=name,
        compose_sha256=digest(compose),
        images=images,
        containers=containers_of(plan),
        source_commit=commit,
        models=tuple(model.published() for model in plan.config.models),
        gpu=plan.config.hardware.gpu,
        expires=expires,
        workload=platforms.of_file(compose).workload,
    )
