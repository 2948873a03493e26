"""The servers of the log and of a witness. TLS is for a web server in front of them."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path

from aiohttp import web

from underseal_core.errors import FormatError, Refusal
from underseal_core.tlog.tiles import Tile
from underseal_net import server
from underseal_net.process import events
from underseal_publisher.log.publisher import Publisher
from underseal_publisher.witness.witness import MAX_REQUEST, Witness

RENEWAL_INTERVAL = 60.0  # Or a quarter of the maximum age, if that is shorter.
# Anyone may write to a witness. A real request is a few kilobytes, so it needs little time.
WITNESS_BODY_TIME = 3.0
WITNESS_REQUESTS = 512  # At MAX_REQUEST each, their bodies hold 130 MiB.

_TEXT = "text/plain; charset=utf-8"
_FRESH = {"Content-Type": _TEXT, "Cache-Control": "no-cache"}
_IMMUTABLE = {
    "Content-Type": "application/octet-stream",
    "Cache-Control": "public, max-age=31536000, immutable",
    "X-Content-Type-Options": "nosniff",
}


class Event(StrEnum):
    """`underseal-publisher cosign` gives the details."""

    COSIGNED = "cosigned_by_all"
    WITNESS_FAILED = "witness_failed"
    NO_QUORUM = "no_quorum"
    CANNOT_COSIGN = "cannot_cosign"


def serving(folder: Path, listen: str) -> AbstractAsyncContextManager[server.Listener]:
    """Serves a log's public files, as any web server could."""
    return server.serve(partial(_serve_file, folder), listen)


@asynccontextmanager
async def running(publisher: Publisher, listen: str) -> AsyncIterator[server.Listener]:
    """Serves the log, and renews its cosignatures at once and then on a timer."""
    async with serving(publisher.log_directory, listen) as listener:
        # An error in the folder or the service file ends the start, where someone sees it.
        interval = min(RENEWAL_INTERVAL, publisher.service().log.max_age / 4)
        event = await asyncio.to_thread(_renew, publisher)
        renewing = asyncio.create_task(_keep_renewing(publisher, interval, event))
        try:
            yield listener
        finally:
            renewing.cancel()
            await asyncio.wait([renewing])


def witnessing(witness: Witness, listen: str) -> AbstractAsyncContextManager[server.Listener]:
    return server.serve(partial(_answer_log, witness), listen, max_requests=WITNESS_REQUESTS)


async def _keep_renewing(publisher: Publisher, interval: float, event: Event) -> None:
    reported = Event.COSIGNED
    while True:
        if event is not reported:
            events.emit(reported := event)
        await asyncio.sleep(interval)
        try:
            event = await asyncio.to_thread(_renew, publisher)
        except Exception:  # Such as a full disk. Were this loop to end, so would the service.
            event = Event.CANNOT_COSIGN


def _renew(publisher: Publisher) -> Event:
    result = publisher.cosign()
    if not result.in_force:
        return Event.NO_QUORUM
    return Event.WITNESS_FAILED if result.failures else Event.COSIGNED


async def _serve_file(folder: Path, request: web.BaseRequest) -> web.StreamResponse:
    if request.method not in ("GET", "HEAD"):
        raise Refusal(405, "method_not_allowed", "the log is read-only")
    path = request.path[1:]
    try:
        if path == "checkpoint":  # It is replaced while it is read, so it is read in one go.
            return web.Response(body=(folder / path).read_bytes(), headers=_FRESH)
        if not re.fullmatch("compose/[0-9a-f]{64}", path):
            Tile.parse(path)
        (folder / path).stat()
    except (FormatError, FileNotFoundError):
        raise _not_found() from None
    return web.FileResponse(folder / path, headers=_IMMUTABLE)


async def _answer_log(witness: Witness, request: web.BaseRequest) -> web.StreamResponse:
    if (request.method, request.path) == ("POST", "/add-checkpoint"):
        try:
            async with asyncio.timeout(WITNESS_BODY_TIME):  # With `Body` alone, bytes buy time.
                body = await server.Body(request, MAX_REQUEST).read_all()
        except TimeoutError:
            raise Refusal(408, "request_timeout", "the body came too slowly") from None
        status, answer = await asyncio.to_thread(witness.add_checkpoint, body, int(time.time()))
        media_type = "text/x.tlog.size" if status == 409 else _TEXT
        return web.Response(status=status, body=answer, headers={"Content-Type": media_type})
    asked = re.fullmatch("/([0-9a-f]{64})/checkpoint", request.path)
    if asked and request.method == "GET" and (last := witness.last_checkpoint(asked[1])):
        return web.Response(body=last, headers=_FRESH)
    raise _not_found()


def _not_found() -> Refusal:
    return Refusal(404, "not_found", "there is nothing at this path")
