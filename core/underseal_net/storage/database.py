"""SQLite files that are private, carry a version and keep every commit through a power cut."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from underseal_core.errors import StateError
from underseal_net.storage.files import make_directory


def connect(
    path: Path, version: int, tables: Iterable[str], upgrades: Mapping[int, Iterable[str]] = {}
) -> sqlite3.Connection:
    """Opens a database for the calling thread, and makes the file if there is none.

    `upgrades` has, for each earlier version, the statements that bring it to `version`.
    """
    with _reported(path):
        make_directory(path.parent, 0o700)
        if not path.exists():  # Closing any descriptor of an open database drops its locks.
            path.touch(0o600)
        connection = sqlite3.connect(path.absolute(), timeout=10, isolation_level=None)
        try:
            # A write-ahead log would list the latest changes in order, long after their commit.
            connection.executescript(
                "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL;"
                "PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY"
            )
            with transaction(connection, path):
                (found,) = connection.execute("PRAGMA user_version").fetchone()
                new = not connection.execute("SELECT 1 FROM sqlite_master").fetchall()
                if new or found in upgrades:
                    for statement in tables if new else upgrades[found]:
                        connection.execute(statement)
                    connection.execute(f"PRAGMA user_version = {version:d}")
                elif found != version:
                    raise StateError(
                        f"{path}: has format {found}, and this program reads {version}"
                    )
        except BaseException:
            connection.close()
            raise
        return connection


@contextmanager
def transaction(connection: sqlite3.Connection, path: Path) -> Iterator[None]:
    """Runs a transaction that locks at once, so what it reads stays true until the commit."""
    with _reported(path), connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StateError(f"{path}: {error}") from None
