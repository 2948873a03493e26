"""A publisher's folder: its keys, its log and its service file.

service.toml    for app developers; the publisher reads its witnesses from it too
log/            public: the checkpoint, the tiles, the rosters and the compose files
private/        the log's key, its last append, the witnesses in use, and the built-in witnesses
"""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Self

from msgspec.structs import replace

from underseal_core.attestation.types import Policy, SimulatedRoots
from underseal_core.errors import ConfigError, Error, FormatError, NetworkError, StateError
from underseal_core.protocol import endorsement
from underseal_core.protocol.manifest import (
    MAX_NODES,
    MAX_ROSTER,
    Entry,
    Manifest,
    Node,
    read_roster,
)
from underseal_core.protocol.service import DEFAULT_MAX_AGE, LogTrust, Service
from underseal_core.release_log import entries, invariants
from underseal_core.release_log.describe import when
from underseal_core.schema import Record, digest, from_json, from_toml
from underseal_core.tlog import checkpoint, keys, merkle, tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.keys import KeyType, Signer
from underseal_core.tlog.note import Note
from underseal_core.tlog.policy import Party
from underseal_core.tlog.tiles import MAX_ENTRY, WIDTH, Tile
from underseal_core.tlog.tree import Tree
from underseal_core.verify.witnesses import policy_of, quorum
from underseal_net.remote.views import signed_views
from underseal_net.storage import files
from underseal_net.storage.record_file import Stored
from underseal_publisher.log import quorums, service_file
from underseal_publisher.log.cosigning import Round, wait_for
from underseal_publisher.log.folder import PublicFolder
from underseal_publisher.log.ledger import Ledger, Tip
from underseal_publisher.witness.witness import Witness

_DEFAULT_HARDWARE = Policy()


class NotWitnessed(NetworkError):
    """The entry is in the log for good, but clients do not see it until a quorum cosigns."""


class MayNotSign(StateError):
    """The folder is a copy, or is behind one. Signing could undo a revocation or fork the log."""


class _Accepted(Record):
    version: Literal[1]
    trust: LogTrust


class _Ahead(Record):
    """A checkpoint that the folder was shown and lacked. It counts until the folder has it."""

    version: Literal[1]
    where: str
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Cosigning:
    size: int
    failures: dict[str, str]  # Why each witness that did not cosign did not.
    in_force: bool  # Whether the newest entry is served with a quorum.
    expires: int | None  # When clients stop accepting what is served, if they accept it now.

    def require(self) -> None:
        if self.in_force:
            return
        meanwhile = "Clients accept no checkpoint that is served now."
        if self.expires is not None:
            meanwhile = (
                "Clients still accept an earlier manifest, with any release revoked since, until "
                f"{when(self.expires)}, and then refuse every node."
            )
        raise NotWitnessed(
            f"entry {self.size - 1:,} is in the log but NOT IN FORCE: too few witnesses cosigned."
            + "".join(f"\n  {name}: {why}" for name, why in self.failures.items())
            + f"\n{meanwhile} Witnesses that have not seen this entry will still renew the earlier "
            "one for anyone who can reach them, so if this is a revocation, also have the relay "
            "drop the nodes that run the release."
            "\nhint: `serve` keeps trying, and `cosign` tries now"
        )


