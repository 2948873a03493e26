"""The platforms that a node may run on, and which of them a file is for."""

from codecs import BOM_UTF8

from underseal_core.node_file import dstack, secretvm
from underseal_core.node_file.common.platform import Platform

PLATFORMS = dstack.PLATFORM, secretvm.PLATFORM
PROVIDERS = {hosting: p for each in PLATFORMS for hosting, p in each.hostings.items()}


def of_provider(provider: str) -> Platform:
    return next(each for each in PLATFORMS if provider in each.hostings.values())


def of_file(data: bytes) -> Platform:
    """Of a node's file or a registry. dstack's are JSON objects, and SecretVM's never are."""
    is_object = data.removeprefix(BOM_UTF8).lstrip().startswith(b"{")
    return dstack.PLATFORM if is_object else secretvm.PLATFORM
