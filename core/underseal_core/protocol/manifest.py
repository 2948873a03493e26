"""The manifest: everything that clients accept right now. Each leaf of the log is a whole one."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Raw, Struct

from underseal_core.protocol.token_keys import TokenKeys
from underseal_core.schema import Label, NodeName, Record, Sha256, Time, from_json, to_json
from underseal_core.workload import DEFAULT, KINDS, BackendImage, Image

Server = Literal["llama.cpp", "vllm", "ollama"]
# Intel's PPID (16 bytes) or AMD's chip id (64 bytes; 8 on Turin), in hex.
HardwareId = Annotated[str, Meta(pattern=r"\A(?:[0-9a-f]{16}|[0-9a-f]{32}|[0-9a-f]{128})\Z")]


class Backend(Record):
    """A model server on a SecretVM of its own."""

    workload: ClassVar[str] = DEFAULT
    compose_sha256: Sha256
    images: Annotated[tuple[BackendImage, ...], Meta(min_length=1)]
    gpu: bool = True
    pins_weights: bool = False  # Whether its compose file fixes the weights or only names them.


class Model(Record):
    name: Label
    weights_sha256: Sha256
    server: Server
    shared_cache: bool = False  # The server cannot keep prompt caches apart.
    extra_fields: tuple[Label, ...] = ()  # Request fields that this server takes beyond ours.
    backend: Backend | None = None  # None for a server in the release's own compose file.


class Release(Record, omit_defaults=True):
    """One measured file, known by its digest, on the boot images that it may run on."""

    name: Label
    compose_sha256: Sha256
    images: Annotated[tuple[Image, ...], Meta(min_length=1)]
    containers: tuple[str, ...]  # Each image of the compose file, with its digest.
    source_commit: str
    models: tuple[Model, ...]
    gpu: bool
    expires: Time
    workload: Label = DEFAULT  # The kind of platform.

    def __post_init__(self) -> None:
        if self.workload not in KINDS:
            raise ValueError(f"the workload {self.workload} is unknown to this version")
        if not all(isinstance(image, KINDS[self.workload].images) for image in self.images):
            raise ValueError(f"an image is not one of the workload {self.workload}")


class Node(Record, omit_defaults=True):
    name: NodeName
    hardware_id: HardwareId
    backends: tuple[HardwareId, ...] = ()  # The machines that it may pass prompts on to.


class Manifest(Record):
    version: Literal[1]
    releases: tuple[Release, ...] = ()
    nodes: tuple[Node, ...] = ()
    tokens: TokenKeys | None = None

    def compose_digests(self) -> frozenset[str]:
        return frozenset(release.compose_sha256 for release in self.releases)


class _Workload(Struct):
    workload: Label = DEFAULT


def read(entry: bytes) -> Manifest:
    """Reads a log entry as a client or a gateway does, without the releases of unknown kinds.

    Such a release admits no node, and must not stop the users of the others.
    """
    fields = from_json(entry, dict[str, Raw], "the manifest")
    if "releases" in fields:
        listed = from_json(bytes(fields["releases"]), list[Raw], "the manifest")
        kinds = (from_json(bytes(each), _Workload, "the manifest").workload for each in listed)
        known = [each for each, kind in zip(listed, kinds, strict=True) if kind in KINDS]
        fields["releases"] = Raw(to_json(known))
    return from_json(to_json(fields), Manifest, "the manifest")
