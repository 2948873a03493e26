"""Runs a relay in one process: a library's, the command's only one, or one worker of several."""

import asyncio
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from enum import StrEnum
from typing import NamedTuple

from underseal_core.errors import ConfigError
from underseal_net import server
from underseal_net.process import events
from underseal_net.server.metrics import reporting
from underseal_relay.config import RelayConfig, Settings, resolve
from underseal_relay.forward import Forwarder
from underseal_relay.metrics import RELOAD_FAILED, SERVING, Metrics
from underseal_relay.rate import RateTable
from underseal_relay.shares import Shares


class Event(StrEnum):
    RELOADED = "reloaded"
    RELOAD_FAILED = "reload_failed"
    RELOAD_NEEDS_RESTART = "reload_needs_restart"
    WORKER_DIED = "worker_died"
    DRAINING = "draining"
    STOPPED = "stopped"


class Worker(NamedTuple):
    listener: server.Listener
    forwarder: Forwarder
    shares: Shares

    def configure(self, settings: Settings) -> None:
        self.listener.tls = settings.server_tls()
        self.forwarder.configure(settings)
        self.shares.nodes = len(settings.config.nodes)


@asynccontextmanager
async def running(config: RelayConfig) -> AsyncIterator[server.Listener]:
    """Serves in the running loop, whatever `config.workers` says, and handles no signals."""
    async with _alone(Metrics(resolve(config), 1)) as (worker, _):
        yield worker.listener


async def main(settings: Settings, load: Callable[[], Settings]) -> None:
    """Serves until SIGTERM, and calls `load` on each SIGHUP."""
    metrics = Metrics(settings, 1)
    stop = asyncio.create_task(server.terminated())
    await asyncio.sleep(0)  # The signals are caught before anyone hears that we are ready.
    async with _alone(metrics) as (worker, metrics_url):

        def reload() -> None:
            if fresh := reloaded(load, metrics):
                worker.configure(fresh)
                events.emit(Event.RELOADED)

        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
        announce(worker.listener.url, metrics_url)
        await stop
        events.emit(Event.DRAINING)
    events.emit(Event.STOPPED)


def reloaded(load: Callable[[], Settings], metrics: Metrics) -> Settings | None:
    """Returns the new settings, if they are good and can take the place of the old."""
    metrics.rows[0][RELOAD_FAILED] = 1
    try:
        fresh = load()
    except ConfigError:
        events.emit(Event.RELOAD_FAILED)
        return None
    old, now = metrics.settings, int(time.time())
    # A certificate that lapsed while it was in use must not stand in the way of dropping a node.
    if fresh.untimely(now).keys() - old.untimely(now).keys():
        events.emit(Event.RELOAD_FAILED)
        return None
    if not fresh.can_replace(old) or not metrics.has_room_for(fresh):
        events.emit(Event.RELOAD_NEEDS_RESTART)
        return None
    metrics.rows[0][RELOAD_FAILED] = 0
    return fresh


def announce(url: str, metrics_url: str | None) -> None:
    print(f"relay at {url}" + (f", metrics at {metrics_url}" if metrics_url else ""), flush=True)


@asynccontextmanager
async def working(
    listen: str | socket.socket, rates: RateTable, metrics: Metrics, worker: int
) -> AsyncIterator[Worker]:
    forwarder, counts = Forwarder(rates, metrics, worker), metrics.rows[worker]
    shares = Shares(forwarder.handle, len(metrics.settings.config.nodes))
    rates.rotate(time.monotonic())
    rotation = asyncio.create_task(_keep_rotating(rates))
    try:
        async with server.serve(
            shares.handle,
            listen,
            metrics.settings.server_tls(),
            refuse=forwarder.refuse,
            cors_fields="Content-Type, Incremental",
        ) as listener:
            counts[SERVING] = 1
            try:
                yield Worker(listener, forwarder, shares)
            finally:
                counts[SERVING] = 0
    finally:
        rotation.cancel()
        forwarder.close()


@asynccontextmanager
async def _alone(metrics: Metrics) -> AsyncIterator[tuple[Worker, str | None]]:
    config = metrics.settings.config
    async with AsyncExitStack() as stack:
        url = None
        if config.metrics_listen is not None:
            reports = reporting(config.metrics_listen, metrics.collect, metrics.healthy)
            url = await stack.enter_async_context(reports)
        async with working(config.listen, RateTable(), metrics, 0) as worker:
            yield worker, url


async def _keep_rotating(rates: RateTable) -> None:
    """Rotates the rate table on a timer, so that a quiet relay forgets its last clients too."""
    while True:
        await asyncio.sleep(1)
        rates.rotate(time.monotonic())
