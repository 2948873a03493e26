"""Carrying one request to its node and the answer back (RFC 9458, section 6.2).

No field crosses the relay. Each side gets fields chosen from the fixed tables below.
"""

import asyncio
import math
import time
from typing import NamedTuple, TypeAlias
from urllib.parse import urlsplit

from aiohttp import web

from underseal_core.errors import Refusal
from underseal_core.ohttp import media
from underseal_core.protocol.constants import MAX_SEALED_REQUEST
from underseal_net import server
from underseal_net.process.lifetime import raise_file_limit
from underseal_net.server import credentials
from underseal_net.upstream import pool
from underseal_net.upstream.warmth import Spares
from underseal_relay import addresses
from underseal_relay.config import Settings
from underseal_relay.metrics import ENDING_OF, IN_FLIGHT, Ending, Metrics
from underseal_relay.rate import RateTable

# A client's hang-up can be stuck behind an upload that a hung gateway does not read.
SEND_TIME = 10.0
MAX_SPARES = 2048  # Idle connections to gateways, for each worker.

_INCREMENTAL = ("Incremental", "?1")
_PRIVATE = ("Cache-Control", "private, no-store")

_FOR_KEYS = (("Accept", media.KEYS),)
_TO_GATEWAY: dict[str, server.Fields] = {
    media.REQUEST: (("Content-Type", media.REQUEST),),
    media.CHUNKED_REQUEST: (("Content-Type", media.CHUNKED_REQUEST), _INCREMENTAL),
}
_TO_CLIENT: dict[tuple[str, str], server.Fields] = {
    ("GET", media.KEYS): (("Content-Type", media.KEYS), _PRIVATE),
    ("POST", media.RESPONSE): (("Content-Type", media.RESPONSE), _PRIVATE),
    ("POST", media.CHUNKED_RESPONSE): (
        ("Content-Type", media.CHUNKED_RESPONSE),
        _PRIVATE,
        _INCREMENTAL,
    ),
}
_PROBLEM_TO_CLIENT: server.Fields = (("Content-Type", media.PROBLEM), _PRIVATE)

# The error types of RFC 9209 for the relay's own refusals; the rest are `http_request_error`.
_PROXY_ERRORS = {
    Ending.UNKNOWN_NODE: "destination_not_found",
    Ending.UNTRUSTED_PROXY: "http_request_denied",
    Ending.OVERLOADED: "connection_limit_reached",
    Ending.INTERNAL_ERROR: "proxy_internal_error",
}
_LOOPBACK: tuple[str, ...] = ("127.0.0.0/8", "::1")


Counts: TypeAlias = "memoryview[int]"


class Target(NamedTuple):
    pool: pool.Pool
    path: str
    counts: Counts


