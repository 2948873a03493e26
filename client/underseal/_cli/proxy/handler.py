"""What the proxy does with a request: turn it away, show the status page, or seal and send it."""

import re
from collections.abc import AsyncIterator
from contextlib import aclosing

import httpx

from underseal import AsyncClient
from underseal._cli.proxy import status
from underseal._cli.proxy.access import Access, split_key
from underseal._cli.proxy.server import Headers, ProxyExchange
from underseal_core import minimal
from underseal_core.errors import (
    Error,
    QuotaExhausted,
    Refusal,
    RelayError,
    StateError,
    Timeout,
    TokenError,
    VerificationError,
)

_ASK_FOR_KEY = ("www-authenticate", 'Basic realm="Underseal: any name, and the key as password"')
_ERROR_EVENTS = {
    "text/event-stream": b"event: error\ndata: %b\n\n",
    "application/x-ndjson": b"%b\n",
}
_FAILURES: tuple[tuple[type[Error], int, str], ...] = (
    (VerificationError, 502, "verification_failed"),
    (RelayError, 502, "relay_error"),
    (Timeout, 504, "timeout"),
    (QuotaExhausted, 429, "quota_exhausted"),
    (TokenError, 401, "no_token"),
    (StateError, 500, "state_error"),
    (Error, 502, "service_error"),
)


class _Body:
    """A request's body that is given away, so that it can be freed once it is parsed."""

    def __init__(self, data: bytes) -> None:
        self._unsent = [data]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._unsent.pop()


class Proxy:
    def __init__(self, client: AsyncClient, access: Access) -> None:
        self._client = client
        self._access = access
        self._page = status.StatusPage(client, keyed=access.keyed)

    async def handle(self, exchange: ProxyExchange) -> None:
        key, exchange.target = split_key(exchange.target)
        headers = exchange.headers
        if exchange.gets("/healthz"):
            await exchange.answer(200, [("content-type", "text/plain")], b"ok\n")
            return
        try:
            self._access.require_known_site(headers)
            if self._access.allows_origin(headers):
                exchange.shared_with = headers["origin"]
                if exchange.method == "OPTIONS":  # A browser asks first, and with no key.
                    await exchange.answer(200, _preflight(headers), b"")
                    return
            self._access.require_key(headers, key)
            await self._serve(exchange)
        except Error as error:
            refusal = _refusal(error)
            # This has a browser ask for the key.
            asks = refusal.code == "invalid_api_key" and exchange.gets(*status.PATHS)
            await exchange.refuse(refusal, [_ASK_FOR_KEY] if asks else [])

    async def _serve(self, exchange: ProxyExchange) -> None:
        body = _Body(await exchange.read())
        if exchange.gets(*status.PATHS):
            await exchange.answer(200, *await self._page.resource(exchange.path))
        else:
            await _forward(self._client, exchange, body)


def _preflight(headers: dict[str, str]) -> Headers:
    asked = headers.get("access-control-request-headers", "")
    return [
        ("access-control-allow-methods", "GET, POST"),
        ("access-control-allow-headers", ", ".join(re.findall("[A-Za-z0-9_-]+", asked))),
        ("access-control-allow-private-network", "true"),
        ("access-control-max-age", "600"),
    ]


def _refusal(error: Error) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, VerificationError) and error.check == "model":
        advice = "if the app cannot name another model, give underseal --model-alias FROM=TO"
        return Refusal(404, "model_not_found", f"{error}; {advice}")  # A 5xx would mean an outage.
    if isinstance(error, RelayError) and error.status == 429:
        return Refusal(429, "rate_limited", str(error))
    return next(
        Refusal(code, word, str(error)) for kind, code, word in _FAILURES if isinstance(error, kind)
    )


async def _forward(client: AsyncClient, exchange: ProxyExchange, body: _Body) -> None:
    headers = [
        (name.encode(), exchange.headers[name].encode("latin-1"))
        for name in ("content-type", "content-encoding")
        if name in exchange.headers
    ]
    try:
        url = client.base_url.copy_with(raw_path=exchange.target.encode())
    except httpx.InvalidURL:
        raise Refusal(400, "bad_request", "use this as a base URL, not as HTTP_PROXY") from None
    request = client.build_request(exchange.method, url, headers=headers, content=body)
    async with aclosing(await client.send(request, stream=True)) as response:
        content_type = response.headers["content-type"]
        # The client has tried other nodes already, so only a wait can help.
        wait = response.headers.get("retry-after")
        retry = ("retry-after", wait) if wait else ("x-should-retry", "false")
        fields = [("content-type", content_type), retry]
        fields += [field for field in response.headers.items() if field[0].startswith("underseal-")]
        error_event = _ERROR_EVENTS.get(content_type)
        if error_event is None:
            await exchange.answer(response.status_code, fields, await response.aread())
            return
        # The client gives whole events, and the closing one only once the filler is over.
        await exchange.start(response.status_code, fields)
        try:
            async for data in response.aiter_raw():
                await exchange.write(data)
        except Error as error:
            # The event tells the cause. A client that skips it still finds the answer unended.
            await exchange.write(error_event % minimal.error_body(exchange.path, _refusal(error)))
        else:
            await exchange.end()
