"""The `consistency` check: every checkpoint that this device accepts lies on one history."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

import msgspec

from underseal._state.directory import ELSEWHERE, name_of, state_directory
from underseal_core.errors import FormatError, StateError, VerificationError
from underseal_core.protocol.fork import Fork
from underseal_core.protocol.service import LogTrust
from underseal_core.schema import Record, digest, to_json
from underseal_core.tlog import note
from underseal_core.tlog.tiles import WIDTH, above
from underseal_core.tlog.tree import Tree
from underseal_core.verify import witnesses
from underseal_core.verify.log import Head
from underseal_net.storage import files
from underseal_net.storage.record_file import Stored

_ADVICE = (
    "Restore it, or delete it to start afresh: this device then forgets the log's history and "
    "the revocations that it has seen."
)


class MissingTiles(VerificationError):
    """Asks the caller to fetch `paths` and observe again. Left unhandled, it is a failed check."""

    def __init__(self, paths: tuple[str, ...]) -> None:
        super().__init__("consistency", "tiles of the log are missing")
        self.paths = paths


class _Remembered(Record):
    version: Literal[1, 2]  # A head of version 1 has its nodes, and names no roster.
    head: Head
    revoked: frozenset[str]  # Compose digests that this device saw leave the manifest.
    # The full tiles of the last catching up. A node that lags may be unable to serve them.
    tiles: dict[str, bytes]


class History:
    """Keeps a log's newest head on disk. It holds no lock between calls, so `fork` is safe."""

    def __init__(self, trust: LogTrust, directory: Path | None = None) -> None:
        path = (directory or state_directory()) / "logs" / f"{name_of(trust)}.state"
        self._trust = trust
        self._file = Stored(path, _Remembered, _ADVICE, ELSEWHERE)
        self._cached: tuple[object, _Remembered | None] = (None, None)

    def newest(self) -> Head | None:
        """Returns the newest head, less any release once revoked, even if it is listed again."""
        known = self._load()
        return known.head if known else None

    def observe(self, head: Head, tiles: Mapping[str, bytes]) -> Head:
        """Joins `head` to the history. Returns the newest head, with the expiry of `head`."""
        known = self._load()
        if known and head.size <= known.head.size:
            self._join(head, known.head, {**tiles, **known.tiles})
        else:
            with self._file.locked():
                known = self._advance(self._file.read(), head, tiles)
        if known.head.lacks_roster:
            known = self._complete(known, head)
        if head.size == known.head.size:
            # Not the stored manifest: an older client may have skipped some of its releases.
            return _without(head.helped_by(known.head), known.revoked)
        # Apps share this file, and the one that stored the head may trust the publisher alone.
        if not witnesses.ever_met(note.parse(known.head.checkpoint.encode()), self._trust):
            raise VerificationError(
                "consistency",
                f"this device has seen the log at {known.head.size:,} entries, which this service "
                f"file's witnesses have not cosigned, and the node shows only {head.size:,}",
            )
        return replace(known.head, expires=head.expires)

    def keep_roster(self, head: Head) -> None:
        """Keeps the roster of `head`, if that is the one that the stored head lacks."""
        if (known := self._load()) and known.head.lacks_roster:
            self._complete(known, head)

    def _advance(
        self, known: _Remembered | None, head: Head, tiles: Mapping[str, bytes]
    ) -> _Remembered:
        revoked: frozenset[str] = frozenset()
        used: dict[str, bytes] = {}
        if known:
            used = self._join(head, known.head, {**tiles, **known.tiles}) or known.tiles
            if head.size <= known.head.size:  # Another process was quicker.
                return known
            gone = known.head.manifest.compose_digests() - head.manifest.compose_digests()
            revoked = known.revoked | gone
            head = head.helped_by(known.head)
        known = _Remembered(2, _without(head, revoked), revoked, used)
        self._file.write(known)
        return known

    def _complete(self, known: _Remembered, head: Head) -> _Remembered:
        if known.head.helped_by(head).lacks_roster:
            return known
        known = msgspec.structs.replace(known, head=known.head.helped_by(head))
        with self._file.locked():
            stored = self._file.read()
            if stored and stored.head.root == known.head.root:  # No other process has moved on.
                self._file.write(known)
        return known

    def _join(self, one: Head, other: Head, offered: Mapping[str, bytes]) -> dict[str, bytes]:
        """Checks that the smaller tree is a prefix of the larger; returns the full tiles used."""
        if (one.size, one.root) == (other.size, other.root):
            return {}
        old, new = sorted((one, other), key=lambda head: head.size)
        full = [tile for tile in above(old.size, new.size) if tile.width == WIDTH]
        if missing := tuple(tile.path for tile in full if tile.path not in offered):
            raise MissingTiles(missing)
        try:
            tree = Tree.of(new.size, new.root, {**offered, **new.edge})
            used = {tile.path: tree.tile(tile) for tile in full}
        except FormatError as error:
            # Tiles are unsigned, so this says nothing about the log.
            raise VerificationError("consistency", f"the node sent a bad tile: {error}") from None
        if tree.root_at(old.size) != old.root:
            kept = self._keep_proof(old, new, new.edge | used)
            raise VerificationError(
                "consistency",
                f"the log has forked: it signed checkpoints of sizes {old.size:,} and "
                f"{new.size:,} that lie on different histories; {kept}",
            )
        return used

    def _keep_proof(self, old: Head, new: Head, tiles: dict[str, bytes]) -> str:
        name = f"{self._file.path.stem}.fork-{digest(old.root + new.root)[:16]}.json"
        path = self._file.path.with_name(name)
        try:
            files.write_atomically(path, to_json(Fork(1, (old.checkpoint, new.checkpoint), tiles)))
        except StateError as error:
            return f"the proof is lost: {error}. {ELSEWHERE}"
        return f"both are kept as proof in {path}"

    def _load(self) -> _Remembered | None:
        try:
            status = self._file.path.stat()
        except OSError:
            return self._file.read()  # It tells a missing file from an unreadable one.
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        cached = self._cached
        if cached[0] != stamp:
            # A write between the stat and the read only costs one more read next time.
            cached = self._cached = (stamp, self._file.read())
        return cached[1]


def _without(head: Head, revoked: frozenset[str]) -> Head:
    releases = tuple(r for r in head.manifest.releases if r.compose_sha256 not in revoked)
    return replace(head, manifest=msgspec.structs.replace(head.manifest, releases=releases))
