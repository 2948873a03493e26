"""Hands out tokens from the wallet, and keeps the wallet filled ahead of need."""

import os
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from underseal._io.settings import ConnectionSettings
from underseal._options import Options
from underseal._state.directory import name_of, state_directory
from underseal._state.issuer import Issuer
from underseal._state.wallet import Wallet
from underseal_core.errors import ConfigError, Error, FormatError, TokenError
from underseal_core.protocol import token_keys
from underseal_core.protocol.service import Service
from underseal_core.protocol.token_keys import TokenKey, TokenKeys
from underseal_core.tokens import headers, type2

BATCH = 32  # The same for everyone, so that the size of a request tells the issuer nothing.
MAX_TOKENS = 1024

# Below LOW a refill waits a random while, so that its time does not point to one prompt.
LOW, URGENT = 24, 8
_DELAY = (1, 120)
_PAUSE_AFTER_FAILURE = 60


@dataclass
class _Process:
    """One process's locks and refill thread, which a child must not inherit across a fork."""

    # Threads queue here, since the wallet's file locks can only be polled.
    taking: threading.Lock = field(default_factory=threading.Lock)
    fetching: threading.Lock = field(default_factory=threading.Lock)
    hurry: threading.Event = field(default_factory=threading.Event)
    refill: threading.Thread | None = None
    failure: tuple[float, TokenError] | None = None  # Of the last fetch, with its time.

    @property
    def paused(self) -> bool:
        failure = self.failure
        return failure is not None and time.monotonic() < failure[0] + _PAUSE_AFTER_FAILURE


class TokenSource:
    def __init__(self, issuer: Issuer, directory: Path) -> None:
        self._issuer = issuer
        self._directory = directory
        self._processes: dict[int, _Process] = {}
        self._closed = False

    @classmethod
    def of(cls, service: Service, options: Options) -> Self:
        if (url := service.issuer) is None:
            raise ConfigError("the service file names no token issuer")
        api_key = options.get("api_key") or os.environ.get("UNDERSEAL_API_KEY")
        issuer = Issuer(url, api_key, lambda: ConnectionSettings.to(url, options))
        return cls(issuer, state_directory() / "tokens" / name_of(service.log))

    def take(self, keys: TokenKeys) -> str:
        """Returns an Authorization value that no thread or process has had before."""
        wallet = self._wallet(keys)
        while (token := self._take(wallet, keys.assured(_now()))) is None:
            # The older key may have been retired by now, so its tokens are the last resort.
            if self._process().paused and (token := self._take(wallet, keys.keys)):
                break
            try:
                self._fill(wallet, 1)
            except TokenError:
                if not wallet.count(keys.keys):
                    raise
        return headers.authorization(token)

    def count(self, keys: TokenKeys) -> int:
        return self._wallet(keys).count(keys.assured(_now()))

    def fill(self, keys: TokenKeys, count: int) -> None:
        """Fetches batches until the wallet holds `count` tokens. Those that came are kept."""
        if count > MAX_TOKENS:
            raise ConfigError(f"a wallet is filled to at most {MAX_TOKENS:,} tokens")
        self._fill(self._wallet(keys), count)

    def close(self) -> None:
        """Waits for an urgent refill, so that a short-lived program leaves tokens for the next."""
        process = self._process()
        with process.taking:
            self._closed = True
            process.hurry.set()
        if process.refill:
            process.refill.join()

    def _process(self) -> _Process:
        pid = os.getpid()
        return self._processes.get(pid) or self._processes.setdefault(pid, _Process())

    def _wallet(self, keys: TokenKeys) -> Wallet:
        token_keys.check(keys, _now())
        try:
            for key in keys.keys:
                type2.decode_key(key.spki)
        except FormatError as error:
            raise TokenError(f"the manifest is wrong: {error}") from None
        return Wallet(self._directory, keys, _now)

    def _take(self, wallet: Wallet, keys: Sequence[TokenKey]) -> bytes | None:
        process = self._process()
        with process.taking:
            if (taken := wallet.take(keys)) is None:
                return None
            token, left = taken
            if left < LOW and not (process.paused or self._closed):
                if not (process.refill and process.refill.is_alive()):
                    process.hurry.clear()
                    # A daemon: a fetch that exit cuts short is resumed by the next one.
                    process.refill = threading.Thread(
                        target=self._refill,
                        args=(wallet, process),
                        name="token-refill",
                        daemon=True,
                    )
                    process.refill.start()
                if left < URGENT:
                    process.hurry.set()
            return token

    def _refill(self, wallet: Wallet, process: _Process) -> None:
        process.hurry.wait(secrets.SystemRandom().uniform(*_DELAY))
        # If this goes on failing, the `take` that finds the wallet empty says why.
        with suppress(Error):
            self._fill(wallet, URGENT if self._closed else LOW)

    def _fill(self, wallet: Wallet, count: int) -> None:
        process, began = self._process(), time.monotonic()
        while True:
            with process.fetching, wallet.fetching():
                now = _now()
                if wallet.count(wallet.keys.assured(now)) >= count:
                    return
                if process.failure and process.failure[0] > began:
                    error = process.failure[1]  # Those who waited for one fetch share its end.
                    raise type(error)(*error.args)
                key = wallet.keys.current(now)
                try:
                    pending = wallet.begin(key, BATCH, self._issuer.account())
                    tokens = self._issuer.issue(key, pending)
                except TokenError as error:
                    process.failure = time.monotonic(), error
                    raise
                process.failure = None
                wallet.finish(key, tokens)


def _now() -> int:
    return int(time.time())
