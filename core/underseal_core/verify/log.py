"""The `log` check: the manifest is the last leaf of a checkpoint that was witnessed recently."""

from dataclasses import dataclass, field, replace

import msgspec

from underseal_core.errors import FormatError, VerificationError
from underseal_core.protocol.evidence import LogEvidence
from underseal_core.protocol.manifest import Manifest, Node, read, read_roster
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
    roster_sha256: str = ""  # Of the roster that the entry names. Version 1 had its nodes inline.
    # Until that roster has come, the nodes are none or an earlier head's: only names to try.
    lacks_roster: bool = False

    @property
    def roster(self) -> tuple[Node, ...]:
        return self.manifest.nodes

    def with_roster(self, roster: bytes) -> "Head":
        """Takes in the roster's bytes, or raises `FormatError` if they are not those named."""
        return self._with(read_roster(roster, self.roster_sha256), lacks_roster=False)

    def helped_by(self, other: "Head | None") -> "Head":
        """Borrows another head's nodes if it has none. They count if the roster is the same."""
        if other is None or not self.lacks_roster:
            return self
        lacks_roster = other.lacks_roster or other.roster_sha256 != self.roster_sha256
        return self._with(other.roster, lacks_roster=lacks_roster)

    def _with(self, nodes: tuple[Node, ...], *, lacks_roster: bool) -> "Head":
        manifest = msgspec.structs.replace(self.manifest, nodes=nodes)
        return replace(self, manifest=manifest, lacks_roster=lacks_roster)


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
        entry = read(stapled.manifest)
        head = Head(
            size,
            root,
            entry.with_nodes(()),
            witnessed.expires,
            f"entry {index:,} is the last in {origin}, {witnessed.summary}",
            note.encode().decode(),
            edge,
            entry.roster,
            lacks_roster=True,
        )
        return head if stapled.roster is None else head.with_roster(stapled.roster)
    except FormatError as error:
        raise VerificationError("log", str(error)) from None
