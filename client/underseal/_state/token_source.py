"""Hands out tokens from the wallet, and fetches them into it."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from underseal._io.settings import ConnectionSettings
from underseal._options import Options
from underseal._state.directory import name_of, state_directory
from underseal._state.issuer import Issuer
from underseal._state.wallet import SPACING, MustRest, Wallet, balance_in
from underseal_core.errors import ConfigError, Error, FormatError, QuotaExhausted, TokenError
from underseal_core.protocol import token_keys
from underseal_core.protocol.service import Service
from underseal_core.protocol.token_keys import TokenKeys
from underseal_core.tokens import headers, type2

BATCH = SPACING  # The same for everyone, and it lasts until a rest may be cut short again.
MAX_TOKENS = 1024


class ShortBatch(TokenError):
    """The issuer held tokens back, though the quota had not ended."""


class Supply(NamedTuple):
    left: int | None  # None with no wallet.
    problem: Error | None = None  # Why no more will come, as far as this device knows.


@dataclass
class _Process:
    """One process's locks, which a child must not inherit across a fork."""

    # Threads queue here, since the wallet's file locks can only be polled.
    taking: threading.Lock = field(default_factory=threading.Lock)
    fetching: threading.Lock = field(default_factory=threading.Lock)
    failure: tuple[float, TokenError] | None = None  # Of the last fetch, with its time.


