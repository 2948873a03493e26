"""Fuzzes parsers a few at a time, and prints a row for each."""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from fuzz.harness import NAMES, load

CACHE = Path(".cache/fuzz")


def fuzz(name, seconds):
    directory = CACHE / name
    (directory / "corpus").mkdir(parents=True, exist_ok=True)
    options = [
        "-rss_limit_mb=1024",
        "-timeout=3000",  # For a hang inside a library, where the engine's own limit cannot act.
        "-print_final_stats=1",
        f"-artifact_prefix={directory}/",
    ]
    log = directory / "log"
    with log.open("wb") as output:
        command = [sys.executable, "-m", "fuzz.engine", name, *options, directory / "corpus"]
        environment = {**os.environ, "FUZZ_SECONDS": str(seconds)}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    cpu = usage.ru_utime + usage.ru_stime
    runs = re.search(rb"number_of_executed_units: (\d+)", log.read_bytes())
    result = f"FAILED, see {log}" if status else "clean"
    count = int(runs[1]) if runs else 0
    print(f"| `{name}` | {cpu:.0f} | {count:,} | {result} |", flush=True)
    return not status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, required=True)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("targets", nargs="*", default=NAMES)
    options = parser.parse_args()
    named = {name: [f"{name}.{each}" for each in load(name).parsers] for name in NAMES}
    named |= {each: [each] for family in named.values() for each in family}
    if unknown := set(options.targets) - set(named):
        parser.error(f"no target {', '.join(unknown)}; there are {', '.join(named)}")
    chosen = dict.fromkeys(each for name in options.targets for each in named[name])
    print("| Parser | CPU (s) | Executions | Result |\n|---|--:|--:|---|", flush=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        clean = list(pool.map(partial(fuzz, seconds=options.seconds), chosen))
    sys.exit(not all(clean))


if __name__ == "__main__":
    main()
