"""C2SP tlog-witness: cosigns a log's checkpoints for as long as they extend each other."""

from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from underseal_core.errors import ConfigError, FormatError, Refusal
from underseal_core.schema import Record, digest
from underseal_core.tlog import checkpoint, keys, merkle, note, text
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.keys import KeyType, Signer, Verifier
from underseal_core.tlog.note import Note
from underseal_net.storage.record_file import Stored

MAX_REQUEST = note.MAX_SIZE + 4096

_ADVICE = "A witness must not go on from an older state: make a new one, with a new key."


class _Log(Record):
    key: str
    cosigned: str | None = None  # The last checkpoint.


class _WitnessState(Record):
    """A witness's key and what it has signed. In one file, the key cannot outlive that memory."""

    version: Literal[1]
    private_key: str
    logs: dict[str, _Log]  # By origin.


class Witness:
    def __init__(self, directory: Path) -> None:
        self._file = _file_in(directory)
        self._signer = Signer.parse(self._read().private_key)
        self.key: Verifier = self._signer.verifier

    @classmethod
    def create(
        cls, directory: Path, name: str, kind: KeyType = KeyType.MLDSA44_COSIGNATURE
    ) -> "Witness":
        try:
            signer = Signer.generate(name, kind)
        except FormatError as error:
            raise ConfigError(f"the witness's name: {error}") from None
        return cls.with_key(directory, signer)

    @classmethod
    def with_key(cls, directory: Path, signer: Signer) -> "Witness":
        file = _file_in(directory)
        with file.locked():
            if file.path.exists():
                raise ConfigError(f"{directory} already holds a witness")
            file.write(_WitnessState(1, signer.private_key(), {}))
        return cls(directory)

    def add_log(self, vkey: str, origin: str | None = None) -> None:
        """Follows a log. Its origin is the key's name unless it is given."""
        try:
            key = keys.parse_log_key(vkey)
        except FormatError as error:
            raise ConfigError(f"the log's key: {error}") from None
        origin = origin or key.name
        with self._file.locked():
            state = self._read()
            if state.logs.get(origin, _Log(vkey)).key != vkey:
                raise ConfigError(f"this witness already follows {origin} under another key")
            self._file.write(replace(state, logs={origin: _Log(vkey)} | state.logs))

    def add_checkpoint(self, body: bytes, now: int) -> tuple[int, bytes]:
        """Answers `POST /add-checkpoint` with a status and a body."""
        try:
            old_size, path, signed = text.parse_numbered_path(body, "old")
            return 200, self._cosign(old_size, path, note.parse(signed), now)
        except FormatError as error:
            return 400, f"{error}\n".encode()
        except Refusal as refusal:
            return refusal.status, f"{refusal}\n".encode()

    def origins(self) -> list[str]:
        return list(self._read().logs)

    def last_checkpoint(self, origin_sha256: str) -> bytes | None:
        for origin, log in self._read().logs.items():
            if log.cosigned and digest(origin.encode()) == origin_sha256:
                return log.cosigned.encode()
        return None

    def _cosign(self, old_size: int, path: tuple[bytes, ...], signed: Note, now: int) -> bytes:
        new = checkpoint.parse(signed)
        log = self._read().logs.get(new.origin)
        if log is None:
            raise Refusal(404, "unknown_log", "this witness does not know the log")
        key = keys.parse_log_key(log.key)
        try:
            key.verify(signed)
        except FormatError as error:
            raise Refusal(403, "bad_signature", str(error)) from None
        if old_size > new.size:
            raise FormatError("the old size is above the checkpoint's")
        cosignature = self._signer.sign(signed, now)
        kept = Note(signed.text, (*filter(None, [key.line(signed)]), cosignature))

        # Comparing and storing are one step, and durable before the cosignature leaves.
        with self._file.locked():
            state = self._read()
            old = Checkpoint(new.origin, 0, merkle.EMPTY_ROOT)
            if last := state.logs[new.origin].cosigned:
                old = checkpoint.parse(note.parse(last.encode()))
            if old_size != old.size:
                raise Refusal(409, "wrong_size", str(old.size))
            _require_extension(old, new, path)
            logs = state.logs | {new.origin: _Log(log.key, kept.encode().decode())}
            self._file.write(replace(state, logs=logs))
        return cosignature.encode()

    def _read(self) -> _WitnessState:
        state = self._file.read()
        if state is None:
            raise ConfigError(
                f"{self._file.path.parent} holds no witness; `witness init` makes a new one"
            )
        return state


def _file_in(directory: Path) -> Stored[_WitnessState]:
    return Stored(directory / "witness.state", _WitnessState, _ADVICE)


def _require_extension(old: Checkpoint, new: Checkpoint, path: tuple[bytes, ...]) -> None:
    try:
        if old.size:
            merkle.verify_consistency(old.size, old.root, new.size, new.root, path)
        elif path:
            raise FormatError("there is no proof from size 0")
        elif new.size == 0 and new.root != merkle.EMPTY_ROOT:
            raise FormatError("an empty tree has another root")
    except FormatError as error:
        raise Refusal(422, "inconsistent", str(error)) from None
