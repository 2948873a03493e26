"""Serves the log over HTTP and renews its cosignatures. TLS is for a web server in front."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path

from aiohttp import web

from underseal_core.errors import FormatError, Refusal
from underseal_core.protocol import endorsement
from underseal_core.tlog.tiles import Tile
from underseal_net import server
from underseal_net.process import events
from underseal_net.server.metrics import metric
from underseal_publisher import health
from underseal_publisher.log import outside, recovery
from underseal_publisher.log.publisher import MayNotSign, Publisher

RENEWAL_INTERVAL = 60.0  # Or a quarter of the maximum age, if that is shorter.
FOLLOW_INTERVAL = 10.0  # For a standby.
NODES_A_ROUND = 3

_FRESH = {"Content-Type": "text/plain; charset=utf-8", "Cache-Control": "no-cache"}
_IMMUTABLE = {
    "Content-Type": "application/octet-stream",
    "Cache-Control": "public, max-age=31536000, immutable",
    "X-Content-Type-Options": "nosniff",
}


class ExpiryEvent(StrEnum):
    RELEASE_EXPIRING = "release_expiring"


class RenewalEvent(StrEnum):
    """How a renewal of the cosignatures ended. `underseal-publisher cosign` gives the details."""

    COSIGNED = "cosigned_by_all"
    WITNESS_FAILED = "witness_failed"
    EDIT_REFUSED = "edit_refused"
    NO_QUORUM = "no_quorum"
    CANNOT_COSIGN = "cannot_cosign"
    NOT_SIGNING = "not_signing"
    STANDING_BY = "standing_by"


_FAILING = RenewalEvent.NO_QUORUM, RenewalEvent.CANNOT_COSIGN, RenewalEvent.NOT_SIGNING


def serving(folder: Path, listen: str) -> AbstractAsyncContextManager[server.Listener]:
    """Serves a log's public files, as any web server could."""
    return server.serve(partial(_serve_file, folder), listen)


@asynccontextmanager
async def running(
    publisher: Publisher,
    listen: str,
    metrics_listen: str | None = None,
    *,
    standby: bool = False,
    most_nodes: int = 0,
) -> AsyncIterator[server.Listener]:
    """Serves the log, and renews its cosignatures at once and then on a timer.

    Before each renewal it looks for a copy that is ahead, at `most_nodes` nodes too. A `standby`
    follows the other copies instead, until its folder is claimed.
    """
    keeper = _Keeper(publisher, standby)
    # An error in the folder or the service file ends the start, where someone sees it.
    await asyncio.to_thread(keeper.renew, most_nodes)
    async with health.serving(keeper, listen, metrics_listen) as listener:
        renewing = asyncio.create_task(keeper.keep_renewing(min(most_nodes, NODES_A_ROUND)))
        try:
            yield listener
        finally:
            renewing.cancel()
            await asyncio.wait([renewing])


class _Keeper:
    def __init__(self, publisher: Publisher, standby: bool) -> None:
        self._publisher = publisher
        self._standby = standby
        self._state = RenewalEvent.COSIGNED
        self._longest = publisher.service().log.max_age / 4
        self._size = self._failing = self._served_until = 0
        self._release_ends: int | None = None
        self._expiring = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        return await _serve_file(self._publisher.log_directory, request)

    def renew(self, most_nodes: int) -> None:
        publisher, now = self._publisher, int(time.time())
        if self._standby and not publisher.is_original():
            recovery.mirror(publisher, outside.look(publisher, 0))
            state = RenewalEvent.STANDING_BY
        else:
            publisher.require_holds(outside.look(publisher, most_nodes).views)
            result = publisher.cosign()
            self._failing = len(result.failures)
            if not result.in_force:
                state = RenewalEvent.NO_QUORUM
            elif publisher.refused_edit():
                state = RenewalEvent.EDIT_REFUSED
            else:
                state = RenewalEvent.WITNESS_FAILED if result.failures else RenewalEvent.COSIGNED
        manifest = publisher.manifest()
        self._size, self._served_until = publisher.size(), publisher.served_until(now) or 0
        self._release_ends = min((r.expires for r in manifest.releases), default=None)
        expiring, self._expiring = self._expiring, bool(manifest.expiry_warnings(now))
        if self._expiring and not expiring:
            events.emit(ExpiryEvent.RELEASE_EXPIRING)
        self._report(state)

    async def keep_renewing(self, most_nodes: int) -> None:
        while True:
            following = self._state is RenewalEvent.STANDING_BY
            await asyncio.sleep(
                min(FOLLOW_INTERVAL if following else RENEWAL_INTERVAL, self._longest)
            )
            try:
                await asyncio.to_thread(self.renew, most_nodes)
            except MayNotSign:
                self._report(RenewalEvent.NOT_SIGNING)
            except Exception:  # Such as a full disk. Were this loop to end, so would the service.
                self._report(RenewalEvent.CANNOT_COSIGN)

    def healthy(self) -> bool:
        return self._state not in _FAILING and time.time() < self._served_until + 1

    def metrics(self) -> Iterator[str]:
        states = {event.value: event is self._state for event in RenewalEvent}
        yield metric("underseal_log_state", "How the last renewal ended.", states, "state")
        for name, meaning, value in (
            ("entries", "The log's size.", self._size),
            ("witnesses_failing", "Witnesses that did not cosign.", self._failing),
            ("checkpoint_expiry_timestamp_seconds", "When it goes stale.", self._served_until),
            ("release_expiry_timestamp_seconds", "When the first one ends.", self._release_ends),
        ):
            yield metric(f"underseal_log_{name}", meaning, value)

    def _report(self, state: RenewalEvent) -> None:
        if state is not self._state:
            events.emit(state)
        self._state = state


async def _serve_file(folder: Path, request: web.BaseRequest) -> web.StreamResponse:
    if request.method not in ("GET", "HEAD"):
        raise Refusal(405, "method_not_allowed", "the log is read-only")
    path = request.path[1:]
    try:
        if path in ("checkpoint", endorsement.PATH):  # They get replaced, so are read in one go.
            return web.Response(body=(folder / path).read_bytes(), headers=_FRESH)
        if not re.fullmatch("(compose|roster)/[0-9a-f]{64}", path):
            Tile.parse(path)
        (folder / path).stat()
    except (FormatError, FileNotFoundError):
        raise Refusal(404, "not_found", "there is nothing at this path") from None
    return web.FileResponse(folder / path, headers=_IMMUTABLE)
