"""What the proxy does with a request: turn it away, show the status page, or seal and send it."""

import re
from contextlib import aclosing

import httpx

from underseal import AsyncClient
from underseal._cli.proxy import status
from underseal._cli.proxy.server import ProxyExchange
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
from underseal_core.urls import is_loopback

_HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([a-z0-9.]+))(?::[0-9]{1,5})?")
# Editors ask before they use an Ollama server, and want at least this. No manifest names a version.
_OLLAMA_VERSION = b'{"version":"0.6.4"}'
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


async def handle(client: AsyncClient, exchange: ProxyExchange) -> None:
    try:
        _require_local(exchange.headers)
        body = await exchange.read()
        if exchange.method in ("GET", "HEAD") and exchange.path in status.PATHS:
            await exchange.answer(200, *await status.resource(client, exchange.path))
        elif exchange.method in ("GET", "HEAD") and exchange.path == "/api/version":
            await exchange.answer(200, [("content-type", "application/json")], _OLLAMA_VERSION)
        else:
            await _forward(client, exchange, body)
    except Error as error:
        await exchange.refuse(_refusal(error))


def _require_local(headers: dict[str, str]) -> None:
    """Refuses other sites' pages, which can call loopback and, by DNS rebinding, read it too."""
    host = headers.get("host", "").lower()
    named = _HOST.fullmatch(host)
    if not named or not is_loopback(named[1] or named[2]):
        raise Refusal(403, "foreign_host", "the Host header must name a loopback address")
    # A page's GET, as for an image, has no Origin; but the browser says where it comes from.
    own = f"http://{host}"
    site = headers.get("sec-fetch-site", "none")
    if headers.get("origin", own) != own or site not in ("none", "same-origin"):
        raise Refusal(
            403,
            "foreign_origin",
            "other web pages may not use this proxy; for its status page, type its address",
        )


def _refusal(error: Error) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, VerificationError) and error.check == "model":
        return Refusal(404, "model_not_found", str(error))  # Apps take a 5xx for an outage.
    if isinstance(error, RelayError) and error.status == 429:
        return Refusal(429, "rate_limited", str(error))
    return next(
        Refusal(code, word, str(error)) for kind, code, word in _FAILURES if isinstance(error, kind)
    )


async def _forward(client: AsyncClient, exchange: ProxyExchange, body: bytes) -> None:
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
