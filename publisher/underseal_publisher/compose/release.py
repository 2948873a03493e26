"""Makes a release from a compose file and a pinned SecretVM registry."""

import re
from collections.abc import Collection, Sequence

import msgspec

from underseal_core.errors import ConfigError
from underseal_core.protocol.manifest import Release
from underseal_core.schema import Label, digest
from underseal_core.workload.secretvm.images import Image, describe, is_production
from underseal_publisher.compose import select_images
from underseal_publisher.compose.check import CONFIG, checked, releasable
from underseal_publisher.compose.layout import NodePlan
from underseal_publisher.compose.yaml_source import Document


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
    releasable(compose, source)
    plan = _plan(compose, source, registry)
    hardware = plan.config.hardware
    images = select_images.select(registry, hardware.provider, hardware.gpu, versions, templates)
    return _release(compose, plan, images, name, source_commit, expires)


def recompute(compose: bytes, source: str, registry: Sequence[Image], logged: Release) -> None:
    """Raises `ConfigError` unless `logged` follows from the file and from this registry.

    The registry may be a later one than the publisher's, with more rows.
    """
    plan = _plan(compose, source, registry)
    provider = plan.config.hardware.provider
    images = tuple(image for image in logged.images if isinstance(image, Image))
    for image in images:
        row = f"release {logged.name}: its image ({describe(image)})"
        if image not in registry:
            raise ConfigError(f"{row} is not in the registry")
        if not select_images.suits(image, provider):
            raise ConfigError(f"{row} is no production image for provider {provider}")
    release = _release(compose, plan, images, logged.name, logged.source_commit, logged.expires)
    for field in Release.__struct_fields__:
        if getattr(release, field) != getattr(logged, field):
            raise ConfigError(f"release {logged.name}: `{field}` does not follow from {source}")


def _plan(compose: bytes, source: str, registry: Sequence[Image]) -> NodePlan:
    document = Document(compose, source)
    plan = checked(document)
    for model in plan.config.models:
        for image in model.backend.images if model.backend else ():
            row = f"model {model.name}: its backend's image ({describe(image)})"
            if image not in registry:
                raise document.refusal(CONFIG, f"{row} is not in the registry")
            if not is_production(image):
                raise document.refusal(CONFIG, f"{row} is a dev image, which admits SSH logins")
    return plan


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
        containers=tuple(dict.fromkeys([plan.gateway_image, *(s.image for s in plan.servers)])),
        source_commit=commit,
        models=tuple(model.published() for model in plan.config.models),
        gpu=plan.config.hardware.gpu,
        expires=expires,
    )
