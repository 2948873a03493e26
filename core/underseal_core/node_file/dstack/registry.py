"""The registry of dstack images that `dstack-registry` writes, and the choice of its rows."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from underseal_core.errors import ConfigError, FormatError
from underseal_core.node_file.common.platform import Provider, Wanted, require_listed
from underseal_core.schema import Record, from_json, to_json
from underseal_core.workload import Image
from underseal_core.workload.dstack.images import OLDEST, DstackImage, is_recent

TOO_OLD = f"is no finished release from {'.'.join(map(str, OLDEST))} on, so it lacks needed fixes"


class _Registry(Record):
    version: Literal[1]
    images: Annotated[tuple[DstackImage, ...], msgspec.Meta(min_length=1)]


def dump(images: Iterable[DstackImage]) -> bytes:
    return msgspec.json.format(to_json(_Registry(1, tuple(images)))) + b"\n"


def parse(data: bytes, source: str) -> tuple[DstackImage, ...]:
    try:
        return from_json(data.removeprefix(BOM_UTF8), _Registry, "the dstack registry").images
    except FormatError as error:
        raise ConfigError(
            f"{source}: {error}\nhint: `underseal-publisher dstack-registry` writes one"
        ) from None


def select(registry: Sequence[Image], wanted: Wanted) -> tuple[DstackImage, ...]:
    rows = [row for row in dict.fromkeys(registry) if isinstance(row, DstackImage)]
    if not rows:
        raise ConfigError(
            "the registry has no dstack image\n"
            "hint: `underseal-publisher dstack-registry` writes one that has"
        )
    require_listed(wanted.templates, [row.shape for row in rows], "dstack with shape")
    rows = [row for row in rows if not wanted.templates or row.shape in wanted.templates]
    known = [row.version for row in rows]
    require_listed(wanted.versions, known, "dstack with version")
    versions = wanted.versions or [max(known, key=_order)]
    for version in versions:
        if not is_recent(version):
            raise ConfigError(f"dstack {version} {TOO_OLD}")
    return tuple(row for row in rows if row.version in versions)


def objection(image: Image, registry: Sequence[Image], provider: Provider) -> str | None:
    """A shape's name is only a label, so a monitor's own registry may have another."""
    rows = (row for row in registry if isinstance(row, DstackImage))
    if not isinstance(image, DstackImage) or all(
        replace(row, shape=image.shape) != image for row in rows
    ):
        return "is not in the registry"
    return None if is_recent(image.version) else TOO_OLD


def _order(version: str) -> list[int]:
    return [int(number) for number in version.split(".")] if is_recent(version) else []
