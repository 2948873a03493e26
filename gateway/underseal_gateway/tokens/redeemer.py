"""Honours each token once, or not at all if the spent store cannot say."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from enum import StrEnum
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from underseal_core.errors import ConfigError, FormatError, Refusal, StateError
from underseal_core.protocol.constants import Code
from underseal_core.protocol.gateway_config import ENV_SPENT_STORE, TokenConfig
from underseal_core.protocol.token_keys import TokenKey, TokenKeys
from underseal_core.tokens import headers, type2
from underseal_gateway.tokens.repeats import Repeats
from underseal_gateway.tokens.sqlite_store import SqliteStore
from underseal_gateway.tokens.store import Store, TokenState
from underseal_net.process import events


class StoreEvent(StrEnum):
    STORE_FAILING = "spent_store_failing"
    STORE_RECOVERED = "spent_store_recovered"


class Token(NamedTuple):
    """A token whose signature is good."""

    keys: TokenKeys
    key: TokenKey
    digest: bytes


class Redeemer:
    def __init__(self, config: TokenConfig, store_address: str | None, log_key: str) -> None:
        self._store = _store_for(config, store_address)
        self._log_id = sha256(log_key.encode()).digest()
        self._tidied_for: TokenKeys | None = None
        self._failing = False
        self._held: set[bytes] = set()
        self.repeats = Repeats()

    async def start(self) -> None:
        await self._store.start()

    async def close(self) -> None:
        await self._store.close()

    async def spend(self, token: Token) -> None:
        await self._require_fresh(token, spend=True)
        self.repeats.forget(token.digest)

    async def works(self, keys: TokenKeys | None) -> bool:
        """Says whether a token could be spent now, by spending a digest that no token has."""
        if keys is None:
            return False
        try:
            outcome = await self._store.spend(self._scope(keys), keys.keys[0], bytes(32))
        except StateError:
            return False
        return outcome is not TokenState.RETIRED

    def _scope(self, keys: TokenKeys) -> bytes:
        # Serials count within one log, and the challenge names only the issuer's host.
        return sha256(self._log_id + keys.challenge).digest()

    @asynccontextmanager
    async def holding(
        self, authorization: str | None, keys: TokenKeys | None
    ) -> AsyncIterator[None]:
        """Checks a token without spending it, and lets no other block hold it meanwhile.

        So a token vouches for one upload at a time, and is not lost if that upload fails.
        """
        token = verified(authorization, keys)
        if token.digest in self._held:
            raise Refusal(401, Code.TOKEN_SPENT, "another request is using this token")
        self._held.add(token.digest)
        try:
            await self._require_fresh(token, spend=False)
            yield
        finally:
            self._held.remove(token.digest)

    async def _require_fresh(self, token: Token, *, spend: bool) -> None:
        keys, ask = token.keys, self._store.spend if spend else self._store.peek
        scope = self._scope(keys)
        try:
            if keys != self._tidied_for:
                await self._store.retire(scope, below=min(live.serial for live in keys.keys))
                self._tidied_for = keys
            outcome = await ask(scope, token.key, token.digest)
        except StateError:
            self._note(failing=True)
            raise Refusal(503, Code.TOKENS_UNAVAILABLE, "the spent store does not answer") from None
        if spend:  # A full store can still be read.
            self._note(failing=False)
        if outcome is TokenState.RETIRED:
            raise Refusal(401, "token_invalid", "the token's key has been retired")
        if outcome is not TokenState.FRESH:
            raise Refusal(401, Code.TOKEN_SPENT, "this token has been spent")

    def _note(self, *, failing: bool) -> None:
        if failing != self._failing:
            self._failing = failing
            events.emit(StoreEvent.STORE_FAILING if failing else StoreEvent.STORE_RECOVERED)


def verified(authorization: str | None, keys: TokenKeys | None) -> Token:
    """Checks a token's signature, which needs no store."""
    if keys is None:
        raise Refusal(503, Code.TOKENS_UNAVAILABLE, "this node's manifest has no token keys")
    if not authorization:
        raise Refusal(401, "token_required", "this service needs a Privacy Pass token")
    try:
        return Token(keys, *type2.verify(headers.token_in(authorization), keys))
    except FormatError as error:
        raise Refusal(401, "token_invalid", str(error)) from None


def _store_for(config: TokenConfig, address: str | None) -> Store:
    if config.sqlite and address:
        raise ConfigError(f"tokens.sqlite and {ENV_SPENT_STORE} both name a spent store; keep one")
    if config.sqlite:
        return SqliteStore(Path(config.sqlite))
    if not address:
        raise ConfigError(f"tokens need a spent store: set tokens.sqlite or {ENV_SPENT_STORE}")
    from underseal_gateway.tokens.valkey_store import ValkeyStore  # Slow to import.

    return ValkeyStore(address)
