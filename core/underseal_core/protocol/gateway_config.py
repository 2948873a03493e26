"""The gateway's configuration.

It stands inline in the measured compose file. The gateway runs by it and the publisher derives
a release's models from it, so both read it here.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta

from underseal_core.attestation.types import Policy
from underseal_core.protocol.manifest import Ability, Backend, Model, Server, TokenCount, TokenRate
from underseal_core.schema import Label, Record, Sha256
from underseal_core.urls import host_of, require_https

ENV_CONFIG = "UNDERSEAL_CONFIG"  # Where a compose file puts this configuration, as TOML text.

# A SecretVM itself, as its containers see it, and its attest server.
SECRETVM_HOST = "172.17.0.1"
SECRETVM_ATTEST_URL = f"https://{SECRETVM_HOST}:29343"

# On dstack, where a container finds the guest agent and the file that the host supplies.
DSTACK_SOCKET = "/var/run/dstack.sock"
DSTACK_USER_CONFIG = "/run/user-config"

# The only inputs that come from the unmeasured environment. None of them can harm a user.
ENV_TLS_CERTIFICATE = "UNDERSEAL_TLS_CERTIFICATE"
ENV_TLS_KEY = "UNDERSEAL_TLS_KEY"
ENV_RELAY_CREDENTIAL = "UNDERSEAL_RELAY_CREDENTIAL"
ENV_BACKEND_API_KEY = "UNDERSEAL_BACKEND_API_KEY"
ENV_SPENT_STORE = "UNDERSEAL_SPENT_STORE"
UNMEASURED = frozenset(
    {ENV_TLS_CERTIFICATE, ENV_TLS_KEY, ENV_RELAY_CREDENTIAL, ENV_BACKEND_API_KEY, ENV_SPENT_STORE}
)
PROMPT_BYTES = 1 << 20  # What any model may be sent, since a server may cut or drop some of it.


class HardwareConfig(Record):
    provider: Literal["tdx-guest", "configfs-tsm", "sev-guest", "dstack"]
    attest_url: str | None = None  # A SecretVM's own attest server, for its GPUs and its app id.
    gpu: bool = False

    def __post_init__(self) -> None:
        if self.provider == "dstack":
            if self.attest_url is not None:
                raise ValueError("dstack has no attest server; remove attest_url")
        elif self.attest_url is not None:
            require_https(self.attest_url, "attest_url")
        elif self.gpu:
            raise ValueError("gpu needs attest_url, the address of this VM's attest server")


class LogConfig(Record, omit_defaults=True):
    url: str
    key: str  # The log's vkey.
    # Not trusted, yet measured: the host must not choose what a gateway calls from inside the VM.
    mirrors: Annotated[tuple[str, ...], Meta(max_length=8)] = ()

    def __post_init__(self) -> None:
        require_https(self.url, "url")
        for mirror in self.mirrors:
            require_https(mirror, "a mirror")


class TokenConfig(Record):
    sqlite: str | None = None  # One node's spent store. Without it, Valkey at ENV_SPENT_STORE.
    # The work that one token buys.
    max_request_bytes: Annotated[int, Meta(ge=1)] = 4 << 20
    max_output_tokens: Annotated[int, Meta(ge=1)] = 8192


class ModelConfig(Record):
    name: Label
    api_url: str  # The server's origin.
    weights_sha256: Sha256
    server: Server
    tags: tuple[str, ...] = ()
    extra_fields: tuple[Label, ...] = ()
    backend: Backend | None = None
    attest_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    # How many prompts its server runs at once. Without it, that server's own default.
    parallel: Annotated[int, Meta(ge=1)] | None = None
    # The fastest that it writes one answer. Only a model above 200 needs this.
    tokens_per_second: TokenRate | None = None
    context_length: TokenCount | None = None  # For one request and its answer.
    max_output_tokens: TokenCount | None = None
    abilities: tuple[Ability, ...] | None = None
    projector_sha256: Sha256 | None = None  # Of the second file that llama.cpp needs for images.
    max_prompt_bytes: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        host_of(self.api_url, "api_url")
        if self.remote and self.backend is None:
            raise ValueError("a model tagged tee needs a backend table: say what it must run")
        if self.remote and not self.api_url.startswith("https://"):
            raise ValueError("api_url of a model tagged tee must start with https://")
        if not self.remote and (self.backend or self.attest_port):
            raise ValueError('backend and attest_port need tags = ["tee"]')
        if self.projector_sha256 and (self.remote or self.server != "llama.cpp"):
            raise ValueError("projector_sha256 is for llama.cpp on the node itself")
        if "cache" in (self.abilities or ()):
            if self.remote or self.server == "ollama":
                raise ValueError("the ability cache needs llama.cpp or vLLM on the node itself")
            if self.server == "vllm" and "audio" in (self.abilities or ()):
                raise ValueError("vLLM cannot keep the caches of audio apart; drop cache or audio")

    @property
    def remote(self) -> bool:
        return any(tag.lower() == "tee" for tag in self.tags)

    @property
    def prompt_bytes(self) -> int:
        """The most text in one prompt. Ordinary text has about 4 bytes for each token."""
        return self.max_prompt_bytes or max(8 * (self.context_length or 0), PROMPT_BYTES)

    def published(self) -> Model:
        return Model(
            name=self.name,
            weights_sha256=self.weights_sha256,
            server=self.server,
            shared_cache=self.server == "ollama",  # Ollama has no switch for its prompt cache.
            extra_fields=self.extra_fields,
            backend=self.backend,
            tokens_per_second=self.tokens_per_second or UNSET,
            context_length=self.context_length or UNSET,
            max_output_tokens=self.max_output_tokens or UNSET,
            abilities=self.abilities or UNSET,
        )


class GatewayConfig(Record):
    version: Literal[1]
    listen: str
    hardware: HardwareConfig
    log: LogConfig
    models: Annotated[tuple[ModelConfig, ...], Meta(min_length=1)]
    policy: Policy = Policy()  # For remote backends. Clients judge this VM by their own.
    tokens: TokenConfig | None = None

    def __post_init__(self) -> None:
        if len({model.name for model in self.models}) < len(self.models):
            raise ValueError("two models have the same name; rename or remove one")
