"""Reads SecretVM's registries, and chooses the rows that a machine may boot."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from underseal_core.errors import ConfigError
from underseal_core.workload.secretvm.images import Image, TdxImage, is_production
from underseal_core.workload.secretvm.registry import parse
from underseal_net.storage import files


def read_registries(*paths: Path) -> list[Image]:
    return [row for path in paths for row in parse(files.read(path), str(path))]


def suits(row: Image, provider: str) -> bool:
    return is_production(row) and _provider(row) == provider


def select(
    registry: Sequence[Image],
    provider: str,
    gpu: bool,
    versions: Collection[str] = (),
    templates: Collection[str] = (),
) -> tuple[Image, ...]:
    """Returns the production rows of `versions` (default: the newest) and `templates` (any)."""
    rows = [row for row in dict.fromkeys(registry) if suits(row, provider)]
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
    for label in wanted:
        if label not in labels:
            raise ConfigError(
                f"the registry has no production image for provider {what} {label!a}; "
                f"it has {', '.join(sorted(set(labels)))}"
            )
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
