"""A remote backend, its vendors and a gateway's view of them, all on loopback sockets."""

import asyncio
import html
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache

import pytest
from aiohttp import web

from underseal_core.errors import Refusal
from underseal_core.protocol.gateway_config import (
    GatewayConfig,
    HardwareConfig,
    LogConfig,
    ModelConfig,
)
from underseal_core.protocol.manifest import Backend
from underseal_core.schema import digest
from underseal_gateway.backends.routing import Backends
from underseal_gateway.evidence.attester import Platform
from underseal_net import server
from underseal_net.remote.vendors import Vendors, VendorUrls
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_sandbox.hardware import Factory, Vm, vendors
from underseal_sandbox.parties.secretvm import SimulatedSecretVm
from underseal_sandbox.ports import reserved

ANY_PORT = "127.0.0.1:0"
COMPOSE = b"services:\r\n  model: {command: \"a <pre> & 'b' &amp;\"}"
WEIGHTS = "ab" * 32
PATH = "/v1/chat/completions"

factory = cache(Factory.generate)


def machine(platform="tdx", compose=COMPOSE, **options):
    return Vm(factory(), platform, "backend", compose, **options)


def expected(platform="tdx", **options):
    images = (Factory.image(platform), Factory.image(platform, dev=True))
    return Backend(digest(COMPOSE), images, **options)


def config(*models):
    log = LogConfig("https://log.invalid", "unused")
    return GatewayConfig(1, ANY_PORT, HardwareConfig("tdx-guest"), log, models, factory().policy)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def settle():
    """Turns the loop often enough for both ends of a cut loopback connection to know of it."""
    for _ in range(30):
        await asyncio.sleep(0.001)


async def refused(awaitable, failure):
    with pytest.raises(Refusal) as caught:
        await awaitable
    refusal = caught.value
    assert (refusal.status, refusal.code) == (503, "backend_unverified")
    assert refusal.message == failure.value


def _page(compose: bytes) -> bytes:
    """Wraps a compose file in the page that older attest servers give."""
    text = html.escape(compose.decode(), quote=False).replace("'", "&#39;").replace('"', "&#34;")
    page = f"<!DOCTYPE html><html><body><pre>{text}&#8203;</pre><script></script></body></html>"
    return page.encode()


class WatchedVm(SimulatedSecretVm):
    """Counts what it is asked, and can hold an answer back or fail."""

    def __init__(self, *arguments, html_compose=False, **options):
        self._html_compose = html_compose
        super().__init__(*arguments, **options)
        self.asked = Counter()
        self.peers = set()
        self.gates = {}  # By path, an event that answers wait for.
        self.statuses = {}

    def reboot(self, *arguments, **options):
        super().reboot(*arguments, **options)
        if self._html_compose:
            self.documents["/docker-compose"] = _page(self.vm.compose)

    async def attest(self, request):
        self.asked[request.path] += 1
        self.peers.add(request.transport.get_extra_info("peername"))
        response = await super().attest(request)
        if gate := self.gates.get(request.path):
            await gate.wait()
        status = self.statuses.get(request.path)
        return web.Response(status=status) if status else response

    async def forward(self, request):
        return await super().forward(
            request.clone(headers={**request.headers, "x-boot": digest(self.quote)})
        )


class Interceptor:
    """Serves another VM's documents under a TLS key of its own, and keeps every byte it gets."""

    def __init__(self, victim):
        self.victim = victim
        self.tls = SimulatedSecretVm(machine(), factory(), model_url=None).tls
        self.seen = bytearray()

    async def serve(self, reader, writer):
        try:
            while request := await reader.read(1 << 16):
                self.seen += request
                body = self.victim.documents.get(request.split()[1].decode(), b"{}")
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        except OSError:
            pass
        finally:
            writer.transport.abort()


class Wire:
    """A port in front of another, which can be turned to an interceptor."""

    def __init__(self, target):
        self.target = target
        self._writers = set()

    @asynccontextmanager
    async def running(self):
        listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = listener.sockets[0].getsockname()[1]
        try:
            yield self
        finally:
            listener.close()
            self.turn(None)

    def turn(self, target):
        self.target = target
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        if self.target is None:
            writer.transport.abort()
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
        self._writers.add(far_writer)
        await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader, writer):
        try:
            while (data := await reader.read(1 << 16)) and not writer.is_closing():
                writer.write(data)
        except OSError:
            pass
        finally:
            writer.close()


