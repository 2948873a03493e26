"""Which software a verified machine runs. Each kind of platform has a folder here."""

from underseal_core.workload import dstack, secretvm
from underseal_core.workload.dstack.images import DstackImage
from underseal_core.workload.kind import Kind, Software
from underseal_core.workload.secretvm.images import Image as BackendImage

__all__ = ["DEFAULT", "KINDS", "BackendImage", "Image", "Kind", "kind_of"]

KINDS = {"dstack": dstack.KIND, "secretvm": secretvm.KIND}
DEFAULT = "secretvm"  # Of a release that names no kind, and of every remote backend.

Image = BackendImage | DstackImage


def kind_of(software: Software) -> Kind:
    return KINDS[software.workload]
