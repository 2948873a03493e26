"""Spent tokens of one node, in SQLite."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from underseal_core.errors import StateError
from underseal_core.protocol.token_keys import TokenKey
from underseal_gateway.tokens.store import TokenState
from underseal_net.storage import database

T = TypeVar("T")

_VERSION = 1
# Without a rowid, rows are ordered by digest and not by arrival.
_TABLES = (
    """CREATE TABLE keys (
        number INTEGER PRIMARY KEY, scope BLOB NOT NULL, id BLOB NOT NULL,
        serial INTEGER NOT NULL, retired INTEGER NOT NULL DEFAULT 0, UNIQUE (scope, id))""",
    """CREATE TABLE spent (
        key INTEGER NOT NULL, digest BLOB NOT NULL, PRIMARY KEY (key, digest)) WITHOUT ROWID""",
)

_Spend = tuple[bytes, TokenKey, bytes]


class SqliteStore:
    """Records tokens on one thread. Those that arrive while it waits for disk share a commit."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="spent-store")
        self._connection: sqlite3.Connection | None = None
        self._waiting: list[_Spend] = []
        self._commit: asyncio.Task[list[TokenState]] | None = None
        self._turn = asyncio.Lock()

    async def start(self) -> None:
        self._connection = await asyncio.get_running_loop().run_in_executor(
            self._thread, database.connect, self._path, _VERSION, _TABLES
        )

    async def spend(self, scope: bytes, key: TokenKey, digest: bytes) -> TokenState:
        if self._commit is None:
            self._commit = asyncio.create_task(self._commit_waiting())
        commit, place = self._commit, len(self._waiting)
        self._waiting.append((scope, key, digest))
        return (await asyncio.shield(commit))[place]

    async def peek(self, scope: bytes, key: TokenKey, digest: bytes) -> TokenState:
        def look(connection: sqlite3.Connection) -> TokenState:
            [(retired, spent)] = connection.execute(
                """SELECT max(retired), count(digest) FROM keys
                LEFT JOIN spent ON key = number AND digest = ? WHERE scope = ? AND id = ?""",
                (digest, scope, key.id),
            )
            return (
                TokenState.RETIRED if retired else TokenState.SPENT if spent else TokenState.FRESH
            )

        return await self._transact(look)

    async def retire(self, scope: bytes, below: int) -> None:
        def drop(connection: sqlite3.Connection) -> None:
            retired = connection.execute(
                "UPDATE keys SET retired = 1 WHERE scope = ? AND serial < ? RETURNING number",
                (scope, below),
            )
            connection.executemany("DELETE FROM spent WHERE key = ?", retired.fetchall())

        await self._transact(drop)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        closing = connection and self._thread.submit(connection.close)
        self._thread.shutdown(wait=False)
        if closing:
            await asyncio.shield(asyncio.wrap_future(closing))

    async def _commit_waiting(self) -> list[TokenState]:
        async with self._turn:
            spends, self._waiting, self._commit = self._waiting, [], None
            return await self._transact(lambda db: [_spend(db, *spend) for spend in spends])

    async def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        connection = self._connection
        if connection is None:
            raise StateError("the spent store is closed")

        def run() -> T:
            with database.transaction(connection, self._path):
                return work(connection)

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)


def _spend(
    connection: sqlite3.Connection, scope: bytes, key: TokenKey, digest: bytes
) -> TokenState:
    known = connection.execute(
        "SELECT number, retired FROM keys WHERE scope = ? AND id = ?", (scope, key.id)
    ).fetchall()
    [(number, retired)] = known or connection.execute(
        "INSERT INTO keys (scope, id, serial) VALUES (?, ?, ?) RETURNING number, retired",
        (scope, key.id, key.serial),
    )
    if retired:
        return TokenState.RETIRED
    added = connection.execute("INSERT OR IGNORE INTO spent VALUES (?, ?)", (number, digest))
    return TokenState.FRESH if added.rowcount == 1 else TokenState.SPENT
