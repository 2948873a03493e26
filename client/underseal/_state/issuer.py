"""Asks the issuer for tokens. This is the one request that carries the account's API key."""

import time
from collections.abc import Callable, Sequence
from hashlib import sha256

import httpcore

from underseal._io.blocking import complete
from underseal._io.connection import Request
from underseal._io.pool import FAILURES, TIMEOUTS
from underseal._io.problem import problem_in
from underseal._io.runtime import Blocking
from underseal._io.settings import ConnectionSettings
from underseal_core.errors import FormatError, QuotaExhausted, TokenError
from underseal_core.protocol.token_keys import TokenKey
from underseal_core.tokens import batch, issuance
from underseal_core.tokens.type2 import Pending

_TIMEOUT = 15


class NoApiKey(TokenError):
    pass


class BadApiKey(TokenError):
    pass


class Issuer:
    """Fetches batches of tokens. Keys come from the manifest, never the issuer's directory."""

    def __init__(
        self, url: str, api_key: str | None, settings: Callable[[], ConnectionSettings]
    ) -> None:
        self._url = url.rstrip("/") + issuance.REQUEST_PATH
        self.name = f"the token issuer at {self._url.split('/')[2]}"
        self._api_key = (api_key or "").strip()
        self._settings = settings  # Made late, as the trust store is slow to load.

    @property
    def has_api_key(self) -> bool:
        return bool(self._api_key)

    def account(self) -> bytes:
        """Returns a name for the API key that may be stored. Raises if there is no key to send."""
        if not self._api_key:
            raise NoApiKey("fetching tokens needs an API key: pass one or set UNDERSEAL_API_KEY")
        if not issuance.bearer_is_wellformed(self._api_key):
            raise BadApiKey("the API key holds a character that no API key has")
        return sha256(f"{self._url} {self._api_key}".encode()).digest()

    def issue(self, key: TokenKey, pending: Sequence[Pending]) -> list[bytes]:
        """Returns at least one verified token; perhaps fewer than were asked for."""
        status, body = complete(self._post(batch.encode_request([one.request for one in pending])))
        if status == 401:
            raise BadApiKey(f"{self.name} does not accept this API key")
        if status == 429 and problem_in(body).code == issuance.QUOTA_EXHAUSTED:
            raise QuotaExhausted("this account has used up its quota of tokens")
        if status not in (200, 206):
            raise TokenError(f"{self.name} answered with status {status}")
        try:
            signatures = zip(pending, batch.decode_response(body, len(pending)), strict=True)
            tokens = [one.finalize(key, signature) for one, signature in signatures if signature]
        except FormatError as error:
            raise TokenError(f"the answer of {self.name} is unusable: {error}") from None
        if not tokens:
            raise TokenError(f"{self.name} refused every request in the batch")
        return tokens

    async def _post(self, content: bytes) -> tuple[int, bytes]:
        headers = [
            (b"authorization", f"Bearer {self._api_key}".encode()),
            (b"content-type", batch.REQUEST_TYPE.encode()),
            (b"accept", batch.RESPONSE_TYPE.encode()),
            (b"accept-encoding", b"identity"),
        ]
        request = Request(self._url, headers, content)
        deadline, runtime = time.monotonic() + _TIMEOUT, Blocking(**self._settings()._asdict())
        try:
            reply = await runtime.send(request, deadline)
            body = await reply.read_past(batch.MAX_SIZE, deadline)
        except httpcore.ProxyError as error:
            raise TokenError(f"cannot reach {self.name}: {error}") from None
        except TIMEOUTS:
            raise TokenError(f"{self.name} did not answer within {_TIMEOUT} seconds") from None
        except FAILURES as error:
            raise TokenError(f"{self.name} did not answer ({type(error).__name__})") from None
        finally:
            await runtime.close()
        if len(body) > batch.MAX_SIZE:
            raise TokenError(f"the answer of {self.name} is too long")
        return reply.status, body
