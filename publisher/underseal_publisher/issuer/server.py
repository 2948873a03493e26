"""The issuer over HTTP: RFC 9578's directory, and single and batched issuance."""

import asyncio
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from enum import StrEnum
from functools import lru_cache, partial
from typing import TypeVar
from weakref import WeakValueDictionary

from aiohttp import web

from underseal_core.errors import ConfigError, FormatError, Refusal, StateError
from underseal_core.schema import to_json
from underseal_core.tokens import batch, headers, issuance, type2
from underseal_core.tokens.issuance import QUOTA_EXHAUSTED
from underseal_net import server
from underseal_net.process import events
from underseal_net.server.metrics import metric
from underseal_publisher import health
from underseal_publisher.issuer import keys
from underseal_publisher.issuer.accounts import Accounts
from underseal_publisher.issuer.signer import BlindSigner
from underseal_publisher.log.folder import PublicFolder

T = TypeVar("T")

MAX_IN_FLIGHT = 32  # For each account. Waiting is free, and the server's places are shared.
CHECK_INTERVAL = 5.0

_CORS_FIELDS = "Authorization, Content-Type"
_OUTCOMES = "issued", "unauthorized", QUOTA_EXHAUSTED, "overloaded", "bad_request", "unavailable"


class IssuerEvent(StrEnum):
    FAILING = "issuer_state_unusable"


@asynccontextmanager
async def issuing(
    publisher: PublicFolder,
    listen: str = "127.0.0.1:0",
    tls: ssl.SSLContext | None = None,
    metrics_listen: str | None = None,
    tls_expires: int | None = None,
) -> AsyncIterator[server.Listener]:
    """Serves the issuer. A rotation or a change to an account takes effect with no restart."""
    with ThreadPoolExecutor(1) as books, ThreadPoolExecutor(1) as signing:
        accounts = await _on(books, keys.accounts_of, publisher)
        try:
            issuer = _Issuer(publisher, accounts, books, signing, tls_expires)
            await _on(signing, issuer.check_key)
            async with health.serving(
                issuer, listen, metrics_listen, tls=tls, refuse=_refuse, cors_fields=_CORS_FIELDS
            ) as listener:
                checking = asyncio.create_task(issuer.keep_checking())
                try:
                    yield listener
                finally:
                    checking.cancel()
                    await asyncio.wait([checking])
        finally:
            await _on(books, accounts.close)


