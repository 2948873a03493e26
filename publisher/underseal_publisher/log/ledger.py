"""The log on disk.

An append takes effect in one atomic write, of a private record that holds the entry and its signed
checkpoint. The public files follow from that record, so whoever takes the lock next finishes what
a crash left undone, and no public path is ever written with two different contents.

The record also holds a stamp: the time at which the file system made one empty file. No program
can copy that time, so a folder that was restored or copied knows it with nobody to ask.
"""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from underseal_core.errors import ConfigError, FormatError, StateError
from underseal_core.protocol import endorsement
from underseal_core.protocol.manifest import MAX_ROSTER, Node, read_roster, roster_path
from underseal_core.schema import Record, digest
from underseal_core.tlog import checkpoint, note, tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.keys import Signer, Verifier
from underseal_core.tlog.note import Note
from underseal_core.tlog.tiles import ENTRIES, WIDTH, Tile
from underseal_core.tlog.tree import Tree
from underseal_net.storage import files
from underseal_net.storage.record_file import Stored

_PUBLIC = 0o644
_ADVICE = "Restore a backup of the whole folder, and run `recover`."
_COPY = 0  # The stamp of a folder that may not sign.


class Tip(Record):
    """The last append."""

    version: Literal[1, 2]
    entry: bytes
    signed: str  # Its checkpoint, with the log's signature alone.
    revoked: frozenset[str]  # Every compose digest that has ever left the manifest.
    stamp: int | None = None  # Version 1 had none.

    @property
    def note(self) -> Note:
        return note.parse(self.signed.encode())

    @property
    def checkpoint(self) -> Checkpoint:
        return checkpoint.parse(self.note)


