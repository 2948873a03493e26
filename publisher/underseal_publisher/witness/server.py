"""Serves a witness over HTTP. TLS is for a web server in front."""

import asyncio
import re
import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, suppress
from math import inf

from aiohttp import web

from underseal_core.errors import Error, Refusal
from underseal_net import server
from underseal_net.server.metrics import metric
from underseal_publisher import health
from underseal_publisher.witness.witness import MAX_REQUEST, Witness

# Anyone may write to a witness. A real request is a few kilobytes, so it needs little time.
WITNESS_BODY_TIME = 3.0
WITNESS_REQUESTS = 512  # At MAX_REQUEST each, their bodies hold 130 MiB.

_TEXT = "text/plain; charset=utf-8"
_FRESH = {"Content-Type": _TEXT, "Cache-Control": "no-cache"}
_OUTCOMES = {
    200: "cosigned",
    400: "bad_request",
    403: "bad_signature",
    404: "unknown_log",
    409: "wrong_size",
    422: "inconsistent",
    500: "failed",
}


def witnessing(
    witness: Witness, listen: str, metrics_listen: str | None = None
) -> AbstractAsyncContextManager[server.Listener]:
    limits = server.Limits(requests=WITNESS_REQUESTS, body_time=WITNESS_BODY_TIME, body_rate=inf)
    return health.serving(_Witnessing(witness), listen, metrics_listen, limits=limits)


class _Witnessing:
    def __init__(self, witness: Witness) -> None:
        self._witness = witness
        self._outcomes = dict.fromkeys(_OUTCOMES.values(), 0)
        self._last_cosigned = 0
        self._failing = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if (request.method, request.path) != ("POST", "/add-checkpoint"):
            return _show(self._witness, request)
        body, now = await server.Body(request, MAX_REQUEST).read_all(), int(time.time())
        try:
            status, answer = await asyncio.to_thread(self._witness.add_checkpoint, body, now)
        except Error:
            self._outcomes[_OUTCOMES[500]] += 1
            self._failing = True
            raise
        self._outcomes[_OUTCOMES[status]] += 1
        if status == 200:
            self._last_cosigned, self._failing = now, False
        media_type = "text/x.tlog.size" if status == 409 else _TEXT
        return web.Response(status=status, body=answer, headers={"Content-Type": media_type})

    def healthy(self) -> bool:
        return self._logs() is not None and not self._failing

    def metrics(self) -> Iterator[str]:
        name = "underseal_witness_"
        yield metric(f"{name}requests_total", "Requests, by outcome.", self._outcomes, "outcome")
        yield metric(f"{name}logs", "Logs that it follows.", self._logs())
        yield metric(f"{name}last_cosigned_timestamp_seconds", "In this run.", self._last_cosigned)

    def _logs(self) -> int | None:
        with suppress(Error):
            return len(self._witness.origins())
        return None


def _show(witness: Witness, request: web.BaseRequest) -> web.Response:
    asked = re.fullmatch("/([0-9a-f]{64})/checkpoint", request.path)
    if asked and request.method == "GET" and (last := witness.last_checkpoint(asked[1])):
        return web.Response(body=last, headers=_FRESH)
    raise Refusal(404, "not_found", "there is nothing at this path")
