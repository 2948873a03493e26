"""The `log` check: the manifest is the last leaf of a checkpoint that was witnessed recently."""

from dataclasses import dataclass, field

from underseal_core.errors import FormatError, VerificationError
from underseal_core.protocol.evidence import LogEvidence
from underseal_core.protocol.manifest import Manifest, read
from underseal_core.protocol.service import LogTrust
from underseal_core.tlog import merkle, proof
from underseal_core.tlog.tree import Tree
from underseal_core.verify.witnesses import policy_of, quorum


@dataclass(frozen=True)
class Head:
    size: int
    root: bytes
    manifest: Manifest
    expires: int  # The last second before its quorum goes stale.
    summary: str
    checkpoint: str = field(repr=False)  # The note, with its signatures.
    edge: dict[str, bytes] = field(repr=False)  # The partial tiles, which give `root`.


def verify(stapled: LogEvidence, trust: LogTrust, now: int) -> Head:
    try:
        index, path, note = proof.parse(stapled.proof)
        origin, size, root = policy_of(trust).open_checkpoint(note)
        witnessed = quorum(note, trust, now)
        # An earlier leaf was published too, but a later one may have withdrawn what it lists.
        if index != size - 1:
            raise FormatError("the manifest is not the log's last entry")
        if (
            merkle.root_from_inclusion(merkle.leaf_hash(stapled.manifest), index, size, path)
            != root
        ):
            raise FormatError("the manifest is not in the log")
        edge = Tree.of(size, root, stapled.tiles).edge()
        manifest = read(stapled.manifest)
    except FormatError as error:
        raise VerificationError("log", str(error)) from None
    summary = f"entry {index:,} is the last in {origin}, {witnessed.summary}"
    return Head(size, root, manifest, witnessed.expires, summary, note.encode().decode(), edge)