class Forwarder:
    def __init__(self, rates: RateTable, metrics: Metrics, worker: int) -> None:
        self._rates = rates
        self._metrics = metrics
        self._worker = worker
        self._counts = metrics.rows[worker]
        # The listener leaves an eighth of the open files unused.
        self._spares = Spares(min(MAX_SPARES, raise_file_limit() // 8))
        self._targets: dict[str, Target] = {}
        self.configure(metrics.settings)

    def configure(self, settings: Settings) -> None:
        """Takes new settings. Requests under way keep the connections that they have.

        No other connection or TLS session is kept, since the certificates to trust may differ.
        """
        self._metrics.configure(settings)
        config, tls = settings.config, settings.gateway_tls()
        targets = {
            f"/{name}": Target(
                pool.Pool(url, tls=tls, send_time=SEND_TIME, spares=self._spares),
                urlsplit(url).path or "/",
                self._metrics.of_node(self._worker, name),
            )
            for name, url in config.nodes.items()
        }
        self.close()
        self._targets = targets
        self._rate = config.rate
        proxies = config.trusted_proxies
        self._proxies = addresses.Proxies(proxies) if proxies else None
        self._peers = addresses.Proxies((*proxies, *_LOOPBACK)) if config.needs_proxy() else None
        credential = settings.credential
        self._credential: server.Fields = (
            (("Authorization", credentials.authorization(credential)),) if credential else ()
        )

    def close(self) -> None:
        for target in self._targets.values():
            target.pool.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if self._rate or self._peers is not None:
            self._admit(request)
        target = self._targets.get(request.raw_path)
        if target is None:
            raise Refusal(404, Ending.UNKNOWN_NODE.code, "the relay has no node of this name")
        counts = target.counts
        counts[IN_FLIGHT] += 1
        try:
            with await self._ask(target, request) as answer:
                return await self._reply(request, answer, counts)
        except pool.UpstreamError as error:
            return _gateway_failed(error, counts)
        except (asyncio.CancelledError, ConnectionError):
            counts[Ending.CLIENT_LEFT] += 1
            raise asyncio.CancelledError from None
        finally:
            counts[IN_FLIGHT] -= 1

    def _admit(self, request: web.BaseRequest) -> None:
        address = addresses.pack(request.remote or "") or b""
        if self._peers is not None and address not in self._peers:
            raise Refusal(
                403, Ending.UNTRUSTED_PROXY.code, "plain HTTP is taken from trusted proxies only"
            )
        if not self._rate:
            return
        if self._proxies is not None:
            address = self._proxies.client(address, request.headers.getall("X-Forwarded-For", ()))
        if not self._rates.admit(addresses.subscriber(address), self._rate, time.monotonic()):
            raise Refusal(429, Ending.RATE_LIMITED.code, "too many requests from this address")

    async def _ask(self, target: Target, request: web.BaseRequest) -> pool.Response:
        if request.method == "GET":
            return await target.pool.request("GET", target.path, _FOR_KEYS + self._credential)
        if request.method != "POST":
            raise Refusal(405, Ending.BAD_METHOD.code, "a node takes POST, or GET for its keys")
        fields = _TO_GATEWAY.get(media.type_of(request.headers.get("Content-Type")))
        if fields is None:
            message = f"the content type must be {media.REQUEST} or {media.CHUNKED_REQUEST}"
            raise Refusal(415, Ending.BAD_MEDIA_TYPE.code, message)
        body = server.Body(request, MAX_SEALED_REQUEST)
        # A head alone does not cost the gateway a connection.
        first = body.read_nowait() or await body.read()
        if not first:
            raise Refusal(400, Ending.BAD_REQUEST.code, "the body is empty")
        length = body.length
        content = first if len(first) == length else body.starting_with(first)
        fields += self._credential
        return await target.pool.request("POST", target.path, fields, content, length=length)

    async def _reply(
        self, request: web.BaseRequest, answer: pool.Response, counts: Counts
    ) -> web.StreamResponse:
        status, kind = answer.status, media.type_of(answer.headers.get("content-type"))
        if status == 200 and (headers := _TO_CLIENT.get((request.method, kind))):
            ending = Ending.RELAYED
        elif _is_refusal(status) and kind == media.PROBLEM:
            ending, headers = Ending.GATEWAY_REFUSED, _PROBLEM_TO_CLIENT
        else:
            return _not_oblivious(status, counts)

        piece = answer.read_nowait()
        if answer.done:
            counts[ending] += 1
            if status == 200:
                return server.whole(request, headers, piece)
            return web.Response(status=status, headers=headers, body=piece)
        response = web.StreamResponse(status=status, headers=headers)
        if length := answer.headers.get("content-length"):
            response.content_length = int(length)
        writer = await response.prepare(request)
        assert writer is not None
        try:
            piece = piece or await answer.read()
            while not answer.done:
                await writer.write(piece)
                piece = await answer.read()
        except (pool.UpstreamError, Refusal):
            ending = Ending.CUT
            await server.break_off(request)
        else:
            await response.write_eof(piece)
        counts[ending] += 1
        return response

    def refuse(self, refusal: Refusal) -> web.Response:
        ending = ENDING_OF[refusal.code]
        error = _PROXY_ERRORS.get(ending, "http_request_error")
        response = _problem(refusal, f"error={error}", self._counts)
        if ending is Ending.BAD_METHOD:
            response.headers["Allow"] = "GET, POST, OPTIONS"
        elif ending is Ending.RATE_LIMITED:
            response.headers["Retry-After"] = str(math.ceil(1 / self._rate))
        return response


def _is_refusal(status: int) -> bool:
    """Whether a gateway's status may pass as its own error.

    A client takes 415 and 429 to be about the whole relay, and then tries no other node.
    """
    return status >= 400 and status not in (415, 429)


def _not_oblivious(status: int, counts: Counts) -> web.Response:
    """Reports an answer of another type. Its body could be a page, so it is withheld."""
    message = f"the gateway answered {status} with something other than Oblivious HTTP"
    detail = f"received-status={status}"
    if _is_refusal(status):  # Other gateways report a stale key by status alone.
        return _problem(Refusal(status, Ending.GATEWAY_REFUSED.code, message), detail, counts)
    detail = f"error=http_protocol_error; {detail}"
    return _problem(Refusal(502, Ending.BAD_GATEWAY.code, message), detail, counts)


def _gateway_failed(error: pool.UpstreamError, counts: Counts) -> web.Response:
    status = 504 if error.failure == "connection_timeout" else 502
    ending = Ending.BAD_GATEWAY if error.maybe_sent else Ending.GATEWAY_UNREACHABLE
    refusal = Refusal(status, ending.code, f"no answer from the gateway: {error}")
    return _problem(refusal, f"error={error.failure}", counts)


def _problem(refusal: Refusal, proxy_status: str, counts: Counts) -> web.Response:
    counts[ENDING_OF[refusal.code]] += 1
    return server.problem(refusal, {"Proxy-Status": f"underseal-relay; {proxy_status}"})
