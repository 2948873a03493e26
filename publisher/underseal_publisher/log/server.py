"""Serves the log over HTTP and renews its cosignatures. TLS is for a web server in front."""

import asyncio
import re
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

RENEWAL_INTERVAL = 60.0  # Or a quarter of the maximum age, if that is shorter.

_FRESH = {"Content-Type": "text/plain; charset=utf-8", "Cache-Control": "no-cache"}
_IMMUTABLE = {
    "Content-Type": "application/octet-stream",
    "Cache-Control": "public, max-age=31536000, immutable",
    "X-Content-Type-Options": "nosniff",
}


class RenewalEvent(StrEnum):
    """How a renewal of the cosignatures ended. `underseal-publisher cosign` gives the details."""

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


async def _keep_renewing(publisher: Publisher, interval: float, event: RenewalEvent) -> None:
    reported = RenewalEvent.COSIGNED
    while True:
        if event is not reported:
            events.emit(reported := event)
        await asyncio.sleep(interval)
        try:
            event = await asyncio.to_thread(_renew, publisher)
        except Exception:  # Such as a full disk. Were this loop to end, so would the service.
            event = RenewalEvent.CANNOT_COSIGN


def _renew(publisher: Publisher) -> RenewalEvent:
    result = publisher.cosign()
    if not result.in_force:
        return RenewalEvent.NO_QUORUM
    return RenewalEvent.WITNESS_FAILED if result.failures else RenewalEvent.COSIGNED


async def _serve_file(folder: Path, request: web.BaseRequest) -> web.StreamResponse:
    if request.method not in ("GET", "HEAD"):
        raise Refusal(405, "method_not_allowed", "the log is read-only")
    path = request.path[1:]
    try:
        if path == "checkpoint":  # It is replaced while it is read, so it is read in one go.
            return web.Response(body=(folder / path).read_bytes(), headers=_FRESH)
        if not re.fullmatch("(compose|roster)/[0-9a-f]{64}", path):
            Tile.parse(path)
        (folder / path).stat()
    except (FormatError, FileNotFoundError):
        raise Refusal(404, "not_found", "there is nothing at this path") from None
    return web.FileResponse(folder / path, headers=_IMMUTABLE)
