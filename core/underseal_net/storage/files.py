"""Reading files that people name, and writing state that must survive a crash."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from underseal_core.errors import ConfigError, StateError
from underseal_core.schema import from_toml

T = TypeVar("T")

MAX_FILE = 4 << 20
_BUSY_TIME = 5.0 if os.name == "nt" else 0.0


def read(path: Path, limit: int = MAX_FILE) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(data) > limit:
        raise ConfigError(f"{path}: larger than {limit:,} bytes")
    return data


def load_toml(path: Path, kind: type[T]) -> T:
    return from_toml(read(path), kind, str(path))


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replaces a file durably. After a crash it is wholly old or wholly new."""
    try:
        make_directory(path.parent)
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                # Not by name, which another writer of the folder could turn into a link.
                os.chmod(descriptor if os.chmod in os.supports_fd else name, mode)  # noqa: PTH101
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            when_free(lambda: Path(name).replace(path))
        except OSError:
            Path(name).unlink(missing_ok=True)
            raise
        _sync(path.parent)
    except OSError as error:
        raise StateError(f"cannot write {path}: {error.strerror}") from None


def when_free(use: Callable[[], T]) -> T:
    """Retries a use of a file on Windows, which cannot replace one while another reads it."""
    end = time.monotonic() + _BUSY_TIME
    while time.monotonic() < end:
        with suppress(PermissionError):
            return use()
        time.sleep(0.005)
    return use()


def make_directory(path: Path, mode: int = 0o777) -> None:
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(mode, exist_ok=True)
        _sync(path.parent)


def _sync(directory: Path) -> None:
    if os.name == "posix":  # Windows cannot open a directory.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