class Ledger:
    """Reads and writes the log's files. Hold `locked` for all but `tip`, `nodes` and `served`."""

    def __init__(self, public: Path, private: Path) -> None:
        self.public = public
        self._state = Stored(private / "log.state", Tip, _ADVICE)
        self._stamps = private / "stamps"

    def tip(self) -> Tip:
        tip = self._state.read()
        if tip is None:
            raise StateError(f"{self._state.path} is missing. {_ADVICE}")
        return tip

    def served(self) -> Note | None:
        try:
            served = note.parse((self.public / "checkpoint").read_bytes())
            checkpoint.parse(served)
        except (OSError, FormatError):
            return None  # The next cosigning writes it again.
        return served

    def start(self, signer: Signer, entry: bytes, roster: bytes) -> None:
        with self._state.locked():
            if self._state.read() is not None:
                raise StateError(f"{self._state.path} already holds a log")
            self.add_roster(roster)
            self._commit(signer, 0, entry, frozenset(), own=True)

    @contextmanager
    def locked(self, *, catching_up: bool = False) -> Iterator[Tip]:
        with self._state.locked():
            tip = self.tip()
            size = tip.checkpoint.size
            following = tiles.last_bundle(size + 1)
            later = self._path(following).exists() or self._path(following.full).exists()
            if later and not catching_up:
                raise StateError(f"{self._state.path} is older than {self.public}; run `recover`")
            if not self._path(tiles.last_bundle(size)).exists():
                self._write(tiles.append(size - 1, tip.entry, self._read))
            yield tip

    @contextmanager
    def tree(self, tip: Tip) -> Iterator[Tree]:
        _, size, root = tip.checkpoint
        try:
            yield Tree(size, root, self._read)
        except FormatError as error:
            raise StateError(f"{self.public} is damaged: {error}. {_ADVICE}") from None

    def is_original(self, tip: Tip) -> bool:
        """Whether this very folder made the last append, or was claimed since."""
        with suppress(OSError):
            return (self._stamps / str(tip.checkpoint.size)).stat().st_ctime_ns == tip.stamp
        return False

    def claim(self, tip: Tip) -> None:
        self._keep(tip, own=True)

    def append(
        self, signer: Signer, tip: Tip, entry: bytes, revoked: frozenset[str], *, own: bool = True
    ) -> None:
        # Signing on top of a damaged file would fork the log for good.
        with self.tree(tip) as tree:
            bundle = tiles.last_bundle(tree.size)
            tree.entries(bundle.number, self._read(bundle))
        self._commit(signer, tree.size, entry, revoked, own=own)

    def endorsed(self, log: Verifier) -> tuple[int, int]:
        """Returns the rank of the endorsement that is served."""
        with suppress(OSError, FormatError):
            return endorsement.verify((self.public / endorsement.PATH).read_bytes(), log).rank
        return 0, 0

    def endorse(self, signer: Signer, cosigned: Note) -> bytes:
        # The time keeps it growing through a restore, and the count through a wrong clock.
        serial = max(self.endorsed(signer.verifier)[1] + 1, time.time_ns() // 1_000_000)
        return endorsement.sign(signer, serial, cosigned)

    def serve(self, cosigned: Note, endorsed: bytes) -> None:
        files.write_atomically(self.public / endorsement.PATH, endorsed, _PUBLIC)
        files.write_atomically(self.public / "checkpoint", cosigned.encode(), _PUBLIC)
        # Partial bundles repeat each other. Readers fall back to the full one, once it is there.
        size = checkpoint.parse(cosigned).size
        if size >= WIDTH:
            for tile in (Tile(ENTRIES, size // WIDTH - 1, 1), Tile(0, size // WIDTH - 1, 1)):
                shutil.rmtree(self._path(tile).parent, ignore_errors=True)

    def add_compose(self, compose: bytes) -> None:
        files.write_atomically(self.compose_path(digest(compose)), compose, _PUBLIC)

    def add_roster(self, roster: bytes) -> None:
        path = self.public / roster_path(digest(roster))
        if not path.exists() or path.read_bytes() != roster:
            files.write_atomically(path, roster, _PUBLIC)

    def nodes(self, sha256: str) -> tuple[Node, ...]:
        path = self.public / roster_path(sha256)
        try:
            return read_roster(files.read(path, MAX_ROSTER), sha256)
        except (ConfigError, FormatError) as error:
            raise StateError(
                f"{path} is missing or damaged ({error}). Restore it from any copy of the log."
            ) from None

    def compose_path(self, sha256: str) -> Path:
        return self.public / "compose" / sha256

    def _commit(
        self, signer: Signer, size: int, entry: bytes, revoked: frozenset[str], *, own: bool
    ) -> None:
        added = tiles.append(size, entry, self._read)
        root = tiles.subtree(0, size + 1, size + 1, lambda t: added.get(t) or self._read(t))
        unsigned = Note(Checkpoint(signer.verifier.name, size + 1, root).encode(), ())
        signed = unsigned.signed([signer.sign(unsigned)])
        self._keep(Tip(2, entry, signed.encode().decode(), revoked), own=own)
        self._write(added)

    def _keep(self, tip: Tip, *, own: bool) -> None:
        path = self._stamps / str(tip.checkpoint.size)
        if own:
            files.write_atomically(path, b"")
        self._state.write(replace(tip, version=2, stamp=path.stat().st_ctime_ns if own else _COPY))
        # Or an earlier record, put back alone, would still find its stamp.
        for earlier in set(self._stamps.glob("*")) - {path}:
            earlier.unlink()

    def _write(self, added: dict[Tile, bytes]) -> None:
        for tile, data in added.items():  # The bundle is last, so it marks a finished append.
            files.write_atomically(self._path(tile), data, _PUBLIC)

    def _read(self, tile: Tile) -> bytes:
        try:
            return self._path(tile).read_bytes()
        except OSError as error:
            problem = f"cannot read {self._path(tile)}: {error.strerror}"
            raise StateError(f"{problem}. {_ADVICE}") from None

    def _path(self, tile: Tile) -> Path:
        return self.public / tile.path
