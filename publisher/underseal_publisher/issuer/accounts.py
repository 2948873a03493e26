"""Accounts and their quotas. Of an API key only its hash is kept; of a request, its day."""

import re
import secrets
from datetime import date, timedelta
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Self

from underseal_core.errors import ConfigError, Refusal
from underseal_core.tokens.issuance import QUOTA_EXHAUSTED
from underseal_net.storage import database

FILE = "accounts.sqlite"
MAX_QUOTA = 10**12
MAX_DAYS = 3660
REMEMBERED = 256  # Requests of each account. Its devices may fetch while one of them is away.

_VERSION = 2
_UNDATED = -1  # In place of a day: what version 1 had counted in the account's last period.
_USAGE = """CREATE TABLE usage (
    name TEXT NOT NULL, day INTEGER NOT NULL, tokens INTEGER NOT NULL,
    PRIMARY KEY (name, day)) WITHOUT ROWID"""
_UPGRADES = {
    1: (_USAGE, f"INSERT INTO usage SELECT name, {_UNDATED}, used FROM accounts WHERE used > 0")
}
_TABLES = (
    """CREATE TABLE accounts (
        name TEXT PRIMARY KEY, key_hash BLOB UNIQUE, quota INTEGER NOT NULL, days INTEGER,
        period INTEGER NOT NULL DEFAULT 0, used INTEGER NOT NULL DEFAULT 0)""",
    """CREATE TABLE charged (
        name TEXT NOT NULL, number INTEGER NOT NULL, digest BLOB NOT NULL,
        granted INTEGER NOT NULL, PRIMARY KEY (name, number)) WITHOUT ROWID""",
    _USAGE,
)


class Account(NamedTuple):
    name: str
    quota: int
    days: int | None  # The quota starts afresh this often, or never.
    left: int
    revoked: bool


class Accounts:
    """The accounts' database. Use it in `with`, from one thread. Other processes may share it."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE
        self._db = database.connect(self._path, _VERSION, _TABLES, _UPGRADES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._db.close()

    def add(self, name: str, quota: int, days: int | None = None) -> str:
        """Adds an account and returns its API key. A revoked one keeps what it has used."""
        _check(name, quota, days)
        api_key = f"underseal-{secrets.token_urlsafe(32)}"
        with database.transaction(self._db, self._path):
            added = self._db.execute(
                """INSERT INTO accounts (name, key_hash, quota, days) VALUES (?1, ?2, ?3, ?4)
                ON CONFLICT (name) DO UPDATE SET key_hash = ?2, quota = ?3, days = ?4
                WHERE key_hash IS NULL""",
                (name, _hash(api_key), quota, days),
            )
            if not added.rowcount:
                raise ConfigError(f"the account {name} exists; revoke it first to replace its key")
        return api_key

    def set_quota(self, name: str, quota: int) -> None:
        _check(name, quota)
        self._update(name, "UPDATE accounts SET quota = ? WHERE name = ?", quota)

    def revoke(self, name: str) -> None:
        _check(name)
        self._update(name, "UPDATE accounts SET key_hash = NULL WHERE name = ?")

    def list(self, now: int) -> list[Account]:
        with database.transaction(self._db, self._path):
            rows = self._db.execute(
                "SELECT name, quota, days, period, used, key_hash FROM accounts ORDER BY name"
            ).fetchall()
        return [
            Account(name, quota, days, max(0, quota - _usage(days, period, used, now)[1]), not key)
            for name, quota, days, period, used, key in rows
        ]

    def usage(self) -> dict[str, dict[date | None, int]]:
        """Returns the tokens that each account was charged on each day in UTC, oldest first."""
        found: dict[str, dict[date | None, int]] = {}
        with database.transaction(self._db, self._path):
            for name, day, tokens in self._db.execute("SELECT * FROM usage ORDER BY name, day"):
                dated = None if day == _UNDATED else date(1970, 1, 1) + timedelta(day)
                found.setdefault(name, {})[dated] = tokens
        return found

    def check(self) -> None:
        """Raises `StateError` unless the books can be read and locked."""
        with database.transaction(self._db, self._path):
            self._db.execute("SELECT 1 FROM accounts LIMIT 1").fetchall()

    def authenticate(self, api_key: str) -> str:
        """Returns the name of the account that has this API key, or refuses."""
        with database.transaction(self._db, self._path):
            return str(self._row(api_key, "name")[0])

    def charge(self, api_key: str, request: bytes, count: int, now: int) -> int:
        """Charges for as many of `count` tokens as the quota covers, and returns that number.

        A recent request is free the second time: the same blinded messages give the same tokens,
        and a client whose answer was lost has no other way to them.
        """
        digest = sha256(request).digest()
        with database.transaction(self._db, self._path):
            name, quota, days, period, used = self._row(api_key, "name, quota, days, period, used")
            last, repeated = self._db.execute(
                """SELECT ifnull(max(number), 0), max(granted * (digest = ?))
                FROM charged WHERE name = ?""",
                (digest, name),
            ).fetchone()
            if repeated:
                return int(repeated)
            period, used = _usage(days, period, used, now)
            granted: int = min(count, quota - used)
            if granted <= 0:
                raise Refusal(429, QUOTA_EXHAUSTED, "this account has used up its quota of tokens")
            self._db.execute(
                "UPDATE accounts SET period = ?, used = ? WHERE name = ?",
                (period, used + granted, name),
            )
            self._db.execute(
                "DELETE FROM charged WHERE name = ? AND number <= ?", (name, last + 1 - REMEMBERED)
            )
            self._db.execute(
                "INSERT INTO charged VALUES (?, ?, ?, ?)", (name, last + 1, digest, granted)
            )
            self._db.execute(
                """INSERT INTO usage VALUES (?1, ?2, ?3)
                ON CONFLICT (name, day) DO UPDATE SET tokens = tokens + ?3""",
                (name, now // 86400, granted),
            )
        return granted

    def _row(self, api_key: str, columns: str) -> tuple[Any, ...]:
        query = f"SELECT {columns} FROM accounts WHERE key_hash = ?"
        for row in self._db.execute(query, (_hash(api_key),)).fetchall():
            return tuple(row)
        raise Refusal(401, "unauthorized", "the API key is unknown or revoked")

    def _update(self, name: str, statement: str, *values: int) -> None:
        with database.transaction(self._db, self._path):
            if not self._db.execute(statement, (*values, name)).rowcount:
                raise ConfigError(f"there is no account named {name}")


def _usage(days: int | None, period: int, used: int, now: int) -> tuple[int, int]:
    """Returns the period's first day, and what it has used. All accounts turn over at once."""
    start = now // 86400 // days * days if days else period
    return (start, 0) if start > period else (period, used)


def _hash(api_key: str) -> bytes:
    return sha256(api_key.encode()).digest()  # 256 random bits need no salt and no slow hash.


def _check(name: str, quota: int = 0, days: int | None = None) -> None:
    if not re.fullmatch(r"[!-~]{1,200}", name):
        raise ConfigError("an account's name is 1 to 200 printable ASCII characters, with no space")
    if not 0 <= quota <= MAX_QUOTA:
        raise ConfigError(f"a quota is between 0 and {MAX_QUOTA:,} tokens")
    if days is not None and not 1 <= days <= MAX_DAYS:
        raise ConfigError(f"a quota's period is between 1 and {MAX_DAYS:,} days")
