"""From a compose file and a pinned SecretVM registry to a release."""

import hashlib
import re
from collections.abc import Collection, Sequence

import msgspec

from underseal_core.attestation.types import Image, TdxImage
from underseal_core.errors import ConfigError
from underseal_core.gateway_config import HardwareConfig
from underseal_core.manifest import Release
from underseal_core.schema import Label
from underseal_publisher.compose.check import CONFIG, checked
from underseal_publisher.compose.document import Document

_PRODUCTION = ("prod", "prod-gcp", "gpu_prod")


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
    """Raises `ConfigError`, naming place and reason, unless the file may be released.

    The release runs on the production images of the gateway's platform that have one of
    `versions` (by default the newest) and one of `templates` (by default any).
    """
    try:
        msgspec.convert(name, Label)
    except msgspec.ValidationError:
        raise ConfigError("a release's name is 1 to 200 ASCII characters, with no space") from None
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", source_commit):
        raise ConfigError("the source commit must be a full Git id, as `git rev-parse` prints it")
    document = Document(compose, source)
    plan = checked(document)
    for model in plan.config.models:
        for image in model.backend.images if model.backend else ():
            row = f"model {model.name}: backend image {image.vm_type} {image.artifacts_ver}"
            if image not in registry:
                raise document.refusal(CONFIG, f"{row} is not in the registry")
            if image.vm_type not in _PRODUCTION:
                raise document.refusal(CONFIG, f"{row} is a dev image, which has a login")
    hardware = plan.config.hardware
    suitable = _platform_rows(registry, hardware)
    return Release(
        name=name,
        compose_sha256=hashlib.sha256(compose).hexdigest(),
        images=select(suitable, versions, templates, f"provider {hardware.provider}"),
        containers=tuple(dict.fromkeys([plan.gateway_image, *(s.image for s in plan.servers)])),
        source_commit=source_commit,
        models=tuple(model.published() for model in plan.config.models),
        gpu=hardware.gpu,
        expires=expires,
    )


def recompute(compose: bytes, source: str, registry: Sequence[Image], logged: Release) -> None:
    """Raises `ConfigError` unless `logged` follows from the file and from this registry."""
    for image in logged.images:
        if image not in registry:
            row = f"{image.vm_type} {image.artifacts_ver}"
            raise ConfigError(f"release {logged.name}: its image {row} is not in the registry")
    release = release_of(
        compose,
        source,
        registry,
        name=logged.name,
        source_commit=logged.source_commit,
        expires=logged.expires,
        versions={image.artifacts_ver for image in logged.images},
    )
    # A later registry may have more rows for the same version.
    if set(logged.images) <= set(release.images):
        release = msgspec.structs.replace(release, images=logged.images)
    for field in Release.__struct_fields__:
        if getattr(release, field) != getattr(logged, field):
            raise ConfigError(f"release {logged.name}: its {field} does not follow from {source}")


def select(
    registry: Sequence[Image], versions: Collection[str], templates: Collection[str], what: str
) -> tuple[Image, ...]:
    rows = [image for image in dict.fromkeys(registry) if image.vm_type in _PRODUCTION]
    if not rows:
        raise ConfigError(f"the registry has no production image for {what}")
    rows = _keep(rows, [_template(row) for row in rows], templates, f"{what} with template")
    known = [row.artifacts_ver for row in rows]
    rows = _keep(rows, known, versions or [max(known, key=_order)], f"{what} with version")
    return tuple(rows)


def _keep(rows: list[Image], labels: list[str], wanted: Collection[str], what: str) -> list[Image]:
    for label in wanted:
        if label not in labels:
            raise ConfigError(
                f"the registry has no production image for {what} {label!a}; "
                f"it has {', '.join(sorted(set(labels)))}"
            )
    return [row for row, label in zip(rows, labels, strict=True) if not wanted or label in wanted]


def _template(image: Image) -> str:
    return image.template_name if isinstance(image, TdxImage) else "any"


def _order(version: str) -> tuple[bool, list[int]]:
    """A release candidate is the default only where there is nothing else."""
    return "-" not in version, [int(number) for number in re.findall(r"[0-9]+", version)]


def _platform_rows(registry: Sequence[Image], hardware: HardwareConfig) -> list[Image]:
    rows = [image for image in registry if _provider(image) == hardware.provider]
    # GPU images have versions of their own, so the newest image of all may have no GPU.
    return [image for image in rows if _marked(image, "gpu") == hardware.gpu] or rows


def _provider(image: Image) -> str:
    if not isinstance(image, TdxImage):
        return "sev-guest"
    return "configfs-tsm" if _marked(image, "gcp") else "tdx-guest"


def _marked(image: Image, word: str) -> bool:
    """The registries say such things in either column: `prod-gcp`, but also `large-gcp-tdx`."""
    return word in image.vm_type or word in _template(image)
