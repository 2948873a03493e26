"""Can a relay tell a stream's topic? Fails if it can with cover, or cannot without."""

import argparse
import os
import sys

import numpy as np
import uvloop

from . import classify, record, replay
from .classify import Estimate
from .prompts import PROMPTS

CLIENTS = {"without cover": replay.standard_client, "with cover": replay.our_client}
TIMES = 7  # How often each answer is played.
MAX_LANES = 64  # The model and all the clients share one process.
EVENTS_A_SECOND = 2400  # In all lanes together: more would measure the machine.
CLEARLY = 0.05  # At the lowest rate. A fast model's events are gathered even without cover.


def main():
    parser = argparse.ArgumentParser(prog="traffic", description=__doc__)
    parser.add_argument("rates", nargs="*", type=int, default=[20, 200], help="tokens a second")
    rates, answers = parser.parse_args().rates, record.answers(PROMPTS)
    tokens = [len(answer.events) for answer in answers]
    print(f"{len(answers)} answers of {min(tokens)} to {max(tokens)} events", end=", ")
    print(f"{np.mean(tokens):.0f} on average; chance is {classify.CHANCE:.0%}")
    failures = []
    with replay.service(MAX_LANES) as sandbox:
        for rate in rates:
            failures += measure(sandbox, answers, rate, CLEARLY if rate == min(rates) else 0)
    sys.exit("\n".join(failures) or None)


def measure(sandbox, answers, rate, least):
    """Yields each failure. Without cover the attack must gain more than `least`."""
    lanes, gains = min(MAX_LANES, max(EVENTS_A_SECOND // rate, 1)), {}
    for name, client in CLIENTS.items():
        print(f"\n{rate} tokens a second, {name}, {lanes} streams at once", flush=True)
        playing = replay.replay(sandbox, answers, client, rate=rate, lanes=lanes, times=TIMES)
        streams = uvloop.run(playing)
        describe(streams)
        traces = [stream.trace for stream in streams]
        attack, baseline = classify.attack(traces), classify.baseline(traces)
        gains[name] = Estimate.of(attack - baseline)
        print(f"  sizes and gaps     {Estimate.of(attack)} %")
        print(f"  duration and size  {Estimate.of(baseline)} %")
        print(f"  difference         {gains[name]} points", flush=True)
    if gains["without cover"].low <= least:
        yield f"error: at {rate} tokens a second the attack is too weak to show anything"
    if gains["with cover"].low > 0:
        yield f"error: at {rate} tokens a second cover leaks more than duration and size"


def describe(streams):
    size = np.mean([sum(stream.trace.writes) for stream in streams])
    duration = np.mean([stream.trace.times[-1] for stream in streams])
    delays = 1000 * np.concatenate([stream.delays for stream in streams])
    median, high, most = np.quantile(delays, (0.5, 0.99, 1))
    print(f"  load average       {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    stepped = sum(len(set(stream.trace.chunks)) > 1 for stream in streams)
    print(f"  traces             {len(streams):,}, of which {stepped:,} have unequal chunks")
    print(f"  mean answer        {size:,.0f} sealed bytes in {duration:.2f} s")
    print(f"  model to app       median {median:.1f} ms, 99% {high:.1f}, most {most:.1f}", end="; ")
    print(f"{np.mean(delays > 50):.2%} over 50")


if __name__ == "__main__":
    main()
