"""The gateway, the relay and the local proxy under load."""

import os
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

from cost.load import Cost, Server
from cost.measure import Row, Sample
from cost.model import MIB, Job
from cost.rig import BUILDS, Rig, gateway_of, running_as
from underseal_core.cover import Mode
from underseal_core.ohttp import hpke, media

CONNECTIONS = 32
SMALL = Job()
LARGE = {"1 MiB request": Job(up=MIB), "1 MiB answer": Job(down=MIB)}

# Two workers, the load and the model each need a core, and more to spare.
_CORES_TO_SCALE = 8


def sealed(server: Server, job: Job, count: int, connections: int, **how: Any) -> Sample:
    return lambda: server.serve(server.sealed(job, count, **how), connections).cpu


def plain(server: Server, job: Job, count: int, connections: int, *content_type: str) -> Sample:
    return lambda: server.serve(server.plain(job, count, *content_type), connections).cpu


def gateways(rig: Rig) -> list[Server]:
    """One for each of `BUILDS`."""
    return [gateway_of(rig.services[build]) for build in BUILDS]


def gateway_streams(rig: Rig) -> Iterator[Row]:
    (interpreted, compiled), streams = gateways(rig), rig.scaled(200)
    sealed(rig.ohttp_ts, Job(events=rig.scaled(100)), streams, streams)()  # For Node's compiler.
    job = Job(events=rig.scaled(500))

    def replies(server: Server, mode: Mode | None = None) -> Cost:
        return server.serve(server.sealed(job, streams, mode=mode), streams)

    samples = {
        ("plain", "with cover"): partial(replies, interpreted, Mode.STREAM),
        ("compiled", "with cover"): partial(replies, compiled, Mode.STREAM),
        ("compiled", "no cover"): partial(replies, compiled),
    }
    rounds = rig.rounds(*samples.values(), partial(replies, rig.ohttp_ts), count=2, warm=False)
    *ours, peer = map(_median, rounds)
    for (build, name), cost in zip(samples, ours, strict=True):
        # Late streams merge events and take more ticks, so the rows show how long they lasted.
        work = f"gateway ({build}), a reply of 500 events, {name} ({cost.wall * streams:.1f} s)"
        yield Row(work, cost.cpu, f"ohttp-ts ({peer.wall * streams:.1f} s)", peer.cpu, 0.2)


def _median(rounds: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*rounds, strict=True)))


def gateway_small(rig: Rig) -> Iterator[Row]:
    count, default = rig.scaled(2000), {"kem": hpke.XWING, "mode": Mode.HOLD}
    nginx, peer, *ours = rig.medians(
        plain(rig.nginx("/proxy"), SMALL, 2 * count, CONNECTIONS),
        sealed(rig.ohttp_ts, SMALL, count // 2, CONNECTIONS),
        *(sealed(each, SMALL, count, CONNECTIONS) for each in gateways(rig)),
        *(sealed(each, SMALL, count // 2, CONNECTIONS, **default) for each in gateways(rig)),
    )
    for build, bare, held, target in zip(BUILDS, ours[:2], ours[2:], (12, 9), strict=True):
        work = f"gateway ({build}), 1 KiB each way"
        yield Row(f"{work}, X25519", bare, "nginx proxy", nginx, target)
        yield Row(f"{work}, X-Wing with cover", held, "ohttp-ts, X25519", peer)


def gateway_large(rig: Rig) -> Iterator[Row]:
    for name, job in LARGE.items():
        servers = *gateways(rig), rig.ohttp_ts
        *ours, peer = rig.medians(*(sealed(each, job, rig.scaled(48), 8) for each in servers))
        for build, cost in zip(BUILDS, ours, strict=True):
            yield Row(f"gateway ({build}), {name}", cost, "ohttp-ts", peer, 1 / 2)


def relay(rig: Rig) -> Iterator[Row]:
    relays, count = [rig.relay(), rig.nginx("/relay")], rig.scaled(4000)
    with running_as("compiled"):
        relays.insert(1, rig.relay())

    def costs(job: Job, count: int, connections: int, rounds: int = 5) -> list[float]:
        kind = media.CHUNKED_REQUEST if job.events else media.REQUEST
        samples = (plain(server, job, count, connections, kind) for server in relays)
        return rig.medians(*samples, count=rounds, warm=not job.events)

    *ours, nginx = costs(SMALL, count, CONNECTIONS)
    for build, cost, most in zip(BUILDS, ours, (4, 3), strict=True):
        yield Row(f"relay ({build}), 1 KiB each way", cost, "nginx relay", nginx, most)
    del relays[0]  # The other rows are the kernel's work for the most part.
    events, streams = rig.scaled(100), rig.scaled(200)
    cost, nginx = costs(Job(events=events), streams, streams, rounds=3)
    yield Row("relay (compiled), a chunk", cost / events, "nginx relay", nginx / events, 2.5)
    for name, job in LARGE.items():
        cost, nginx = costs(job, rig.scaled(64), 8)
        yield Row(f"relay (compiled), {name}", cost, "nginx relay", nginx)

    with running_as("compiled"):
        pair = rig.relay(workers=2)
    requests = relays[0].plain(SMALL, count, media.REQUEST)
    samples = (partial(s.serve, requests, CONNECTIONS) for s in (pair, relays[0]))
    two, one = map(_median, rig.rounds(*samples, count=5))
    yield Row("relay with two workers, 1 KiB each way", two.cpu, "one worker", one.cpu)
    target = 1.8 if (os.cpu_count() or 1) >= _CORES_TO_SCALE else None
    work = "relay with two workers, requests"
    yield Row(work, 1 / two.wall, "one worker", 1 / one.wall, at_least=target, unit="a second")


def proxy(rig: Rig) -> Iterator[Row]:
    """No peer seals for an app, so a proxy that does nothing gives the scale."""
    proxies = rig.proxy(), rig.nginx("/proxy")
    for name, job, count in [
        ("1 KiB each way", SMALL, 200),
        *((name, job, 8) for name, job in LARGE.items()),
        ("a reply of 100 events", Job(events=rig.scaled(100)), 4),
    ]:
        samples = (plain(server, job, rig.scaled(count), 4) for server in proxies)
        ours, nginx = rig.medians(*samples, count=3, warm=not job.events)
        yield Row(f"`underseal proxy`, {name}", ours, "nginx proxy", nginx)
