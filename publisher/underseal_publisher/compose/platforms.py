"""The platforms that a node may run on, and which of them a file is for."""

from codecs import BOM_UTF8
from pathlib import Path

from underseal_core.workload import Image
from underseal_net.storage import files
from underseal_publisher.compose import dstack, secretvm
from underseal_publisher.compose.common.platform import Platform

PLATFORMS = dstack.PLATFORM, secretvm.PLATFORM
PROVIDERS = {hosting: p for each in PLATFORMS for hosting, p in each.hostings.items()}


def of_provider(provider: str) -> Platform:
    return next(each for each in PLATFORMS if provider in each.hostings.values())


def of_file(data: bytes) -> Platform:
    """Of a node's file or a registry. dstack's are JSON objects, and SecretVM's never are."""
    is_object = data.removeprefix(BOM_UTF8).lstrip().startswith(b"{")
    return dstack.PLATFORM if is_object else secretvm.PLATFORM


def read_registries(*paths: Path) -> list[Image]:
    rows: list[Image] = []
    for path in paths:
        data = files.read(path)
        rows += of_file(data).read_registry(data, str(path))
    return rows