class TokenSource:
    """Gives each prompt a token. With no directory it keeps none, and fetches each as needed."""

    def __init__(
        self, issuer: Issuer, directory: Path | None, on_wait: Callable[[str], object] | None = None
    ) -> None:
        self._on_wait = on_wait or (lambda _: None)
        self._issuer = issuer
        self._directory = directory
        self._processes: dict[int, _Process] = {}
        self.taken = 0
        self.complaint: TokenError | None = None  # From the background, for the next prompt.

    @classmethod
    def of(cls, service: Service, options: Options) -> Self:
        if (url := service.issuer) is None:
            raise ConfigError("the service file names no token issuer")
        api_key = options.get("api_key") or os.environ.get("UNDERSEAL_API_KEY")
        issuer = Issuer(url, api_key, lambda: ConnectionSettings.to(url, options))
        if options.get("trust_issuer"):
            return cls(issuer, None, options.get("on_wait"))
        return cls(
            issuer, state_directory() / "tokens" / name_of(service.log), options.get("on_wait")
        )

    @property
    def can_fill(self) -> bool:
        return self._directory is not None and self._issuer.has_api_key

    def take(self, keys: TokenKeys, deadline: float = math.inf) -> str:
        """Returns an Authorization value that no thread or process has had before."""
        try:
            token = self._take(keys, deadline) if self._directory else self._fetch_one(keys)
        except MustRest as rest:
            self._on_wait(
                f"the wallet rests for up to {rest.seconds} s, to keep prompts unlinkable"
            )
            raise
        return headers.authorization(token)

    def supply(self, keys: TokenKeys, *, fetch: bool) -> Supply:
        """Says how the tokens stand. `fetch` fills an empty wallet, as the next prompt would."""
        left = 0 if self._directory else None
        try:
            if left is not None:
                wallet = self._wallet(keys)
                if fetch and self.can_fill and not wallet.balance() and wallet.may_fetch():
                    with suppress(TokenError):  # It is kept as the last failure.
                        self.fetch(keys, 1)
                left = wallet.balance()
            self._issuer.account()  # Raises if there is no API key to send.
            return Supply(left, None if left is None else self._obstacle(wallet, left))
        except Error as error:
            return Supply(left, error)

    def _obstacle(self, wallet: Wallet, left: int) -> TokenError | None:
        if failure := self._process().failure:
            return failure[1]
        if wallet.quota_ended():
            return QuotaExhausted("this account has used up its quota of tokens")
        if not left and not wallet.may_fetch():
            return MustRest("a fetch so soon after the last prompt could link it to this account")
        return None

    def balance(self, keys: TokenKeys | None = None) -> int:
        """Counts the wallet's tokens by a manifest's keys, or else by those that it last saw."""
        return self._wallet(keys).balance() if keys else balance_in(self._folder(), _now())

    def lasting(self, keys: TokenKeys) -> int:
        return self._wallet(keys).lasting()

    def fill(self, keys: TokenKeys, count: int) -> None:
        """Fetches batches until the wallet holds `count` lasting tokens. Those that came stay."""
        if count > MAX_TOKENS:
            raise ConfigError(f"a wallet is filled to at most {MAX_TOKENS:,} tokens")
        while self.fetch(keys, count):
            pass

    def may_fetch(self, keys: TokenKeys) -> bool:
        return self._wallet(keys).may_fetch()

    def fetch(self, keys: TokenKeys, count: int) -> bool:
        """Fetches a batch if the wallet has fewer than `count` lasting tokens. Says if it did."""
        wallet, process, began = self._wallet(keys), self._process(), time.monotonic()
        with process.fetching, wallet.fetching():
            if wallet.lasting() >= count:
                return False
            if process.failure and process.failure[0] > began:
                error = process.failure[1]  # Those who waited for one fetch share its end.
                raise type(error)(*error.args)
            try:
                self._fetch_batch(wallet, count)
            except TokenError as error:
                process.failure = time.monotonic(), error
                raise
            process.failure = None
            return True

    def _take(self, keys: TokenKeys, deadline: float) -> bytes:
        wallet, process = self._wallet(keys), self._process()
        while time.monotonic() < deadline:  # After that, nobody would spend the token.
            with process.taking:
                complaint, self.complaint = self.complaint, None
                if complaint:
                    raise complaint
                if token := wallet.take():
                    self.taken += 1
                    return token
            if self._issuer.has_api_key:
                self._on_wait(f"fetching tokens from {self._issuer.name}")
            self.fetch(keys, 1)
        raise TimeoutError

    def _fetch_one(self, keys: TokenKeys) -> bytes:
        _check(keys)
        self._issuer.account()  # Raises if there is no API key to send.
        self._on_wait(f"fetching a token from {self._issuer.name}")
        key = keys.current(_now())
        return self._issuer.issue(key, [type2.begin(key, keys.challenge)])[0]

    def _fetch_batch(self, wallet: Wallet, count: int) -> None:
        """Fetches a whole batch or a quota's last. The next answer tells which a short one was."""
        signed, asked = self._ask(wallet)
        if signed == BATCH:
            return
        try:
            self._ask(wallet)  # Also after the smaller batch that an older wallet had pending.
        except QuotaExhausted:
            if wallet.lasting() < count:  # Or an issuer could drag a fill out, token by token.
                raise
            return
        except TokenError:
            pass
        if signed < asked:
            raise ShortBatch(
                f"{self._issuer.name} signed only {signed} of {asked} tokens, though the quota had "
                "not ended. An issuer that keeps a wallet low may be trying to mark prompts"
            )

    def _ask(self, wallet: Wallet) -> tuple[int, int]:
        key = wallet.keys.current(_now())
        pending = wallet.begin(key, BATCH, self._issuer.account())
        try:
            tokens = self._issuer.issue(key, pending)
        except QuotaExhausted:
            wallet.note_end_of_quota()
            raise
        wallet.finish(key, tokens)
        return len(tokens), len(pending)

    def _process(self) -> _Process:
        pid = os.getpid()
        return self._processes.get(pid) or self._processes.setdefault(pid, _Process())

    def _folder(self) -> Path:
        assert self._directory is not None
        return self._directory

    def _wallet(self, keys: TokenKeys) -> Wallet:
        _check(keys)
        return Wallet(self._folder(), keys, _now)


def _check(keys: TokenKeys) -> None:
    token_keys.check(keys, _now())
    try:
        for key in keys.keys:
            type2.decode_key(key.spki)
    except FormatError as error:
        raise TokenError(f"the manifest is wrong: {error}") from None


def _now() -> int:
    return int(time.time())
