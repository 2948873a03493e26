"""What a sandbox consists of, and where each party listens."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Literal, Self

from underseal_core.errors import ConfigError
from underseal_core.protocol.constants import GATEWAY_PATH
from underseal_core.protocol.manifest import Server
from underseal_core.schema import Record, from_json
from underseal_core.urls import host_of, is_loopback
from underseal_net.storage import files
from underseal_relay.config import MAX_RATE, MIN_RATE

MAX_NODES = 16


class Fault(StrEnum):
    """One way for the service to be dishonest."""

    FORGED_QUOTE = "forged-quote"
    DEBUG_ENABLED = "debug-enabled"
    OUTDATED_TCB = "outdated-tcb"
    REPLAYED_EVIDENCE = "replayed-evidence"
    SWAPPED_KEY = "swapped-key"
    UNPUBLISHED_RELEASE = "unpublished-release"
    REVOKED_RELEASE = "revoked-release"
    FOREIGN_NODE = "foreign-node"
    SWAPPED_BACKEND = "swapped-backend"
    UNWITNESSED_LOG = "unwitnessed-log"
    STALE_CHECKPOINT = "stale-checkpoint"
    BAD_GPU = "bad-gpu"
    UNMEASURED_BOOT = "unmeasured-boot"
    BORROWED_GPU = "borrowed-gpu"
    FOREIGN_BACKEND = "foreign-backend"
    TWIN_NODE = "twin-node"
    PUBLISHER_QUORUM = "publisher-quorum"


class Workload(StrEnum):
    """The platform that boots a node."""

    SECRETVM = "secretvm"
    DSTACK = "dstack"


class SandboxOptions(Record):
    backend: str | None = None  # A model server's origin. Without one, the stand-in serves.
    model: str = "stand-in"
    nodes: int = 1
    platform: Literal["tdx", "snp"] = "tdx"
    remote_backend: bool = False
    tokens: bool = False
    relay_rate: float | None = None
    fault: Fault | None = None
    delay: float = 0.0  # The seconds that the stand-in takes for each word.
    workload: Workload = Workload.SECRETVM
    slots: int = 4096  # The prompts that a model runs at once.
    own_models: bool = False  # Each node gets a stand-in: "model-1" for "node-1", and so on.
    node_file: bytes | None = None  # An operator's own, to rehearse with.
    gpu: bool = False  # Whether that file asks for GPUs.
    server: Server = "llama.cpp"  # What the release says that it is.
    context_length: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.nodes <= MAX_NODES:
            raise ConfigError(f"a sandbox has 1 to {MAX_NODES} nodes")
        if self.relay_rate and not MIN_RATE <= self.relay_rate <= MAX_RATE:
            raise ConfigError(f"the relay's rate is from {MIN_RATE} to {MAX_RATE:,}, or 0 for none")
        if not re.fullmatch("[!-~]{1,200}", self.model):
            raise ConfigError("a model's name is printable ASCII without spaces")
        if self.workload == Workload.DSTACK and (self.platform != "tdx" or self.remote):
            raise ConfigError(
                "SEV-SNP, remote backends and their faults need the workload secretvm"
            )
        if self.slots < 1:
            raise ConfigError("a model needs at least one slot")
        if self.own_models and (self.backend or self.remote):
            raise ConfigError("own_models cannot go with a backend")
        if self.backend is not None:
            require_local_origin(self.backend)

    @property
    def remote(self) -> bool:
        return self.remote_backend or self.fault in (Fault.SWAPPED_BACKEND, Fault.FOREIGN_BACKEND)

    @property
    def own_gpu(self) -> bool:
        """Whether the gateway's machine has a GPU. A remote backend always has one."""
        wanted = self.gpu if self.node_file else not self.remote
        return wanted or self.fault in (Fault.BAD_GPU, Fault.BORROWED_GPU)


class Plan(Record):
    options: SandboxOptions
    folder: str
    ports: dict[str, int]  # Fixed beforehand, so that a party can come back where it was.
    api_key: str | None = None
    published: bytes = b""  # The node file of the first release.

    @classmethod
    def load(cls, folder: Path) -> Self:
        return from_json(files.read(folder / "plan.json"), cls, "the sandbox's plan")

    @property
    def nodes(self) -> list[str]:
        return [name for name in self.ports if name.startswith("node-")]

    @property
    def stages(self) -> list[list[str]]:
        """Lists the parties in stages, each of which needs those before it."""
        options = self.options
        optional = {
            "model": not (options.backend or options.own_models),
            **{model_of(node): options.own_models for node in self.nodes},
            "backend": options.remote,
            "issuer": options.tokens,
        }
        first = ["vendors", "log", "relay", *(name for name, used in optional.items() if used)]
        return [first, self.nodes]

    @property
    def model_url(self) -> str:
        return self.options.backend or self.url("model")

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def compose_path(self, node: str) -> Path:
        """Returns the file that the node is measured to run when it next starts."""
        return self.path(f"{node}.compose")

    def listen(self, party: str) -> str:
        return f"127.0.0.1:{self.ports[party]}"

    def url(self, party: str) -> str:
        return f"http://{self.listen(party)}"

    def gateway_url(self, node: str) -> str:
        return self.url(node) + GATEWAY_PATH


def model_of(node: str) -> str:
    """Names the stand-in that a node has to itself under `own_models`."""
    return node.replace("node", "model")


def require_local_origin(url: str) -> None:
    local = is_loopback(host_of(url, "--backend"))
    if not local or url.rstrip("/").count("/") != 2:
        raise ConfigError("--backend must be an origin on loopback, like http://127.0.0.1:8080")