class Publisher(PublicFolder):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self._private = directory / "private"
        self._ledger = Ledger(self.log_directory, self._private)
        path = self._private / "log.key"
        try:
            self._signer = Signer.parse(files.read(path).decode("utf-8-sig").strip())
        except (FormatError, UnicodeDecodeError):
            raise StateError(f"{path} is damaged; restore it from a backup") from None
        self.key = self._signer.verifier
        self.vkey = self.key.vkey
        advice = "Restore it from a backup, or delete it."
        self._accepted = Stored(self._private / "trust.state", _Accepted, advice)
        self._ahead = Stored(self._private / "ahead.state", _Ahead, advice)

    @classmethod
    def create(
        cls,
        directory: Path,
        *,
        origin: str,
        relay: str | tuple[str, ...],
        nodes: Sequence[str | Node],
        witnesses: Sequence[tuple[str, str]] = (),
        built_in: int | None = None,
        threshold: int | None = None,
        log_url: str | None = None,
        max_age: int = DEFAULT_MAX_AGE,
        hardware: Policy = _DEFAULT_HARDWARE,
        simulated: SimulatedRoots | None = None,
        issuer: str | None = None,
        min_nodes: int = 1,
    ) -> "Publisher":
        """Makes the keys, the service file and a log whose first manifest has no release.

        `nodes` are the names that clients start from; one given as a `Node` joins the roster too.
        `witnesses` are other people's, each a vkey and an address; without any, one is built in.
        `threshold` of them all must cosign, by default a majority.
        """
        for name in ("service.toml", "log", "private"):
            if (directory / name).exists():
                raise ConfigError(f"{directory / name} exists; a new log needs a folder of its own")
        try:
            signer = Signer.generate(origin, KeyType.ED25519)
            own = [
                Signer.generate(f"{origin}/witness-{n + 1}", KeyType.ED25519_COSIGNATURE)
                for n in range(int(not witnesses) if built_in is None else built_in)
            ]
        except FormatError as error:
            raise ConfigError(f"the origin names the log's key, and {error}") from None
        policy = service_file.policy_text(
            Party(signer.verifier, log_url),
            [*(Party(key.verifier) for key in own), *map(_external, witnesses)],
            threshold,
        )
        trust = LogTrust(policy, max_age, tuple(key.verifier.name for key in own))
        names = tuple(node if isinstance(node, str) else node.name for node in nodes)
        for repeated in (name for name, count in Counter(names).items() if count > 1):
            raise ConfigError(f"node {repeated} is named twice")
        service = Service(1, relay, names, trust, min_nodes, hardware, issuer, simulated)
        text = service_file.render(service)
        policy_of(from_toml(text, Service, "the service file").log)
        listed = tuple(node for node in nodes if isinstance(node, Node))
        entry, roster = _encode(Manifest(2, nodes=listed), frozenset())

        private = directory / "private"
        Ledger(directory / "log", private).start(signer, entry, roster)
        files.write_atomically(private / "log.key", f"{signer.private_key()}\n".encode())
        for number, key in enumerate(own, 1):
            Witness.with_key(private / f"witness-{number}", key).add_log(signer.verifier.vkey)
        files.write_atomically(directory / "service.toml", text, 0o644)
        publisher = cls(directory)
        publisher.cosign()  # Other people's witnesses cannot know the new key yet.
        return publisher

    def service(self) -> Service:
        service = files.load_toml(self.service_path, Service)
        if policy_of(service.log).logs[0].key.vkey != self.vkey:
            raise ConfigError(f"{self.service_path} does not name this log's key, {self.vkey}")
        return service

    def trust(self) -> LogTrust:
        """Returns the service file's rules, or the earlier ones while an edit is refused."""
        edited, accepted = self.service().log, self._accepted.read()
        return accepted.trust if accepted and any(quorums.harms(accepted.trust, edited)) else edited

    def refused_edit(self) -> list[str]:
        """Returns the harm that the service file's witnesses would do, until it is accepted."""
        accepted = self._accepted.read()
        return list(quorums.harms(accepted.trust if accepted else None, self.service().log))

    def accept_edit(self) -> None:
        if (record := _Accepted(1, self.service().log)) != self._accepted.read():
            self._accepted.write(record)

    def manifest(self) -> Manifest:
        return self._manifest(self._ledger.tip())

    def size(self) -> int:
        return self._ledger.tip().checkpoint.size

    def served_size(self) -> int:
        served = self._ledger.served()
        return checkpoint.parse(served).size if served else 0

    def served_until(self, now: int) -> int | None:
        """Returns when clients stop accepting what is served, if they accept it now."""
        served = self._ledger.served()
        return _expiry(served, self.trust(), now) if served else None

    def is_original(self) -> bool:
        return self._ledger.is_original(self._ledger.tip())

    def compose(self, sha256: str) -> bytes:
        """Returns a compose file that was published."""
        return files.read(self._ledger.compose_path(sha256))

    def update(
        self, change: Callable[[Manifest], Manifest], composes: Iterable[bytes] = ()
    ) -> Manifest:
        """Appends the changed manifest and has it cosigned, or raises `NotWitnessed`."""
        manifest = self.append(change, composes)
        self.cosign().require()
        return manifest

    def append(
        self,
        change: Callable[[Manifest], Manifest],
        composes: Iterable[bytes] = (),
        review: Callable[[Manifest, Manifest], None] = lambda before, after: None,
        *,
        looked: bool = False,
    ) -> Manifest:
        """Appends the changed manifest, if it differs and `review` does not raise.

        Both functions run under the writer's lock. `looked` says that `require_holds` just passed.
        """
        # It reads the service file, too: an entry that could not be cosigned is not appended.
        if not looked:
            self.require_newest()
        by_digest = {digest(compose): compose for compose in composes}
        with self._ledger.locked() as tip:
            self._require_original(tip)
            before = self._manifest(tip)
            after = change(before)
            entry, roster = _encode(after, tip.revoked)
            # Only for new releases: a file that was lost must not hold up a withdrawal.
            for missing in after.compose_digests() - before.compose_digests() - by_digest.keys():
                if not self._ledger.compose_path(missing).exists():
                    raise ConfigError(f"the compose file {missing} must be published with it")
            review(before, after)
            for compose in by_digest.values():
                self._ledger.add_compose(compose)
            if after != before:
                self._ledger.add_roster(roster)
                after = replace(after, version=2)
                revoked = invariants.revoked_after(before, after, tip.revoked)
                self._ledger.append(self._signer, tip, entry, revoked)
        return after

    def require_newest(self) -> None:
        """Refuses a folder that lacks a checkpoint which the log's address or a witness shows."""
        policy = policy_of(self.service().log)
        parties = (*policy.logs, *policy.witnesses.values())
        addresses = {party.url: party for party in parties if party.url}
        self.require_holds(wait_for(signed_views(addresses, self.key)))

    def require_holds(self, views: Mapping[str, Checkpoint], *, own: bool = True) -> None:
        """Refuses a folder that lacks one of these checkpoints or, with `own`, is a copy.

        Get them before this takes the lock: another writer can only put the folder further ahead.
        """
        with self._ledger.locked() as tip, self._ledger.tree(tip) as tree:
            earlier = self._ahead.read()
            shown = [(earlier.where, earlier.checkpoint)] if earlier else []
            lacking = [(w, seen) for w, seen in (*shown, *views.items()) if not _has(tree, seen)]
            if lacking:
                where, seen = max(lacking, key=lambda pair: pair[1].size)
                self._ahead.write(_Ahead(1, where, seen))
                raise MayNotSign(
                    f"{where} has shown a checkpoint of size {seen.size:,} that this log's key "
                    f"signed, but that this folder, at size {tree.size:,}, does not hold. It is "
                    "probably an old backup. Nothing was signed: going on could undo a revocation "
                    "or fork the log.\nhint: `recover` catches up from the nodes, the mirrors or "
                    "a copy that you name. If none has the entries, start a new log"
                )
            if own:
                self._require_original(tip)

    def claim(self) -> Self:
        """Lets this folder sign. The caller answers for it that no other copy is ahead."""
        with self._ledger.locked() as tip:
            self._ledger.claim(tip)
        return self

    @contextmanager
    def rehearsal(self) -> Iterator["Publisher"]:
        """Yields a scratch copy, which may catch up but not sign.

        It is made of links, so it copies no key. A write replaces a link, and never follows one.
        """
        with TemporaryDirectory(dir=self._private, prefix=".rehearsal-") as name:
            scratch, source = Path(name), self.directory.absolute()
            (scratch / "private").mkdir()
            with self._ledger.locked(catching_up=True):
                shutil.copytree(source / "log", scratch / "log", copy_function=os.symlink)
                for path in (source / "private").glob("*.state"):
                    shutil.copy(path, scratch / "private")
            for file in ("service.toml", "private/log.key"):
                (scratch / file).symlink_to(source / file)
            yield Publisher(scratch)

    def require_leads_to(self, missed: Sequence[bytes], target: Checkpoint) -> None:
        with self._ledger.locked(catching_up=True) as tip:
            self._require_leads_to(tip, missed, target)

    def replay(self, missed: Sequence[bytes], target: Checkpoint) -> None:
        """Takes in the entries that lead to a checkpoint which the log signed elsewhere."""
        with self._ledger.locked(catching_up=True) as tip:
            self._require_leads_to(tip, missed, target)
            for entry in missed:
                before, after = entries.releases_of(tip.entry), entries.releases_of(entry)
                revoked = invariants.revoked_after(before, after, tip.revoked)
                self._ledger.append(self._signer, tip, entry, revoked, own=False)
                tip = self._ledger.tip()

    def serve_endorsed(self, endorsed: bytes) -> None:
        """Serves another folder's cosignatures, if they are newer and this one has the entries."""
        found = endorsement.verify(endorsed, self.key)
        with self._ledger.locked() as tip, self._ledger.tree(tip) as tree:
            newer = found.rank > self._ledger.endorsed(self.key)
            if newer and _has(tree, checkpoint.parse(found.cosigned)):
                self._ledger.serve(found.cosigned, endorsed)

    def cosign(self, now: int | None = None) -> Cosigning:
        """Asks every witness of the service file to cosign the newest checkpoint, and serves it.

        A checkpoint that clients accept is never replaced by one that they would refuse. It is
        not renewed either, so an entry that lacks its quorum stops the service within `max_age`.
        """
        trust = self.trust()
        witnesses = policy_of(trust).witnesses
        built_in, damaged = self._built_in()
        with self._ledger.locked() as tip, self._ledger.tree(tip) as tree:
            self._require_original(tip)
            if not self.refused_edit():
                self.accept_edit()
            now = int(time.time()) if now is None else now
            served = self._ledger.served() or tip.note
            last_size = min(checkpoint.parse(served).size, tree.size)
            lines, failures = Round(tip.note, tree, last_size, built_in, now).ask(witnesses)
            failures |= damaged
            # A witness that is down for a while keeps its vote until that goes stale.
            earlier = Note(tip.note.text, served.signatures)
            kept = [key.line(earlier) for key, _ in witnesses.values() if _holds(key, earlier)]
            cosigned = tip.note.signed([*filter(None, kept), *lines])
            expires, served_until = _expiry(cosigned, trust, now), _expiry(served, trust, now)
            if expires is None and served_until is not None:
                return Cosigning(tree.size, failures, served.text == cosigned.text, served_until)
            self._ledger.serve(cosigned, self._ledger.endorse(self._signer, cosigned))
        return Cosigning(tree.size, failures, expires is not None, expires)

    def _require_original(self, tip: Tip) -> None:
        if tip.stamp is None:  # Written before there were stamps, so there is nothing to go by.
            self._ledger.claim(tip)
        elif not self._ledger.is_original(tip):
            raise MayNotSign(
                f"{self.directory.absolute()} was restored or copied, or its files' owner or mode "
                "was changed. It may lack the log's last entries, so nothing was signed: that "
                "could undo a revocation or fork the log.\nhint: run `recover`"
            )

    def _require_leads_to(self, tip: Tip, missed: Sequence[bytes], target: Checkpoint) -> None:
        with self._ledger.tree(tip) as tree:
            row = (Tile.at(0, n, tree.size) for n in range((tree.size - 1) // WIDTH + 1))
            leaves = tiles.hashes(b"".join(map(tree.tile, row)))
        leaves += map(merkle.leaf_hash, missed)
        if (len(leaves), merkle.root(leaves)) != (target.size, target.root):
            raise FormatError("its entries do not lead from this folder's to its checkpoint")

    def _manifest(self, tip: Tip) -> Manifest:
        entry = entries.read(tip.entry)
        if isinstance(entry, Entry):
            return entry.with_nodes(self._ledger.nodes(entry.roster))
        return entry.manifest()

    def _built_in(self) -> tuple[dict[keys.Verifier, Witness], dict[str, str]]:
        """Returns the built-in witnesses that work, and why each of the others does not."""
        working, damaged = {}, {}
        for path in self._private.glob("witness-*/"):
            try:
                witness = Witness(path)
                working[witness.key] = witness
            except Error as error:
                damaged[path.name] = str(error)
        return working, damaged


def _external(witness: tuple[str, str]) -> Party:
    vkey, url = witness
    try:
        return Party(keys.parse_witness_key(vkey), url)
    except FormatError as error:
        raise ConfigError(f"the key of the witness at {url!a}: {error}") from None


def _encode(manifest: Manifest, revoked: frozenset[str]) -> tuple[bytes, bytes]:
    entry, roster = manifest.encode()
    if len(manifest.nodes) > MAX_NODES or len(roster) > MAX_ROSTER:
        raise ConfigError(
            f"the roster would have {len(manifest.nodes):,} nodes in {len(roster):,} bytes, and "
            f"clients take {MAX_NODES:,} nodes in {MAX_ROSTER:,} bytes"
        )
    try:  # What clients cannot read stops them.
        read_roster(roster, from_json(entry, Entry, "the new manifest").roster)
    except FormatError as error:
        raise ConfigError(str(error)) from None
    for breach in invariants.breaches(manifest, revoked):
        raise ConfigError(breach)
    if len(entry) > MAX_ENTRY:
        raise ConfigError(
            f"the manifest would be {len(entry):,} bytes, and the log takes {MAX_ENTRY:,}; "
            "revoke releases that no node runs, or name fewer OS images"
        )
    return entry, roster


def _has(tree: Tree, seen: Checkpoint) -> bool:
    return seen.size <= tree.size and tree.root_at(seen.size) == seen.root


def _holds(key: keys.Verifier, note: Note) -> bool:
    with suppress(FormatError):
        key.verify(note)
        return True
    return False


def _expiry(note: Note, trust: LogTrust, now: int) -> int | None:
    try:
        return quorum(note, trust, now).expires
    except FormatError:
        return None
