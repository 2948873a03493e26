"""Runs the benchmarks, and prints the tables of docs/performance.md."""

import argparse
import compileall
import os
import platform
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from cost import (
    cache,
    clients,
    commands,
    deployed,
    growth,
    links,
    scale,
    servers,
    stall,
    tokens,
    typescript,
    verifying,
)
from cost.measure import HEADING
from cost.rig import Rig
from support.data import ROOT
from underseal_net.process.lifetime import raise_file_limit

GROUPS = {
    "gateway-streams": servers.gateway_streams,
    "gateway-small": servers.gateway_small,
    "gateway-large": servers.gateway_large,
    "gateway-stall": stall.stall,
    "relay": servers.relay,
    "seal": clients.seal,
    "sdk": clients.sdk,
    "links": links.links,
    "deployed": deployed.deployed,
    "verify-node": verifying.node,
    "verify-backend": verifying.backend,
    "model": clients.real_model,
    "cache": cache.conversation,
    "start": commands.start,
    "commands": commands.commands,
    "proxy": servers.proxy,
    "tokens": tokens.tokens,
    "growth": growth.growth,
    "scale-fleet": scale.fleet,
    "scale-log": scale.log,
    "scale-wallet": scale.wallet,
    "typescript-size": typescript.size,
    "typescript-first": typescript.first,
    "typescript-stream": typescript.stream,
}


def hardware() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} cores, "
        f"load {os.getloadavg()[0]:.1f} at the start; Python {platform.python_version()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="cost", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"starts of names among: {', '.join(GROUPS)}")
    parser.add_argument("--quick", action="store_true", help="check that each row runs")
    arguments = parser.parse_args()
    for start in arguments.only:
        if not any(name.startswith(start) for name in GROUPS):
            parser.error(f"no row is named {start}; there are {', '.join(GROUPS)}")

    # An installed package has its bytecode; a checkout may not.
    for package in ROOT.glob("*/underseal*/"):
        compileall.compile_dir(package, quiet=1)
    raise_file_limit()
    took = []
    print("A quick run: its figures mean nothing." if arguments.quick else hardware())
    print(f"\n{HEADING}", flush=True)
    with tempfile.TemporaryDirectory(prefix="underseal-bench-") as folder, ExitStack() as stack:
        os.environ["UNDERSEAL_STATE_DIR"] = f"{folder}/state"
        rig = Rig(stack, Path(folder), arguments.quick)
        for name, group in GROUPS.items():
            if name.startswith(tuple(arguments.only) or ""):
                began = time.monotonic()
                for row in group(rig):
                    print(row.markdown(name), flush=True)
                took.append(f"{name} {time.monotonic() - began:.0f}")
    print(f"\nSeconds: {', '.join(took)}", file=sys.stderr)


main()
