"""Chooses the rows of SecretVM's registries that a machine may boot."""

import re
from collections.abc import Collection, Sequence

from underseal_core.errors import ConfigError
from underseal_core.node_file.common.layout import NodePlan
from underseal_core.node_file.common.platform import Provider, Wanted, require_listed
from underseal_core.workload import Image as AnyImage
from underseal_core.workload.secretvm.images import Image, TdxImage, describe, is_production


def objection(image: AnyImage, registry: Sequence[AnyImage], provider: Provider) -> str | None:
    if image not in registry:
        return "is not in the registry"
    if not (isinstance(image, Image) and _suits(image, provider)):
        return f"is no production image for provider {provider}"
    return None


def require_backends(plan: NodePlan, registry: Sequence[AnyImage], source: str) -> None:
    """Refuses a backend that may boot an image which is unknown or for development."""
    for model in plan.config.models:
        for image in model.backend.images if model.backend else ():
            row = f"{source}: model {model.name}: its backend's image ({describe(image)})"
            if image not in registry:
                raise ConfigError(f"{row} is not in the registry")
            if not is_production(image):
                raise ConfigError(f"{row} is a dev image, which admits SSH logins")


def _suits(row: Image, provider: str) -> bool:
    return is_production(row) and _provider(row) == provider


def select(registry: Sequence[AnyImage], wanted: Wanted) -> tuple[Image, ...]:
    """Returns the production rows that are wanted."""
    provider, gpu, versions, templates = wanted
    own = (row for row in dict.fromkeys(registry) if isinstance(row, Image))
    rows = [row for row in own if _suits(row, provider)]
    # GPU images have versions of their own, so the newest image of all may have no GPU.
    if not templates:
        rows = [row for row in rows if _marked(row, "gpu") == gpu] or rows
    if not rows:
        raise ConfigError(f"the registry has no production image for provider {provider}")
    rows = _keep(rows, [_template(row) for row in rows], templates, f"{provider} with template")
    known = [row.artifacts_ver for row in rows]
    newest = max(known, key=_order)
    return tuple(_keep(rows, known, versions or [newest], f"{provider} with version"))


def _keep(rows: list[Image], labels: list[str], wanted: Collection[str], what: str) -> list[Image]:
    require_listed(wanted, labels, what)
    return [row for row, label in zip(rows, labels, strict=True) if not wanted or label in wanted]


def _order(version: str) -> tuple[bool, list[int]]:
    """Orders versions. A release candidate is the newest only where there is nothing else."""
    return "-" not in version, [int(number) for number in re.findall(r"[0-9]+", version)]


def _template(image: Image) -> str:
    return image.template_name if isinstance(image, TdxImage) else "any"


def _provider(image: Image) -> str:
    if not isinstance(image, TdxImage):
        return "sev-guest"
    return "configfs-tsm" if _marked(image, "gcp") else "tdx-guest"


def _marked(image: Image, word: str) -> bool:
    """Whether the type or the template has `word`, as in `prod-gcp` and `large-gcp-tdx`."""
    return word in image.vm_type or word in _template(image)
