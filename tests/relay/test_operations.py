"""The command as an operator runs it: signals, workers, health and metrics."""

import asyncio
import os
import re
import signal
import sys
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from support import wire
from support.metrics import samples
from support.wire import CHUNKED, answer, ask, chunk, connect, request
from underseal_core.errors import ConfigError
from underseal_core.ohttp import media
from underseal_net import sockets
from underseal_relay import config, workers

POST = request("POST /a", f"Content-Type: {media.CHUNKED_REQUEST}", body=b"sealed")
STREAM_HEAD = answer(200, f"Content-Type: {media.CHUNKED_RESPONSE}", CHUNKED)
# The rate table is emptied each minute, which must not happen in the middle of a count.
COMMAND = "from underseal_relay import __main__, rate; rate.KEY_SECONDS = 1e12; __main__.main()"


class Relay:
    def __init__(self, directory, gateway, workers):
        self.directory, self.gateway, self.workers = directory, gateway, workers
        self.path = directory / "relay.toml"

    def configure(self, node="a", identity="first", **changes):
        self.identity = wire.identity(identity) if isinstance(identity, str) else identity
        (self.directory / "crt").write_bytes(self.identity.certificate)
        (self.directory / "key").write_bytes(self.identity.key)
        keys = {"version": 1, "listen": "127.0.0.1:0", "metrics_listen": "127.0.0.1:0"}
        keys |= {"workers": self.workers, **changes}
        line = f"{node} = '{self.gateway.url}'" if node else ""
        self.path.write_text(
            "".join(f"{key} = {value!r}\n" for key, value in keys.items())
            + f"[nodes]\n{line}\n[tls]\ncertificate = 'crt'\nkey = 'key'\n"
        )

    async def event(self):
        return (await self.process.stderr.readline()).decode().strip()

    async def signal(self, number):
        self.process.send_signal(number)
        return await self.event()

    async def statuses(self, line, count=12):
        """Each request has a connection of its own, so they spread over the workers."""
        tls = self.identity.client
        ends = [await ask(self.url, request(line), tls=tls) for _ in range(count)]
        return Counter(end.status for end in ends)

    async def stream(self):
        client = await connect(self.url, POST, self.identity.client)
        gateway = await (await self.gateway.accept()).message()
        gateway.send(STREAM_HEAD)
        return await client.head(), gateway

    async def health(self):
        return (await ask(self.metrics_url, request("GET /healthz"))).status

    async def samples(self):
        return samples((await ask(self.metrics_url, request("GET /metrics"))).content.decode())

    async def metrics(self):
        """The relay's own counts that are not 0."""
        return {
            labels[0] if labels else name.removeprefix("underseal_relay_"): value
            for (name, *labels), value in (await self.samples()).items()
            if value and "_node" not in name and "certificate" not in name
        }

    async def until_workers(self, count):
        while (await self.metrics()).get("workers", 0) != count:
            await asyncio.sleep(0.01)

    def children(self):
        pid = self.process.pid
        return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@asynccontextmanager
async def started(directory, workers, **changes):
    async with wire.origin() as gateway:
        relay = Relay(directory, gateway, workers)
        relay.configure(**changes)
        pipe = asyncio.subprocess.PIPE
        relay.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", COMMAND, "--config", relay.path),
            stdout=pipe,
            stderr=pipe,
            process_group=0,
        )
        try:
            line = (await relay.process.stdout.readline()).decode()
            relay.url, relay.metrics_url = re.findall(r"https?://[\d.:]+", line)
            await relay.until_workers(workers)
            yield relay
        finally:
            with suppress(ProcessLookupError):
                os.killpg(relay.process.pid, signal.SIGKILL)
            await relay.process.communicate()


@pytest.mark.parametrize("workers", [1, 2])
async def test_reloading_and_draining_cut_no_stream(tmp_path, workers):
    async with started(tmp_path, workers) as relay:
        client, gateway = await relay.stream()

        relay.configure(node="b", rate=-1)
        assert await relay.signal(signal.SIGHUP) == "reload_failed"
        relay.configure(node="b", listen="127.0.0.1:1")
        assert await relay.signal(signal.SIGHUP) == "reload_needs_restart"
        relay.configure(node="b", identity=wire.ending_in(-1))
        assert await relay.signal(signal.SIGHUP) == "reload_failed"
        relay.configure(node="b")
        assert await relay.statuses("GET /b") == {404: 12}
        assert (await relay.metrics())["reload_failed"] == 1

        relay.configure(node="b", identity="other")
        assert await relay.signal(signal.SIGHUP) == "reloaded"
        assert await relay.statuses("GET /a") == {404: 12}
        assert await relay.statuses("PUT /b") == {405: 12}
        assert await relay.health() == 200
        counts = {"unknown_node": 24, "bad_method": 12, "requests_in_flight": 1}
        assert await relay.metrics() == {**counts, "workers": workers}

        relay.configure(node=None)  # The emergency step.
        assert await relay.signal(signal.SIGHUP) == "reloaded"
        assert await relay.statuses("GET /b", 4) == {404: 4}
        assert (await relay.samples())["underseal_relay_nodes",] == 0
        relay.configure(node="a")
        assert await relay.signal(signal.SIGHUP) == "reloaded"
        at_nodes = {key: n for key, n in (await relay.samples()).items() if n and "node_" in key[0]}
        assert at_nodes == {("underseal_relay_node_requests_in_flight", "a"): 1}

        os.killpg(relay.process.pid, signal.SIGTERM)
        assert await relay.event() == "draining"
        await relay.until_workers(0)
        assert await relay.health() == 503
        gateway.send(chunk(b"whole") + chunk(b""))
        assert await client.body() == b"whole"
        assert await relay.process.communicate() == (b"", b"stopped\n")
        assert relay.process.returncode == 0
    assert {path.name for path in tmp_path.iterdir()} == {"relay.toml", "crt", "key"}


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
async def test_workers_share_one_allowance_and_are_replaced(tmp_path):
    async with started(tmp_path, 2, rate=0) as relay:
        client, _ = await relay.stream()
        relay.configure(rate=0.001)
        assert await relay.signal(signal.SIGHUP) == "reloaded"
        assert await relay.statuses("GET /b") == {404: 1, 429: 11}

        relay.path.write_text("A successor gets the last good settings, not these.")
        for pid in relay.children():
            os.kill(pid, signal.SIGKILL)
        assert [await relay.event() for _ in range(3)] == ["worker_died"] * 3
        assert await client.closed() == b""
        assert await relay.statuses("GET /b") == {429: 12}
        await relay.until_workers(2)
        assert (await relay.samples())["underseal_relay_node_requests_total", "a", "cut"] == 1
        counts = {"unknown_node": 1, "rate_limited": 23, "cut": 1}
        assert await relay.metrics() == {**counts, "workers": 2, "worker_restarts_total": 2}

        # The pipes close only when every child has left too.
        relay.process.kill()
        assert await relay.process.communicate() == (b"", b"")
        with pytest.raises(ConnectionRefusedError):
            await connect(relay.url)


def test_a_second_relay_cannot_join_the_port():
    with sockets.bind("127.0.0.1:0", reuse_port=True) as first:
        second = config.RelayConfig(1, {"a": "https://a"}, sockets.address_of(first), workers=2)
        with pytest.raises(ConfigError, match="already in use"):
            workers.Supervisor(config.resolve(second), None)
