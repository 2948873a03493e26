"""What the publisher needs of a platform. Each one has a folder beside this one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from underseal_core.errors import ConfigError
from underseal_core.node_file.common.layout import NodePlan
from underseal_core.protocol.gateway_config import HardwareConfig
from underseal_core.workload import Image

Hosting = Literal["dstack-tdx", "scrt-tdx", "gcp-tdx", "sev-snp"]
Provider = Literal["dstack", "tdx-guest", "configfs-tsm", "sev-guest"]


class Wanted(NamedTuple):
    """Which images of a registry a release is for."""

    provider: Provider
    gpu: bool
    versions: Collection[str] = ()  # By default the newest.
    templates: Collection[str] = ()  # The VM's sizes or shapes. By default any.


class Platform(NamedTuple):
    """The readers take a measured file and its name, and raise `ConfigError` to refuse it."""

    workload: str
    hostings: Mapping[Hosting, Provider]
    hardware: Callable[[Provider, bool], HardwareConfig]  # With or without GPUs.
    write: Callable[[NodePlan], bytes]
    read: Callable[[bytes, str], NodePlan]  # Any file that a log may hold.
    read_new: Callable[[bytes, str], NodePlan]  # A file that may be released now.
    rewrite: Callable[[bytes, str], bytes]  # An edited file, in the form that `read_new` takes.
    read_registry: Callable[[bytes, str], Sequence[Image]]
    select: Callable[[Sequence[Image], Wanted], tuple[Image, ...]]
    # Why a node with this provider may not boot an image, going by this registry.
    objection: Callable[[Image, Sequence[Image], Provider], str | None]
    # Refuses the images of a file's remote backends likewise, where a platform has those.
    require_backends: Callable[[NodePlan, Sequence[Image], str], None] | None = None


def require_listed(wanted: Collection[str], listed: Collection[str], what: str) -> None:
    """Refuses a version or a template that no usable row of the registry has."""
    for label in wanted:
        if label not in listed:
            raise ConfigError(
                f"the registry has no production image for provider {what} {label!a}; "
                f"it has {', '.join(sorted(set(listed)))}"
            )
