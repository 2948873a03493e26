"""Runs several workers on one port.

The parent holds one socket for each worker, so connections wait for a dead worker's successor
instead of being reset. It runs no event loop, which makes it safe to fork. It sends each child new
settings down a channel, and a child drains and leaves when its channel closes, even if that is
because the parent was killed.
"""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from underseal_net import server, sockets
from underseal_net.process import events, lifetime
from underseal_net.server.metrics import reporting
from underseal_relay import relay
from underseal_relay.config import Settings
from underseal_relay.metrics import Metrics
from underseal_relay.rate import RateTable
from underseal_relay.relay import Event

_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD}
_SEND_TIME = 5.0


@dataclass
class Child:
    sock: socket.socket
    row: int | None  # None for the child that serves the metrics.
    pid: int = 0
    started: float = 0.0
    channel: socket.socket | None = None


class Supervisor:
    def __init__(self, settings: Settings, load: Callable[[], Settings]) -> None:
        config = settings.config
        self._load = load
        self._metrics = Metrics(settings, config.workers)
        self._rates = RateTable()
        self._metrics_url = None
        self._children = []
        # Bound alone first: with SO_REUSEPORT, a second relay would silently take half the traffic.
        with sockets.bind(config.listen) as probe:
            address = sockets.address_of(probe)
        self._url = f"{'https' if config.tls else 'http'}://{address}"
        for row in range(config.workers):
            self._children.append(Child(sockets.bind(address, reuse_port=True), row))
        if config.metrics_listen is not None:
            sock = sockets.bind(config.metrics_listen)
            self._metrics_url = f"http://{sockets.address_of(sock)}"
            self._children.append(Child(sock, None))

    def run(self) -> None:
        lifetime.prepare()
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Some systems discard it otherwise.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        for child in self._children:
            self._start(child)
        relay.announce(self._url, self._metrics_url)
        while (number := signal.sigwait(_SIGNALS)) not in (signal.SIGTERM, signal.SIGINT):
            if number == signal.SIGHUP:
                self._reload()
            else:
                self._replace_dead()
        events.emit(Event.DRAINING)
        # The metrics go last, so that the health check can report the drain.
        _stop([child for child in self._children if child.row is not None])
        _stop([child for child in self._children if child.row is None])
        events.emit(Event.STOPPED)

    def _reload(self) -> None:
        if (fresh := relay.reloaded(self._load, self._metrics)) is None:
            return
        self._metrics.configure(fresh)
        message = msgspec.msgpack.encode(fresh)
        for child in self._children:
            if child.channel is not None:
                try:
                    child.channel.sendall(len(message).to_bytes(4) + message)
                    child.channel.recv(1)
                except OSError:  # It is stuck. Its successor starts with the new settings.
                    os.kill(child.pid, signal.SIGKILL)
        events.emit(Event.RELOADED)

    def _replace_dead(self) -> None:
        for child in self._children:
            if os.waitpid(child.pid, os.WNOHANG)[0]:
                events.emit(Event.WORKER_DIED)
                if child.row is not None:
                    self._metrics.worker_died(child.row)
                # One that dies as it starts must not make us spin.
                time.sleep(max(0.0, child.started + 0.5 - time.monotonic()))
                self._start(child)

    def _start(self, child: Child) -> None:
        if child.channel is not None:
            child.channel.close()
        child.channel, theirs = socket.socketpair()
        child.channel.settimeout(_SEND_TIME)
        child.started = time.monotonic()
        child.pid = os.fork()
        if child.pid:
            theirs.close()
            return
        try:
            for other in self._children:
                if other.channel is not None:
                    other.channel.close()
                if other is not child:
                    other.sock.close()
            # A terminal or a service manager may signal the whole group. The parent decides.
            for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            server.run(self._serve(child, theirs))
        finally:
            os._exit(0)

    async def _serve(self, child: Child, channel: socket.socket) -> None:
        metrics = self._metrics
        if child.row is None:
            async with reporting(child.sock, metrics.collect, metrics.healthy):
                await _follow(channel, metrics.configure)
        else:
            async with relay.working(child.sock, self._rates, metrics, child.row) as worker:
                await _follow(channel, worker.configure)


async def _follow(channel: socket.socket, configure: Callable[[Settings], None]) -> None:
    """Applies the settings that the parent sends, until it closes the channel."""
    reader, writer = await asyncio.open_connection(sock=channel)
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            message = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
            configure(msgspec.msgpack.decode(message, type=Settings))
            writer.write(b".")


def _stop(children: list[Child]) -> None:
    for child in children:
        child.sock.close()
        if child.channel is not None:
            child.channel.close()
    for child in children:
        os.waitpid(child.pid, 0)