class _Issuer:
    """Answers requests. One thread keeps the books and another signs, to keep the loop free."""

    def __init__(
        self,
        publisher: PublicFolder,
        accounts: Accounts,
        books: ThreadPoolExecutor,
        signing: ThreadPoolExecutor,
        tls_expires: int | None,
    ) -> None:
        self._publisher = publisher
        self._accounts = accounts
        self._books = books
        self._signing = signing
        self._signer_of = lru_cache(maxsize=2)(partial(keys.signer_of, publisher))
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._in_flight: Counter[str] = Counter()
        self._failing = False
        self._tls_expires = tls_expires
        self._outcomes = dict.fromkeys(_OUTCOMES, 0)
        self._tokens = 0
        self._ready = True

    def check_key(self) -> None:
        self._signer_of(keys.published(self._publisher).keys[0])

    async def keep_checking(self) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            try:
                await _on(self._signing, self.check_key)
                await _on(self._books, self._accounts.check)
                self._ready = True
            except (StateError, ConfigError):
                self._ready = False

    def healthy(self) -> bool:
        return self._ready

    def metrics(self) -> Iterator[str]:
        name = "underseal_issuer_"
        yield metric(f"{name}ready", "1 if it can use its key and books.", self._ready)
        yield metric(f"{name}requests_total", "Requests, by outcome.", self._outcomes, "outcome")
        yield metric(f"{name}tokens_total", "Tokens signed.", self._tokens)
        yield metric(f"{name}certificate_expiry_timestamp_seconds", "For TLS.", self._tls_expires)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._route(request)
        except Refusal as refusal:
            self._outcomes[refusal.code if refusal.code in _OUTCOMES else "bad_request"] += 1
            raise

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            if request.path == type2.DIRECTORY_PATH and request.method in ("GET", "HEAD"):
                return await self._directory()
            if request.path == issuance.REQUEST_PATH and request.method == "POST":
                return await self._issue(request)
        except (StateError, ConfigError):
            if not self._failing:
                self._failing = True
                events.emit(IssuerEvent.FAILING)
            raise Refusal(503, "unavailable", "the issuer cannot use its keys or books") from None
        raise Refusal(404, "not_found", "the issuer serves its directory and token requests only")

    async def _directory(self) -> web.Response:
        live = await _on(self._books, keys.published, self._publisher)
        directory = {
            # Relative to the directory, so it holds behind a proxy that adds a prefix.
            "issuer-request-uri": f"..{issuance.REQUEST_PATH}",
            "token-keys": [
                {
                    "token-type": 2,
                    "token-key": headers.to_base64(k.spki),
                    "not-before": k.not_before,
                }
                for k in live.keys
            ],
        }
        fields = {"Content-Type": type2.DIRECTORY_TYPE, "Cache-Control": "max-age=300"}
        return web.Response(body=to_json(directory), headers=fields)

    async def _issue(self, request: web.BaseRequest) -> web.Response:
        scheme, _, api_key = request.headers.get("Authorization", "").partition(" ")
        api_key = api_key.strip()
        if scheme.lower() != "bearer" or not issuance.bearer_is_wellformed(api_key):
            raise Refusal(401, "unauthorized", "send the API key as a bearer token")
        name = await _on(self._books, self._accounts.authenticate, api_key)
        if request.content_type not in (type2.REQUEST_TYPE, batch.REQUEST_TYPE):
            raise Refusal(415, "bad_media_type", "not a token request or a generic batch of them")
        batched = request.content_type == batch.REQUEST_TYPE
        with self._place_for(name):
            body = await server.Body(request, batch.MAX_SIZE).read_all()
            # One job at a time for each account, so that none can crowd the others out.
            async with self._turns.setdefault(name, asyncio.Lock()):
                signatures = await self._sign(api_key, body, batched)
        self._failing = False
        self._outcomes["issued"] += 1
        self._tokens += sum(map(bool, signatures))
        return web.Response(
            status=200 if all(signatures) else 206,
            body=batch.encode_response(signatures) if batched else signatures[0],
            content_type=batch.RESPONSE_TYPE if batched else type2.RESPONSE_TYPE,
            headers={"Cache-Control": "no-store"},
        )

    @contextmanager
    def _place_for(self, name: str) -> Iterator[None]:
        if self._in_flight[name] >= MAX_IN_FLIGHT:
            raise Refusal(503, "overloaded", "this account has too many requests in flight")
        self._in_flight[name] += 1
        try:
            yield
        finally:
            self._in_flight[name] -= 1

    async def _sign(self, api_key: str, body: bytes, batched: bool) -> list[bytes | None]:
        """Signs what it can of a request. Only that is charged, and the charge is on disk first."""
        try:
            requests = [
                type2.decode_request(one)
                for one in (batch.decode_request(body) if batched else [body])
            ]
        except FormatError as error:
            raise Refusal(422, "bad_token_request", str(error)) from None
        signers = await _on(self._signing, self._signers, {key_byte for key_byte, _ in requests})
        jobs = [
            (place, signers[key_byte], blinded)
            for place, (key_byte, blinded) in enumerate(requests)
            if key_byte in signers and int.from_bytes(blinded) < signers[key_byte].n
        ]
        if not jobs:
            message = "the request is for no live key, or is not below the key's modulus"
            raise Refusal(400 if batched else 422, "bad_token_request", message)
        # This names exactly what is signed, even if the live keys change before it is repeated.
        work = b"".join(signer.n.to_bytes(len(blinded)) + blinded for _, signer, blinded in jobs)
        granted = await _on(
            self._books, self._accounts.charge, api_key, work, len(jobs), int(time.time())
        )
        signed = await _on(
            self._signing, lambda: {at: signer.sign(z) for at, signer, z in jobs[:granted]}
        )
        return [signed.get(place) for place in range(len(requests))]

    def _signers(self, wanted: set[int]) -> dict[int, BlindSigner]:
        live = keys.published(self._publisher).keys
        return {key.id[-1]: self._signer_of(key) for key in live if key.id[-1] in wanted}


async def _on(thread: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> T:
    """Runs `work` on the thread. Once begun it cannot be stopped, so cancelling waits for it."""
    job = thread.submit(work, *arguments)
    try:
        return await asyncio.wrap_future(job)
    except asyncio.CancelledError:  # Otherwise a client could free its turn by hanging up.
        with suppress(Exception):
            await asyncio.wrap_future(job)
        raise


def _refuse(refusal: Refusal) -> web.Response:
    return server.problem(
        refusal, {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None
    )
