"""A record on disk that several processes share, and whose damage never goes unnoticed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Generic, TypeVar

from underseal_core.errors import FormatError, StateError
from underseal_core.schema import digest, from_json, to_json
from underseal_net.storage import files

T = TypeVar("T")

_LOCK_TIMEOUT = 60


class Stored(Generic[T]):
    """Keeps one record in a file, as a line of JSON and then its SHA-256.

    `advice` tells the owner of a damaged file what to do, and `elsewhere` how to choose another
    place if this one cannot be read or written.
    """

    def __init__(self, path: Path, kind: type[T], advice: str, elsewhere: str = "") -> None:
        self.path = path
        self._kind = kind
        self._advice = advice
        self._elsewhere = elsewhere

    def read(self) -> T | None:
        """Returns the record, if any. It needs no lock, since a write replaces the whole file."""
        try:
            data = files.when_free(self.path.read_bytes)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise _unusable(f"cannot read {self.path}: {error.strerror}", self._elsewhere) from None
        body = data.partition(b"\n")[0]
        try:
            if data != _with_checksum(body):
                raise FormatError("its checksum is wrong")
            return from_json(body, self._kind, "its content")
        except FormatError as error:
            raise StateError(f"{self.path} is damaged: {error}. {self._advice}") from None

    def write(self, record: T) -> None:
        try:
            files.write_atomically(self.path, _with_checksum(to_json(record)))
        except StateError as error:
            raise _unusable(str(error), self._elsewhere) from None

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path, self._elsewhere)


@contextmanager
def locked(path: Path, elsewhere: str) -> Iterator[None]:
    """Excludes other threads and processes. The system frees the lock of one that dies."""
    from filelock import FileLock, Timeout  # It is slow to import, and readers never need it.

    lock = FileLock(path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT, mode=0o600)
    try:
        files.make_directory(path.parent, 0o700)
        lock.acquire()
    except Timeout:
        raise StateError(f"another process keeps {path} locked") from None
    except OSError as error:
        raise _unusable(f"cannot write in {path.parent}: {error.strerror}", elsewhere) from None
    try:
        yield
    finally:
        lock.release()


def _unusable(cause: str, elsewhere: str) -> StateError:
    return StateError(f"{cause}. {elsewhere}" if elsewhere else cause)


def _with_checksum(body: bytes) -> bytes:
    return b"%s\n%s\n" % (body, digest(body).encode())
