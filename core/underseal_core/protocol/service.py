"""The service file: all that a client trusts beyond the hardware vendors' roots."""

from typing import Annotated, Literal

from msgspec import Meta

from underseal_core.attestation.types import Policy, SimulatedRoots
from underseal_core.schema import NodeName, Record
from underseal_core.urls import require_https

DEFAULT_MAX_AGE = 3600


class LogTrust(Record):
    policy: str  # C2SP tlog-policy: the log's key, the witnesses and their quorum.
    # Older cosignatures do not count, so this is the longest delay of a revocation.
    max_age: Annotated[int, Meta(ge=1, le=7 * 86400)] = DEFAULT_MAX_AGE
    own_witnesses: tuple[str, ...] = ()  # Those in `policy` that the publisher runs itself.


class Service(Record):
    version: Literal[1]
    relay: str | Annotated[tuple[str, ...], Meta(min_length=1, max_length=16)]
    nodes: Annotated[tuple[NodeName, ...], Meta(min_length=1)]
    log: LogTrust
    min_nodes: Annotated[int, Meta(ge=1)] = 1
    hardware: Policy = Policy()
    issuer: str | None = None
    simulated: SimulatedRoots | None = None

    @property
    def relays(self) -> tuple[str, ...]:
        return (self.relay,) if isinstance(self.relay, str) else self.relay

    def __post_init__(self) -> None:
        for relay in self.relays:
            require_https(relay, "relay")
        if self.issuer is not None:
            require_https(self.issuer, "issuer")
