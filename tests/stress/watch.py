"""What the tests can see of a running service."""

import asyncio
import json
import os
import re
from collections import Counter
from pathlib import Path

from underseal_net.upstream.pool import Pool

PATIENCE = 180  # Seconds. Whatever takes longer counts as a hang.
SERVERS = ("relay", "node-1")


def memory(service, name, figure="VmHWM"):
    """Resident MiB: at the peak, or with "VmRSS" now."""
    status = Path(f"/proc/{service.running[name].pid}/status").read_text()
    return int(re.search(rf"{figure}:\s+(\d+) kB", status)[1]) / 1024


def cpu_seconds(service, name):
    fields = Path(f"/proc/{service.running[name].pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peaks(service):
    return {name: round(memory(service, name)) for name in SERVERS}


def ran(service):
    return Counter(map(int, (service.folder / "ledger").read_bytes().split()))


def ran_twice(service):
    return [name for name, count in ran(service).items() if count > 1]


async def get(url):
    pool = Pool(url)
    pool.close()
    response = await pool.request("GET", "/" + url.split("/", 3)[3], ())
    return await response.read_all(1 << 20)


async def model_state(service):
    return json.loads(await get(service.plan.url("model") + "/state"))


async def tell_model(service, word, name="model"):
    """To "pause" its answers, "resume" them, or "release" those that have no end of their own.

    Or from now on to be "slow", or so "full" that it says 429.
    """
    await get(f"{service.plan.url(name)}/{word}")


async def relay_metric(service, name):
    text = (await get(service.plan.url("metrics") + "/metrics")).decode()
    return float(re.search(rf"(?m)^underseal_relay_{re.escape(name)} (.*)", text)[1])


async def until(condition, pause=0.05):
    """`condition` is a function, async or not."""
    async with asyncio.timeout(PATIENCE):
        while not (await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(pause)
