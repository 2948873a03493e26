"""Unspent tokens on disk. A token leaves the file, durably, before anyone is given it.

The issuer knows the account, and chooses when and how it answers. One rule keeps it from marking
prompts by time: a secret rest lies between a fetch and the use of its tokens, and between the use
of the last token and the next fetch. Only one prompt in `SPACING` may cut a rest short.

Nor may its answers choose a prompt's key. So the tokens of a key that other wallets have left are
never spent, even if no others can be had.
"""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from underseal._state.directory import ELSEWHERE
from underseal_core.errors import QuotaExhausted, TokenError
from underseal_core.protocol.token_keys import TokenKey, TokenKeys, check_succession
from underseal_core.tokens import type2
from underseal_net.storage.record_file import Stored, locked

SPACING = 128
REST = (60, 300)  # Seconds. The longest is half of a call's default timeout.

_ADVICE = "Delete it to start with an empty wallet."
_LAG = 86400  # Far more than a verified manifest can be behind the log, or this clock ahead.


class MustRest(TokenError):
    """No token may be spent or fetched yet."""

    seconds = 0  # Until one may.


class _Resting(msgspec.Struct, forbid_unknown_fields=True):
    tokens: bytes
    until: int


class _Purse(msgspec.Struct, forbid_unknown_fields=True):
    key: TokenKey
    tokens: bytes = b""
    # A batch that was asked for and has not arrived. The issuer answers a repeat free of charge.
    pending: tuple[type2.Pending, ...] = ()
    account: bytes = b""  # Who asked. The same batch from another account would link the two.
    resting: tuple[_Resting, ...] = ()

    def end_rests(self, now: int | None = None) -> None:
        """Ends each rest that is over. With no time, it ends them all."""
        still = tuple(one for one in self.resting if now and _rests(one.until, now))
        self.tokens += b"".join(one.tokens for one in self.resting if one not in still)
        self.resting = still


class _Contents(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1, 2]  # Version 1 has no rests.
    keys: TokenKeys  # The newest that were seen, and a time at which none had followed them.
    since: int
    purses: list[_Purse]
    wait: int = 0  # The tokens to take before another rest may be cut short.
    emptied_until: int = 0  # The end of the rest after the last token.
    quota_ended: bool = False  # The issuer's last word, for the error during that rest.

    def emptied(self, now: int) -> bool:
        return self.wait > 0 and _rests(self.emptied_until, now)

    def purse(self, key: TokenKey) -> _Purse:
        for purse in self.purses:
            if purse.key == key:
                return purse
        self.purses.append(_Purse(key))
        return self.purses[-1]

    def resting(self, keys: Sequence[TokenKey]) -> list[_Resting]:
        return [one for key in keys for one in self.purse(key).resting]

    def count(self, keys: Sequence[TokenKey]) -> int:
        ready = sum(len(self.purse(key).tokens) for key in keys)
        return (ready + sum(len(one.tokens) for one in self.resting(keys))) // type2.TOKEN_SIZE

    def pop(self, keys: Sequence[TokenKey], now: int, near_a_fetch: bool = False) -> bytes | None:
        for purse in map(self.purse, keys):
            if token := purse.tokens[: type2.TOKEN_SIZE]:
                purse.tokens = purse.tokens[type2.TOKEN_SIZE :]
                self.wait = SPACING - 1 if near_a_fetch else max(self.wait - 1, 0)
                if not purse.tokens:
                    self.emptied_until = _new_rest(now)
                return token
        return None


def _new_rest(now: int) -> int:
    return now + secrets.SystemRandom().randint(*REST)


def _rests(until: int, now: int) -> bool:
    return 0 < until - now <= REST[1]  # A clock that is set back must not stretch a rest.


def balance_in(directory: Path, now: int) -> int:
    """Counts a wallet's tokens by the keys that it last saw."""
    if (contents := _load(_file_in(directory), now)) is None:
        return 0
    return contents.count(contents.keys.assured(now))


def _file_in(directory: Path) -> Stored[_Contents]:
    return Stored(directory / "wallet.json", _Contents, _ADVICE, ELSEWHERE)


def _load(file: Stored[_Contents], now: int) -> _Contents | None:
    if contents := file.read():
        contents.version = 2
        for purse in contents.purses:
            purse.end_rests(now)
    return contents


class Wallet:
    """The tokens of one service, seen through one manifest's keys."""

    def __init__(self, directory: Path, keys: TokenKeys, clock: Callable[[], int]) -> None:
        self._file = _file_in(directory)
        self._clock = clock
        self.keys = keys

    def balance(self) -> int:
        return self._read().count(self.keys.assured(self._clock()))

    def lasting(self) -> int:
        """Counts the current key's tokens. Fetches go by these, as older ones end all at once."""
        return self._read().count([self.keys.current(self._clock())])

    def may_fetch(self) -> bool:
        """Whether the rest after the last token is over, or may be cut short."""
        return not self._read().emptied(self._clock())

    def quota_ended(self) -> bool:
        """Whether that was the issuer's last word."""
        return self._read().quota_ended

    def take(self) -> bytes | None:
        """Takes a token, or returns None if a fetch is needed. It raises during a rest."""
        with self._changing() as contents:
            now = self._clock()
            assured = self.keys.assured(now)
            if token := contents.pop(assured, now):
                return token
            if not contents.wait:
                for purse in map(contents.purse, assured):
                    purse.end_rests()
                return contents.pop(assured, now, near_a_fetch=True)
            if resting := contents.resting(assured):
                until = min(one.until for one in resting)
            elif not contents.emptied(now):
                return None
            elif contents.quota_ended:
                raise QuotaExhausted("this account has used up its quota of tokens")
            else:
                until = contents.emptied_until
        error = MustRest(
            f"the wallet rests for up to {math.ceil((until - now) / 60)} min more. The issuer's "
            f"last tokens ran out or were retired within {SPACING} prompts, and a prompt close to "
            "another fetch could be linked to this account"
        )
        error.seconds = until - now
        raise error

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
            purse, now = contents.purse(key), self._clock()
            # Of many small batches with a rest each, the first would end at a known time.
            shared = (one.until for one in purse.resting if one.until >= now + REST[0])
            purse.resting += (_Resting(b"".join(tokens), next(shared, _new_rest(now))),)
            contents.quota_ended = False
            purse.pending, purse.account = (), b""

    def note_end_of_quota(self) -> None:
        with self._changing() as contents:
            contents.quota_ended = True

    def _read(self) -> _Contents:
        """Reads the wallet, and raises unless this manifest's keys follow from those in it."""
        keys, now = self.keys, self._clock()
        contents = _load(self._file, now) or _Contents(2, keys, now - _LAG, [])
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
        return msgspec.structs.replace(contents, keys=keys, since=now - _LAG)

    @contextmanager
    def _changing(self) -> Iterator[_Contents]:
        with self._file.locked():
            contents = self._read()
            yield contents
            live = contents.keys.keys + self.keys.keys
            contents.purses = [purse for purse in contents.purses if purse.key in live]
            self._file.write(contents)
