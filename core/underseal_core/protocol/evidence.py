"""A node's answer to a challenge, and how it is bound into the quote's reportData."""

from hashlib import sha256
from typing import Annotated, Literal

from msgspec import Meta

from underseal_core.attestation.types import GpuToken, Quote
from underseal_core.schema import Label, Record, Sha256, Time

_STATEMENT_LABEL = b"underseal statement v2"

MAX_STAPLED_ROSTER = 16 << 10
RUN_SIZE = 16

# What a machine says of its own boot, in the form that its kind of workload reads.
Boot = Annotated[bytes, Meta(max_length=16 << 10)]


class Statement(Record):
    """What the gateway's own code vouches for."""

    version: Literal[2]
    keys: bytes  # application/ohttp-keys: the only keys that a prompt is ever sealed to.
    expires: Time
    retiring: tuple[Sha256, ...]  # Digests of earlier `keys` that still open requests.
    models: tuple[Label, ...]
    backends: dict[Label, Sha256]  # For each remote model, the digest of its backend's quote.
    boot_quote: Sha256 | None  # The digest of the quote that binds this machine's GPUs.
    # Drawn when the gateway starts. Two runs at once on one machine can tell users apart.
    run: Annotated[bytes, Meta(min_length=RUN_SIZE, max_length=RUN_SIZE)]
    age: Annotated[int, Meta(ge=0, le=(1 << 53) - 1)]  # Milliseconds since the run began to serve.


class NonceProof(Record):
    """RFC 6962 inclusion of one client's nonce among those that a quote answers."""

    index: Annotated[int, Meta(ge=0)]
    size: Annotated[int, Meta(ge=1)]
    path: Annotated[tuple[bytes, ...], Meta(max_length=32)]


class LogEvidence(Record):
    manifest: bytes  # The log's last entry.
    proof: bytes  # A C2SP tlog-proof of it, which ends with the cosigned checkpoint.
    tiles: dict[str, bytes]  # The right edge of the tree, by tlog-tiles path.
    roster: bytes | None  # The one that the manifest names, while it is small.


class GpuEvidence(Record):
    boot_quote: Quote  # Its reportData[32:64] is the token's nonce.
    token: GpuToken


class BackendEvidence(Record):
    boot_quote: Quote
    boot: Boot
    token: GpuToken | None


class Evidence(Record):
    version: Literal[2]
    # The bytes that were hashed, never encoded again. Any VM can have them quoted, so they are few.
    statement: Annotated[bytes, Meta(max_length=64 << 10)]
    quote: Quote
    boot: Boot
    log: LogEvidence
    gpu: GpuEvidence | None
    backends: dict[Label, BackendEvidence]
    nonce: NonceProof  # Last, as it alone differs between the clients that one quote answers.


def statement_binding(statement: bytes) -> bytes:
    """reportData[0:32].

    It is always a labelled hash: SecretVM's key service encrypts a VM's secrets to whatever
    public key stands in these bytes.
    """
    return sha256(_STATEMENT_LABEL + statement).digest()
