"""One parser under atheris: `python -m fuzz.engine TARGET.PARSER [options] CORPUS|INPUT`."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import atheris

from fuzz import mutate

INPUT_SECONDS = 10
# Not the simulator, which only makes inputs. The last two are parsers in Python beneath ours.
_WATCHED = [
    "underseal",
    "underseal_core",
    "underseal_net",
    "underseal_gateway",
    "underseal_publisher",
    "underseal_relay",
    "tomllib",
    "yaml",
]


def stop_after(seconds):
    """libFuzzer's own limit goes by the wall clock, so a busy machine would fuzz less."""
    end = time.process_time() + seconds
    while time.process_time() < end:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGUSR1)  # libFuzzer then ends as it does when its time is up.


def timed(run, parser):
    """Fails an input that takes too much CPU time, since libFuzzer's limit is by the wall clock."""

    def too_slow(*_):
        raise AssertionError(f"one input took {INPUT_SECONDS} s")

    def once(data):
        signal.setitimer(signal.ITIMER_VIRTUAL, INPUT_SECONDS)
        run(parser, data)

    signal.signal(signal.SIGVTALRM, too_slow)
    return once


def main(name, *options):
    with atheris.instrument_imports(include=_WATCHED, enable_loader_override=False):
        from fuzz import harness

        family, _, member = name.partition(".")
        target = harness.load(family)
        parser, make_seeds = target.parsers[member]
        seeds = list(make_seeds())
    if (corpus := Path(options[-1])).is_dir():
        for number, seed in enumerate(seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
    longest = max(8192, 2 * max(map(len, seeds)))
    atheris.Setup(
        [name, f"-max_len={longest}", *options],
        timed(harness.run, parser),
        # `Fuzz` replaces `Mutate`, so it must be looked up late.
        custom_mutator=lambda *given: mutate.mutate(*given, atheris.Mutate, target.words),
    )
    if seconds := os.environ.get("FUZZ_SECONDS"):
        threading.Thread(target=stop_after, args=[int(seconds)], daemon=True).start()
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
