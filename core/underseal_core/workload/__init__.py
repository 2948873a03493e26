"""Which software a verified machine runs. Each kind of platform has a folder here."""

from underseal_core.workload import secretvm
from underseal_core.workload.kind import Kind, Software
from underseal_core.workload.secretvm.images import Image

__all__ = ["Image", "Kind", "kind_of"]


def kind_of(software: Software) -> Kind:
    return secretvm.KIND
