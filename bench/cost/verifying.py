"""Verifying a node from the client, and a backend from the gateway."""

import time
from asyncio import Runner
from collections.abc import Callable, Coroutine, Iterator
from contextlib import aclosing, closing
from functools import partial
from typing import Any

import dcap_qvl
import uvloop

import underseal
from cost import model
from cost.measure import Row, own_cpu, require
from cost.rig import Rig, service_file
from underseal._io.blocking import complete
from underseal_core.attestation.types import TdxQuote
from underseal_core.protocol.gateway_config import GatewayConfig, HardwareConfig, LogConfig
from underseal_gateway.backends.routing import Backends
from underseal_gateway.evidence.attester import Platform
from underseal_net.remote.secretvm import Origin, tls_context
from underseal_net.remote.vendors import Vendors, VendorUrls
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_sandbox import prepare
from underseal_sandbox.cli.tcp_recorder import TcpRecorder


def node(rig: Rig) -> Iterator[Row]:
    """One challenge through the relay and every check, as a prompt needs. `verify` makes four."""
    plan, now, count = rig.service.plan, int(time.time()), rig.scaled(20)
    factory = prepare.factory_of(plan)
    quote = factory.staple(prepare.node_vm(plan, factory, "node-1").quote(bytes(64)), now)
    assert isinstance(quote, TdxQuote)
    collateral = dcap_qvl.QuoteCollateralV3.from_json(quote.collateral)
    alone = partial(dcap_qvl.verify_with_root_ca, quote.raw, collateral, factory.roots.intel, now)
    with underseal.Client(service_file(rig.service)) as client:
        verifier = client._sessions.current()._verifier

        def challenge() -> None:
            began = time.monotonic()
            require(complete(verifier.check("node-1", began, began + 60)).report.ok, "a node")

        ours, peer = rig.medians(partial(own_cpu, challenge, count), partial(own_cpu, alone, count))
    work = f"verifying a node (TDX, GPU, log); round trips: {_round_trips(rig)}"
    yield Row(work, ours, "`dcap_qvl` on one quote", peer, 10)


def _round_trips(rig: Rig) -> int:
    relay, tapped = rig.service.plan.url("relay"), rig.folder() / "service.toml"
    with TcpRecorder(relay) as tap:
        tapped.write_text(service_file(rig.service).read_text().replace(relay, tap.url))
        with underseal.Client(tapped) as client:
            client.manifest()
    return sum(talk.sent.count(b" HTTP/1.1\r\n") for talk in tap.conversations)


def backend(rig: Rig) -> Iterator[Row]:
    with (
        rig.new_service(remote_backend=True) as service,
        Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        plan, tls, count = service.plan, tls_context(), rig.scaled(200)
        factory, vendors = (
            prepare.factory_of(plan),
            Vendors(PoolFetcher(), VendorUrls.under(plan.url("vendors"))),
        )
        config = GatewayConfig(
            version=1,
            listen="127.0.0.1:0",
            hardware=HardwareConfig("configfs-tsm"),
            log=LogConfig(plan.url("log"), ""),
            models=(prepare.model_config(plan),),
            policy=factory.policy,
        )
        platform = Platform(prepare.node_vm(plan, factory, "node-1"), vendors, factory.roots)

        async def afresh() -> None:
            async with aclosing(PoolFetcher(tls)) as fetcher:
                origin = Origin(f"https://{plan.listen('backend-attest')}", fetcher)
                require((await origin.get("/cpu")).status == 200, "the backend gave no quote")

        def cost(check: Callable[[], Coroutine[Any, Any, object]]) -> float:
            async def repeat() -> None:
                for _ in range(count):
                    await check()

            return own_cpu(lambda: runner.run(repeat())) / count

        with closing(Backends(config, platform, None, lambda: None)) as backends:
            runner.run(backends.refresh())
            fast = partial(backends.verified, model.NAME)
            ours, peer = rig.medians(partial(cost, fast), partial(cost, afresh))
        runner.run(vendors.aclose())
    yield Row("fast verification of a backend", ours, "over a new TLS connection", peer, 1 / 5)
