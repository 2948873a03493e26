"""The manifest: everything that clients accept right now.

Each leaf of the log is a whole one, but for its nodes. Those are in the roster, which the leaf
names by digest, so that a fleet's size does not fill an entry.
"""

from typing import Annotated, ClassVar, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from underseal_core.dates import expiry_warning
from underseal_core.errors import FormatError
from underseal_core.protocol.token_keys import TokenKeys
from underseal_core.schema import (
    Label,
    NodeName,
    Record,
    Sha256,
    Time,
    digest,
    form,
    from_json,
    to_json,
)
from underseal_core.workload import DEFAULT, KINDS, BackendImage, Image

MAX_NODES = 10_000
MAX_ROSTER = 4 << 20

Server = Literal["llama.cpp", "vllm", "ollama"]
# Intel's PPID (16 bytes) or AMD's chip id (64 bytes; 8 on Turin), in hex.
HardwareId = Annotated[
    str, form("(?:[0-9a-f]{16}|[0-9a-f]{32}|[0-9a-f]{128})", "16, 32 or 128 lower-case hex digits")
]


class Backend(Record):
    """A model server on a SecretVM of its own."""

    workload: ClassVar[str] = DEFAULT
    compose_sha256: Sha256
    images: Annotated[tuple[BackendImage, ...], Meta(min_length=1)]
    gpu: bool = True
    pins_weights: bool = False  # Whether its compose file fixes the weights or only names them.


TokenRate = Annotated[int, Meta(ge=1, le=3200)]
TokenCount = Annotated[int, Meta(ge=1, le=1 << 31)]
Ability = Literal["chat", "tools", "vision", "reasoning", "embeddings", "rerank", "audio", "cache"]


class Model(Record):
    name: Label
    weights_sha256: Sha256
    server: Server
    shared_cache: bool = False  # The server cannot keep prompt caches apart.
    extra_fields: tuple[Label, ...] = ()  # Request fields that this server takes beyond ours.
    backend: Backend | None = None  # None for a server in the release's own compose file.
    # What is unset is left out, so older entries stay canonical.
    tokens_per_second: TokenRate | UnsetType = UNSET  # Cover's starting rate.
    context_length: TokenCount | UnsetType = UNSET  # For one request and its answer.
    max_output_tokens: TokenCount | UnsetType = UNSET
    abilities: tuple[Label, ...] | UnsetType = UNSET  # A reader skips any that is no `Ability`.

    @property
    def keeps_cache(self) -> bool:
        """Whether its node keeps a private cache for a conversation that asks."""
        return "cache" in (self.abilities or ())


class Release(Record):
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

    def expiry_warning(self, now: int) -> str | None:
        return expiry_warning(f"release {self.name}", self.expires, now)


class Node(Record):
    name: NodeName
    hardware_id: HardwareId
    models: tuple[Label, ...] = ()  # Empty for every model of its release.
    backends: tuple[HardwareId, ...] = ()  # The machines that it may pass prompts on to.

    def serves(self, model: str) -> bool:
        return not self.models or model in self.models


class Roster(Record):
    version: Literal[1]
    nodes: Annotated[tuple[Node, ...], Meta(max_length=MAX_NODES)]


class Manifest(Record):
    """An entry of the log, with the nodes of its roster."""

    version: Literal[1, 2]  # Of the entry. Only 2 is written; older logs and state files have 1.
    releases: tuple[Release, ...] = ()
    nodes: tuple[Node, ...] = ()
    tokens: TokenKeys | None = None

    def compose_digests(self) -> frozenset[str]:
        return frozenset(release.compose_sha256 for release in self.releases)

    def expiry_warnings(self, now: int) -> list[str]:
        return [text for release in self.releases if (text := release.expiry_warning(now))]

    def encode(self) -> tuple[bytes, bytes]:
        """Returns the entry and the roster, each in its one spelling."""
        roster = to_json(Roster(1, self.nodes))
        return to_json(Entry(2, self.releases, digest(roster), self.tokens)), roster


class Entry(Record):
    version: Literal[2]
    releases: tuple[Release, ...]
    roster: Sha256
    tokens: TokenKeys | None

    def with_nodes(self, nodes: tuple[Node, ...]) -> Manifest:
        return Manifest(self.version, self.releases, nodes, self.tokens)


class _Workload(Struct):
    workload: Label = DEFAULT


class Outline(Struct):
    """What a reader must know of an entry before it can read the rest."""

    version: int
    releases: tuple[_Workload, ...] = ()


def read(entry: bytes) -> Entry:
    """Reads a log entry as a client or a gateway does, without the releases of unknown kinds.

    Such a release admits no node, and must not stop the users of the others.
    """
    outline = from_json(entry, Outline, "the manifest")
    if outline.version == 1:
        raise FormatError(
            "the log's last entry is of version 1, for protocol 1; the publisher must upgrade, and "
            "publish the new gateway with `underseal-publisher release`"
        )
    if outline.version > 2:
        raise FormatError("the log's last entry is of a later version; upgrade this program")
    fields = from_json(entry, dict[str, Raw], "the manifest")
    if outline.releases:
        listed = from_json(bytes(fields["releases"]), list[Raw], "the manifest")
        pairs = zip(listed, outline.releases, strict=True)
        fields["releases"] = Raw(to_json([each for each, kind in pairs if kind.workload in KINDS]))
    return from_json(to_json(fields), Entry, "the manifest")


def roster_path(sha256: str) -> str:
    """Where a roster lies, under the log's address."""
    return f"roster/{sha256}"


def read_roster(roster: bytes, sha256: str) -> tuple[Node, ...]:
    if digest(roster) != sha256:
        raise FormatError("the roster is not the one that the manifest names")
    nodes = from_json(roster, Roster, "the roster").nodes
    if len({node.name for node in nodes}) < len(nodes):  # One machine could then count as two.
        raise FormatError("a node is listed twice in the roster")
    return nodes
