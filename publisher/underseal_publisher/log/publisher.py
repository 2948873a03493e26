"""A publisher's folder: its keys, its log and its service file.

service.toml    for app developers; the publisher reads its witnesses from it too
log/            public: the checkpoint, the tiles, the rosters and the compose files
private/        the log's key, its last append, and the built-in witnesses
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from underseal_core.attestation.types import Policy, SimulatedRoots
from underseal_core.errors import ConfigError, Error, FormatError, NetworkError, StateError
from underseal_core.protocol.manifest import (
    MAX_NODES,
    MAX_ROSTER,
    Entry,
    Manifest,
    Node,
    read_roster,
)
from underseal_core.protocol.service import DEFAULT_MAX_AGE, LogTrust, Service
from underseal_core.protocol.token_keys import TokenKeys
from underseal_core.release_log import entries, invariants
from underseal_core.release_log.describe import when
from underseal_core.schema import digest, from_json, from_toml
from underseal_core.tlog import checkpoint, keys
from underseal_core.tlog.keys import KeyType, Signer
from underseal_core.tlog.note import Note
from underseal_core.tlog.policy import Party
from underseal_core.tlog.tiles import MAX_ENTRY
from underseal_core.verify.witnesses import policy_of, quorum
from underseal_net.remote.views import signed_views
from underseal_net.storage import files
from underseal_publisher.log import service_file
from underseal_publisher.log.cosigning import Round, wait_for
from underseal_publisher.log.ledger import Ledger, Tip
from underseal_publisher.witness.witness import Witness

_DEFAULT_HARDWARE = Policy()


class NotWitnessed(NetworkError):
    """The entry is in the log for good, but clients do not see it until a quorum cosigns."""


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


class Publisher:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.service_path = directory / "service.toml"
        self.log_directory = directory / "log"
        self._private = directory / "private"
        self._ledger = Ledger(self.log_directory, self._private)
        path = self._private / "log.key"
        if not self._private.exists():
            raise ConfigError(f"{directory} holds no log; `underseal-publisher init` makes one")
        try:
            self._signer = Signer.parse(files.read(path).decode("utf-8-sig").strip())
        except (FormatError, UnicodeDecodeError):
            raise StateError(f"{path} is damaged; restore it from a backup") from None
        self.vkey = self._signer.verifier.vkey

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

    def manifest(self) -> Manifest:
        return self._manifest(self._ledger.tip())

    def token_keys(self) -> TokenKeys | None:
        """Returns the manifest's token keys, without the cost of reading a large roster."""
        return entries.read(self._ledger.tip().entry).tokens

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
        self, change: Callable[[Manifest], Manifest], composes: Iterable[bytes] = ()
    ) -> Manifest:
        """Appends the changed manifest, if it differs. `change` runs under the writer's lock."""
        # It reads the service file, too: an entry that could not be cosigned is not appended.
        self.require_newest()
        by_digest = {digest(compose): compose for compose in composes}
        with self._ledger.locked() as tip:
            before = self._manifest(tip)
            after = change(before)
            entry, roster = _encode(after, tip.revoked)
            # Only for new releases: a file that was lost must not hold up a withdrawal.
            for missing in after.compose_digests() - before.compose_digests() - by_digest.keys():
                if not self._ledger.compose_path(missing).exists():
                    raise ConfigError(f"the compose file {missing} must be published with it")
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
        # Asked before the lock is taken, so another writer can only put this folder further ahead.
        views = wait_for(signed_views(addresses, self._signer.verifier))
        with self._ledger.locked() as tip, self._ledger.tree(tip) as tree:
            for url, seen in views.items():
                if seen.size > tree.size or tree.root_at(seen.size) != seen.root:
                    raise StateError(
                        f"{url} shows a checkpoint of size {seen.size:,} that this log's key "
                        f"signed, but that this folder, at size {tree.size:,}, does not hold. It "
                        "is probably an old backup. Nothing was signed: going on would fork the "
                        "log, and clients would refuse it for good.\n"
                        "hint: restore the newest copy of the whole folder. If there is none, "
                        "start a new log, as docs/release-log.md says under Backups"
                    )

    def cosign(self, now: int | None = None) -> Cosigning:
        """Asks every witness of the service file to cosign the newest checkpoint, and serves it.

        A checkpoint that clients accept is never replaced by one that they would refuse. It is
        not renewed either, so an entry that lacks its quorum stops the service within `max_age`.
        """
        trust = self.service().log
        witnesses = policy_of(trust).witnesses
        built_in, damaged = self._built_in()
        with self._ledger.locked() as tip, self._ledger.tree(tip) as tree:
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
            self._ledger.serve(cosigned)
        return Cosigning(tree.size, failures, expires is not None, expires)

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
