"""The one request that carries the account's API key."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from hashlib import sha256
from typing import Any

import httpx

from underseal._io.settings import socks_errors
from underseal_core.errors import FormatError, QuotaExhausted, TokenError
from underseal_core.protocol.token_keys import TokenKey
from underseal_core.tokens import batch, issuance
from underseal_core.tokens.type2 import Pending

_TIMEOUT = 15


class Issuer:
    """Its directory is never read: keys come from the manifest, the address from the service."""

    def __init__(
        self, url: str, api_key: str | None, client_factory: Callable[[], httpx.Client]
    ) -> None:
        self._url = url + issuance.REQUEST_PATH
        self._api_key = (api_key or "").strip()
        self._client_factory = client_factory

    def account(self) -> bytes:
        """A name for the API key that may be stored. Raises if there is no key to send."""
        if not self._api_key:
            raise TokenError("fetching tokens needs an API key: pass one or set UNDERSEAL_API_KEY")
        if not issuance.bearer_is_wellformed(self._api_key):
            raise TokenError("the API key holds a character that no API key has")
        return sha256(f"{self._url} {self._api_key}".encode()).digest()

    def issue(self, key: TokenKey, pending: Sequence[Pending]) -> list[bytes]:
        """At least one verified token; fewer than asked for when the quota ends."""
        status, body = self._post(batch.encode_request([one.request for one in pending]))
        if status == 401:
            raise TokenError("the token issuer does not accept this API key")
        if status == 429 and issuance.QUOTA_EXHAUSTED.encode() in body:
            raise QuotaExhausted("this account has used up its quota of tokens")
        if status not in (200, 206):
            raise TokenError(f"the token issuer answered with status {status}")
        try:
            signatures = zip(pending, batch.decode_response(body, len(pending)), strict=True)
            tokens = [one.finalize(key, signature) for one, signature in signatures if signature]
        except FormatError as error:
            raise TokenError(f"the token issuer's answer is unusable: {error}") from None
        if not tokens:
            raise TokenError("the token issuer refused every request in the batch")
        return tokens

    def _post(self, content: bytes) -> tuple[int, bytes]:
        cleanup, deadline = ExitStack(), time.monotonic() + _TIMEOUT
        # Built apart from the client, so none of its default headers describe this device.
        request = httpx.Request(
            "POST",
            self._url,
            headers={
                "authorization": f"Bearer {self._api_key}",
                "content-type": batch.REQUEST_TYPE,
                "accept": batch.RESPONSE_TYPE,
                "accept-encoding": "identity",
            },
            content=content,
            extensions={
                "timeout": httpx.Timeout(_TIMEOUT).as_dict(),
                "trace": partial(_limit_time, cleanup, deadline),
            },
        )
        body = bytearray()
        try:
            with cleanup, self._client_factory() as client:
                response = client.send(request, stream=True, follow_redirects=False)
                for piece in response.iter_raw():
                    body += piece
                    if len(body) > batch.MAX_SIZE:
                        raise TokenError("the token issuer's answer is too long")
        except socks_errors():
            raise TokenError("cannot reach the token issuer: the SOCKS proxy failed") from None
        except httpx.HTTPError as error:
            if time.monotonic() < deadline:
                reason = type(error).__name__
                raise TokenError(f"the token issuer did not answer ({reason})") from None
        else:
            if time.monotonic() < deadline:
                return response.status_code, bytes(body)
        raise TokenError(f"the token issuer did not answer within {_TIMEOUT} seconds")


def _limit_time(cleanup: ExitStack, deadline: float, event: str, info: dict[str, Any]) -> None:
    """httpx limits each read but not their number, so a timer ends the connection."""
    if not event.endswith(".connect_tcp.complete"):
        return
    # A copy, since starting TLS detaches the socket.
    connection = cleanup.enter_context(info["return_value"].get_extra_info("socket").dup())

    def cut() -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(deadline - time.monotonic(), cut)
    timer.daemon = True
    timer.start()
    cleanup.callback(timer.join)
    cleanup.callback(timer.cancel)
