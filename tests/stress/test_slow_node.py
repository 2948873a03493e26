"""One node of three is three times slower, and the fleet runs at half of what it can do."""

import asyncio
import itertools
import random
import statistics
import time

import pytest

from stress.load import ask_sdk, sdk
from stress.model import SLOWER, Prompt
from stress.watch import tell_model
from support.service import edited_service

pytestmark = pytest.mark.timeout(3600)

PACES = (1, 1, SLOWER)


def arrivals(count, slots, seconds, draw):
    """Poisson arrivals at half the fleet's capacity, for prompts of so many seconds."""
    rate = sum(slots / (seconds * pace) for pace in PACES) / 2
    return list(itertools.accumulate(draw.expovariate(rate) for _ in range(count)))


def balanced(times, slots, seconds, choose):
    """What each prompt takes behind a balancer that costs no time. `choose` is given the loads."""
    ends, taken = [[] for _ in PACES], []
    for now in times:
        node = choose([sum(end > now for end in each) for each in ends])
        free = ends[node][-slots] if len(ends[node]) >= slots else now
        ends[node].append(max(now, free) + seconds * PACES[node])
        taken.append(ends[node][-1] - now)
    return taken


def p95(taken):
    return statistics.quantiles(taken, n=20)[-1]


@pytest.mark.parametrize("min_nodes", [1, 2])
async def test_a_slow_node_delays_few_prompts(deploy, size, timed, report, min_nodes):
    slots = 4  # The default of llama.cpp.
    service = deploy(nodes=len(PACES), own_models=True, slots=slots)
    service.service = edited_service(service, min_nodes=min_nodes)
    await tell_model(service, "slow", "model-3")
    seconds, draw = size(0.5, 2), random.Random(0)
    times = arrivals(size(60, 240), slots, seconds, draw)

    async def ask(at):
        await asyncio.sleep(at)
        began = time.monotonic()
        await ask_sdk(client, Prompt(pieces=1, gap=seconds))
        return time.monotonic() - began

    def least_loaded(loads):
        return draw.choice([node for node, load in enumerate(loads) if load == min(loads)])

    async with sdk(service) as client:
        await client.verify()
        taken = await asyncio.gather(*map(ask, times))

    least = p95(balanced(times, slots, seconds, least_loaded))
    blind = p95(balanced(times, slots, seconds, lambda loads: draw.randrange(len(loads))))
    report(
        f"{len(taken)} whole; 95th percentile {p95(taken):.1f} s, "
        f"against {least:.1f} s for least-loaded and {blind:.1f} s for plain draws"
    )
    if timed:
        assert p95(taken) <= 1.5 * least < blind
