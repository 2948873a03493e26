"""Reads a log's entries of every version, whole, as the publisher and the monitor must."""

from typing import Annotated, Literal

import msgspec

from underseal_core.errors import FormatError
from underseal_core.protocol.manifest import Entry, HardwareId, Manifest, Model, Outline
from underseal_core.protocol.token_keys import TokenKeys
from underseal_core.schema import Label, NodeName, Record, Sha256, Time, from_json, to_json
from underseal_core.workload import KINDS
from underseal_core.workload.secretvm.images import Image


class _ReleaseV1(Record):
    name: Label
    compose_sha256: Sha256
    images: Annotated[tuple[Image, ...], msgspec.Meta(min_length=1)]
    containers: tuple[str, ...]
    source_commit: str
    models: tuple[Model, ...]
    gpu: bool
    expires: Time


class _NodeV1(Record):
    name: NodeName
    hardware_id: HardwareId


class EntryV1(Record):
    """An entry of protocol 1: its nodes are inline, and every release is for SecretVM."""

    version: Literal[1]
    releases: tuple[_ReleaseV1, ...] = ()
    nodes: tuple[_NodeV1, ...] = ()
    tokens: TokenKeys | None = None

    def manifest(self) -> Manifest:
        return from_json(to_json(self), Manifest, "the manifest")


def read(entry: bytes) -> Entry | EntryV1:
    """Reads an entry, and refuses a release of an unknown kind.

    A client skips it. A publisher that did would revoke it, and a monitor would not judge it.
    """
    outline = from_json(entry, Outline, "the manifest")
    if outline.version > 2:
        raise FormatError("the manifest is of a later version; upgrade underseal-publisher")
    for release in outline.releases:
        if release.workload not in KINDS:
            raise FormatError(
                f"the manifest has a release for the platform {release.workload}, and this version "
                f"knows only {' and '.join(KINDS)}; upgrade underseal-publisher"
            )
    if outline.version == 1:
        return from_json(entry, EntryV1, "the manifest")
    return from_json(entry, Entry, "the manifest")


def releases_of(data: bytes) -> Manifest:
    """Reads an entry for its releases, without its roster."""
    entry = read(data)
    return entry.with_nodes(()) if isinstance(entry, Entry) else entry.manifest()
