"""Ten times the input may cost ten times the CPU and the memory, and no more."""

from collections.abc import Callable, Iterator

from cost.load import Server
from cost.measure import Row, Sample, memory
from cost.model import MIB, Job
from cost.rig import Rig, gateway_of
from cost.servers import SMALL, plain, sealed
from underseal_core.cover import Mode
from underseal_core.ohttp import media

_LINEAR = 10

Load = Callable[[Server, Job, int], Sample]  # So many requests, all at once.


def growth(rig: Rig) -> Iterator[Row]:
    def gateway() -> Server:
        rig.service.kill("node-1")
        rig.service.start("node-1")
        return gateway_of(rig.service)

    def covered(server: Server, job: Job, count: int) -> Sample:
        return sealed(server, job, count, count, mode=Mode.STREAM if job.events else Mode.HOLD)

    def relayed(server: Server, job: Job, count: int) -> Sample:
        return plain(server, job, count, count, media.CHUNKED_REQUEST)

    def proxied(server: Server, job: Job, count: int) -> Sample:
        return plain(server, job, count, count)

    size, streams = rig.scaled(3 * MIB), rig.scaled(100)
    stream = Job(events=rig.scaled(20), rate=20)
    inputs = [
        ("30 MiB request", "3 MiB", (Job(up=size), 1), (Job(up=10 * size), 1)),
        ("30 MiB answer", "3 MiB", (Job(down=size), 1), (Job(down=10 * size), 1)),
        ("1,000 streams", "100 streams", (stream, streams), (stream, 10 * streams)),
    ]
    parts: list[tuple[str, Callable[[], Server], Load, int]] = [
        ("gateway", gateway, covered, 3),
        ("relay", rig.relay, relayed, 3),
        ("`underseal proxy`", rig.proxy, proxied, 2),  # It serves one user.
    ]
    for part, start, load, kinds in parts:
        for large_name, small_name, small, large in inputs[:kinds]:
            # A peak cannot be reset, so each input gets a new process.
            server = start()
            load(server, SMALL, 1)()
            idle = memory(server.pid, "VmRSS")
            small_peak, large_peak = (
                _peak(server, load(server, *given), idle) for given in (small, large)
            )
            samples = load(server, *small), load(server, *large)
            small_cpu, large_cpu = rig.medians(*samples, count=3, warm=False)
            work = f"{part}, {large_name}"
            yield Row(work, large_cpu * large[1], small_name, small_cpu * small[1], _LINEAR)
            yield Row(f"{work}: memory", large_peak, small_name, small_peak, _LINEAR, unit="MiB")
            if load is proxied and large[0].up > SMALL.up:
                yield Row(f"{work}: memory", large_peak, "its budget", 100, 1, unit="MiB")


def _peak(server: Server, sample: Sample, idle: float) -> float:
    """MiB above the idle process. Less than one is the allocator's noise."""
    sample()
    return max(memory(server.pid, "VmHWM") - idle, 1)
