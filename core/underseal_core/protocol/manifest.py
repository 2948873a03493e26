"""The manifest: everything that clients accept right now. Each leaf of the log is a whole one."""

from typing import Annotated, Literal

from msgspec import Meta

from underseal_core.protocol.token_keys import TokenKeys
from underseal_core.schema import Label, NodeName, Record, Sha256, Time
from underseal_core.workload import Image

Server = Literal["llama.cpp", "vllm", "ollama"]
# Intel's PPID (16 bytes) or AMD's chip id (64 bytes; 8 on Turin), in hex.
HardwareId = Annotated[str, Meta(pattern=r"\A(?:[0-9a-f]{16}|[0-9a-f]{32}|[0-9a-f]{128})\Z")]


class Backend(Record):
    """A model server on a SecretVM of its own."""

    compose_sha256: Sha256
    images: Annotated[tuple[Image, ...], Meta(min_length=1)]
    gpu: bool = True
    pins_weights: bool = False  # Whether its compose file fixes the weights or only names them.


class Model(Record):
    name: Label
    weights_sha256: Sha256
    server: Server
    shared_cache: bool = False  # The server cannot keep prompt caches apart.
    extra_fields: tuple[Label, ...] = ()  # Request fields that this server takes beyond ours.
    backend: Backend | None = None  # None for a server in the release's own compose file.


class Release(Record):
    """One compose file, known by its digest, on the SecretVM images that it may run on."""

    name: Label
    compose_sha256: Sha256
    images: Annotated[tuple[Image, ...], Meta(min_length=1)]
    containers: tuple[str, ...]  # Each image of the compose file, with its digest.
    source_commit: str
    models: tuple[Model, ...]
    gpu: bool
    expires: Time


class Node(Record):
    name: NodeName
    hardware_id: HardwareId


class Manifest(Record):
    version: Literal[1]
    releases: tuple[Release, ...] = ()
    nodes: tuple[Node, ...] = ()
    tokens: TokenKeys | None = None

    def compose_digests(self) -> frozenset[str]:
        return frozenset(release.compose_sha256 for release in self.releases)
