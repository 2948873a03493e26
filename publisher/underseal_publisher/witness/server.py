"""Serves a witness over HTTP. TLS is for a web server in front."""

import asyncio
import re
import time
from contextlib import AbstractAsyncContextManager
from functools import partial
from math import inf

from aiohttp import web

from underseal_core.errors import Refusal
from underseal_net import server
from underseal_publisher.witness.witness import MAX_REQUEST, Witness

# Anyone may write to a witness. A real request is a few kilobytes, so it needs little time.
WITNESS_BODY_TIME = 3.0
WITNESS_REQUESTS = 512  # At MAX_REQUEST each, their bodies hold 130 MiB.

_TEXT = "text/plain; charset=utf-8"
_FRESH = {"Content-Type": _TEXT, "Cache-Control": "no-cache"}


def witnessing(witness: Witness, listen: str) -> AbstractAsyncContextManager[server.Listener]:
    limits = server.Limits(requests=WITNESS_REQUESTS, body_time=WITNESS_BODY_TIME, body_rate=inf)
    return server.serve(partial(_answer_log, witness), listen, limits=limits)


async def _answer_log(witness: Witness, request: web.BaseRequest) -> web.StreamResponse:
    if (request.method, request.path) == ("POST", "/add-checkpoint"):
        body = await server.Body(request, MAX_REQUEST).read_all()
        status, answer = await asyncio.to_thread(witness.add_checkpoint, body, int(time.time()))
        media_type = "text/x.tlog.size" if status == 409 else _TEXT
        return web.Response(status=status, body=answer, headers={"Content-Type": media_type})
    asked = re.fullmatch("/([0-9a-f]{64})/checkpoint", request.path)
    if asked and request.method == "GET" and (last := witness.last_checkpoint(asked[1])):
        return web.Response(body=last, headers=_FRESH)
    raise Refusal(404, "not_found", "there is nothing at this path")
