"""Unspent tokens on disk. A token leaves the file, durably, before anyone is given it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Literal

import msgspec

from underseal_core.token_keys import TokenKey, TokenKeys
from underseal_core.tokens import type2
from underseal_net.stored import Stored

_ADVICE = "Delete it to start with an empty wallet."


class _Purse(msgspec.Struct, forbid_unknown_fields=True):
    key: TokenKey
    tokens: bytes = b""
    # A batch that was asked for and has not arrived. The issuer answers a repeat free of charge.
    pending: tuple[type2.Pending, ...] = ()


class _Contents(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    purses: list[_Purse]

    def purse(self, key: TokenKey) -> _Purse:
        for purse in self.purses:
            if purse.key.spki == key.spki:
                return purse
        self.purses.append(_Purse(key))
        return self.purses[-1]

    def count(self, keys: Sequence[TokenKey]) -> int:
        return sum(len(self.purse(key).tokens) for key in keys) // type2.TOKEN_SIZE


class Wallet:
    """The tokens of one issuer, seen through one manifest's keys."""

    def __init__(self, directory: Path, issuer_url: str, keys: TokenKeys) -> None:
        name = sha256(issuer_url.encode() + b"\0" + keys.challenge).hexdigest()[:32]
        self._file = Stored(directory / "wallets" / f"{name}.json", _Contents, _ADVICE)
        self._fetching = Stored(self._file.path.with_stem(f"{name}-fetch"), _Contents, _ADVICE)
        self.keys = keys

    def count(self, keys: Sequence[TokenKey]) -> int:
        return self._read().count(keys)

    def take(self, keys: Sequence[TokenKey]) -> tuple[bytes, int] | None:
        """A token of the first of `keys` that has one, and how many remain under them all."""
        with self._changing() as contents:
            for purse in map(contents.purse, keys):
                if token := purse.tokens[: type2.TOKEN_SIZE]:
                    purse.tokens = purse.tokens[type2.TOKEN_SIZE :]
                    return token, contents.count(keys)
        return None

    def fetching(self) -> AbstractContextManager[None]:
        """Held from `begin` to `finish`. It never stands in the way of `take`."""
        return self._fetching.locked()

    def begin(self, key: TokenKey, count: int) -> tuple[type2.Pending, ...]:
        """The batch to ask for: the one that was interrupted, or else a new one."""
        if pending := self._read().purse(key).pending:
            return pending
        pending = tuple(type2.begin(key, self.keys.challenge) for _ in range(count))
        with self._changing() as contents:
            contents.purse(key).pending = pending
        return pending

    def finish(self, key: TokenKey, tokens: Sequence[bytes]) -> None:
        # In one write: a batch that stayed pending would yield the same tokens again.
        with self._changing() as contents:
            purse = contents.purse(key)
            purse.tokens += b"".join(tokens)
            purse.pending = ()

    def _read(self) -> _Contents:
        return self._file.read() or _Contents(1, [])

    @contextmanager
    def _changing(self) -> Iterator[_Contents]:
        with self._file.locked():
            contents = self._read()
            yield contents
            # Only older keys go: another process may know a newer manifest than this one.
            oldest = self.keys.keys[-1].not_before
            contents.purses = [
                purse
                for purse in contents.purses
                if purse.key in self.keys.keys or purse.key.not_before >= oldest
            ]
            self._file.write(contents)