class Rig:
    def __init__(self, stack):
        self.stack = stack
        self.skew = 0
        self.changes = 0
        self.vendor_calls = Counter()
        self.vendor_down = ()  # Path prefixes.
        self.gates = {}  # By path, an event that a vendor or the model server waits for.
        self.held = False
        self.listed = {"m": WEIGHTS}
        self.listing_status = 200
        self.requests = []  # (path, authorization) of everything that reached the model server.
        self.prompts = []  # (body, the digest of the boot that got it)

    def clock(self):
        return time.time() + self.skew

    async def boot(self, vm=None, **options):
        enter = self.stack.enter_async_context
        self._vendors = vendors.handler(factory(), self.clock)
        self.vendor = await enter(server.serve(self._vendor, ANY_PORT, drain_time=0))
        self.model = await enter(server.serve(self._model, ANY_PORT, drain_time=0))
        self.vm = WatchedVm(vm or machine(), factory(), model_url=self.model.url, **options)
        await enter(self.vm.running(ANY_PORT, ANY_PORT))
        return self.vm

    def remote(self, name="m", **options):
        defaults = {
            "api_url": self.vm.api_url,
            "weights_sha256": WEIGHTS,
            "server": "vllm",
            "tags": ("other", "TeE"),
            "backend": expected(self.vm.vm.platform),
            "attest_port": self.vm.attest_port,
        }
        return ModelConfig(name, **defaults | options)

    def gateway(self, *models, api_key=None, ports=(), **options):
        source = Vendors(PoolFetcher(), VendorUrls.under(self.vendor.url), clock=self.clock)
        self.stack.push_async_callback(source.aclose)
        self.backends = Backends(
            config(*models or [self.remote()]),
            Platform(machine(), source, factory().roots),
            api_key,
            self._changed,
            ports=ports,
            clock=self.clock,
            **options,
        )
        self.stack.callback(self.backends.close)
        return self.backends

    async def start(self, *models, **options):
        if not hasattr(self, "vm"):
            await self.boot()
        await self.gateway(*models, **options).refresh()
        return self.backends

    def maintain(self):
        self.stack.callback(asyncio.create_task(self.backends.maintain()).cancel)

    async def ask(self, prompt=b"secret", model="m", upstream=None):
        upstream = upstream or await self.backends.verified(model)
        response = await upstream.post(PATH, [("content-type", "text/plain")], prompt)
        assert await response.read_all(1 << 23) == prompt
        return digest(upstream.server.quote) if hasattr(upstream, "server") else None

    async def wire(self, port):
        return await self.stack.enter_async_context(Wire(port).running())

    async def interceptor(self, victim=None):
        interceptor = Interceptor(victim or self.vm)
        listener = await asyncio.start_server(
            interceptor.serve, "127.0.0.1", 0, ssl=interceptor.tls
        )
        self.stack.callback(listener.close)
        interceptor.port = listener.sockets[0].getsockname()[1]
        return interceptor

    def dead_port(self):
        return self.stack.enter_context(reserved())

    def _changed(self):
        self.changes += 1

    async def _gate(self, request):
        if gate := self.gates.get(request.path):
            self.held = True
            await gate.wait()

    async def _vendor(self, request):
        self.vendor_calls[request.path] += 1
        await self._gate(request)
        if request.path.startswith(self.vendor_down):
            return web.Response(status=403)
        return await self._vendors(request)

    async def _model(self, request):
        self.requests.append((request.path, request.headers.get("authorization")))
        await self._gate(request)
        if request.path == "/v1/models":
            data = [{"id": name, "object": "model"} for name in self.listed]
            return web.json_response({"object": "list", "data": data}, status=self.listing_status)
        if request.path == "/api/tags":
            tags = [{"name": n, "model": n, "digest": d, "size": 1} for n, d in self.listed.items()]
            return web.json_response({"models": tags})
        body = await request.content.read()
        self.prompts.append((body, request.headers.get("x-boot")))
        return web.Response(body=body)


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack:
        yield Rig(stack)
