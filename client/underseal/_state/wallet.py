"""Unspent tokens on disk. A token leaves the file, durably, before anyone is given it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from underseal._state.directory import ELSEWHERE
from underseal_core.errors import TokenError
from underseal_core.protocol.token_keys import TokenKey, TokenKeys, check_succession
from underseal_core.tokens import type2
from underseal_net.storage.record_file import Stored, locked

_ADVICE = "Delete it to start with an empty wallet."
_LAG = 86400  # Far more than a verified manifest can be behind the log, or this clock ahead.


class _Purse(msgspec.Struct, forbid_unknown_fields=True):
    key: TokenKey
    tokens: bytes = b""
    # A batch that was asked for and has not arrived. The issuer answers a repeat free of charge.
    pending: tuple[type2.Pending, ...] = ()
    account: bytes = b""  # Who asked. The same batch from another account would link the two.


class _Contents(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    keys: TokenKeys  # The newest that were seen, and a time at which none had followed them.
    since: int
    purses: list[_Purse]

    def purse(self, key: TokenKey) -> _Purse:
        for purse in self.purses:
            if purse.key == key:
                return purse
        self.purses.append(_Purse(key))
        return self.purses[-1]

    def count(self, keys: Sequence[TokenKey]) -> int:
        return sum(len(self.purse(key).tokens) for key in keys) // type2.TOKEN_SIZE


class Wallet:
    """The tokens of one service, seen through one manifest's keys."""

    def __init__(self, directory: Path, keys: TokenKeys, clock: Callable[[], int]) -> None:
        self._file = Stored(directory / "wallet.json", _Contents, _ADVICE, ELSEWHERE)
        self._clock = clock
        self.keys = keys

    def count(self, keys: Sequence[TokenKey]) -> int:
        return self._read().count(keys)

    def take(self, keys: Sequence[TokenKey]) -> tuple[bytes, int] | None:
        """Takes a token of the first of `keys` that has one, and counts those that remain."""
        with self._changing() as contents:
            for purse in map(contents.purse, keys):
                if token := purse.tokens[: type2.TOKEN_SIZE]:
                    purse.tokens = purse.tokens[type2.TOKEN_SIZE :]
                    return token, contents.count(keys)
        return None

    def fetching(self) -> AbstractContextManager[None]:
        """Returns the lock to hold from `begin` to `finish`. It never holds up `take`."""
        return locked(self._file.path.with_name("fetching"), ELSEWHERE)

    def begin(self, key: TokenKey, count: int, account: bytes) -> tuple[type2.Pending, ...]:
        """Returns the batch to ask for: this account's interrupted one, or else a new one."""
        purse = self._read().purse(key)
        if purse.pending and purse.account == account:
            return purse.pending
        pending = tuple(type2.begin(key, self.keys.challenge) for _ in range(count))
        with self._changing() as contents:
            purse = contents.purse(key)
            purse.pending, purse.account = pending, account
        return pending

    def finish(self, key: TokenKey, tokens: Sequence[bytes]) -> None:
        # In one write: a batch that stayed pending would yield the same tokens again.
        with self._changing() as contents:
            purse = contents.purse(key)
            purse.tokens += b"".join(tokens)
            purse.pending, purse.account = (), b""

    def _read(self) -> _Contents:
        """Reads the wallet, and raises unless this manifest's keys follow from those in it."""
        keys, now = self.keys, self._clock()
        contents = self._file.read() or _Contents(1, keys, now - _LAG, [])
        known = contents.keys
        # Another process may know the manifest after this one.
        if keys == known or (keys.challenge, keys.keys[:1]) == (known.challenge, known.keys[1:]):
            return contents
        try:
            check_succession(known, keys, now, contents.since)
        except TokenError as error:
            raise TokenError(
                f"{error}, which could mark this device. If you trust the publisher's reason, "
                f"delete {self._file.path}"
            ) from None
        return _Contents(1, keys, now - _LAG, contents.purses)

    @contextmanager
    def _changing(self) -> Iterator[_Contents]:
        with self._file.locked():
            contents = self._read()
            yield contents
            live = contents.keys.keys + self.keys.keys
            contents.purses = [purse for purse in contents.purses if purse.key in live]
            self._file.write(contents)
