"""The log on disk.

An append takes effect in one atomic write, of a private record that holds the entry and its signed
checkpoint. The public files follow from that record, so whoever takes the lock next finishes what
a crash left undone, and no public path is ever written with two different contents.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from underseal_core.errors import ConfigError, FormatError, StateError
from underseal_core.protocol.manifest import MAX_ROSTER, Node, read_roster, roster_path
from underseal_core.schema import Record, digest
from underseal_core.tlog import checkpoint, note, tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.keys import Signer
from underseal_core.tlog.note import Note
from underseal_core.tlog.tiles import ENTRIES, WIDTH, Tile
from underseal_core.tlog.tree import Tree
from underseal_net.storage import files
from underseal_net.storage.record_file import Stored

_PUBLIC = 0o644
_ADVICE = "Restore the newest copy: going on from an older one would fork the log."


class Tip(Record):
    """The last append."""

    version: Literal[1]
    entry: bytes
    signed: str  # Its checkpoint, with the log's signature alone.
    revoked: frozenset[str]  # Every compose digest that has ever left the manifest.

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
            self._commit(signer, 0, entry, frozenset())

    @contextmanager
    def locked(self) -> Iterator[Tip]:
        with self._state.locked():
            tip = self.tip()
            size = tip.checkpoint.size
            following = tiles.last_bundle(size + 1)
            if self._path(following).exists() or self._path(following.full).exists():
                raise StateError(f"{self._state.path} is older than {self.public}. {_ADVICE}")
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

    def append(self, signer: Signer, tip: Tip, entry: bytes, revoked: frozenset[str]) -> None:
        # Signing on top of a damaged file would fork the log for good.
        with self.tree(tip) as tree:
            bundle = tiles.last_bundle(tree.size)
            tree.entries(bundle.number, self._read(bundle))
        self._commit(signer, tree.size, entry, revoked)

    def serve(self, cosigned: Note) -> None:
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

    def _commit(self, signer: Signer, size: int, entry: bytes, revoked: frozenset[str]) -> None:
        added = tiles.append(size, entry, self._read)
        root = tiles.subtree(0, size + 1, size + 1, lambda t: added.get(t) or self._read(t))
        unsigned = Note(Checkpoint(signer.verifier.name, size + 1, root).encode(), ())
        signed = unsigned.signed([signer.sign(unsigned)])
        self._state.write(Tip(1, entry, signed.encode().decode(), revoked))
        self._write(added)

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
