"""One target under atheris: `python -m fuzz.engine NAME [libFuzzer's options] CORPUS|INPUT`."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import atheris

from fuzz import mutate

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
    while time.process_time() < seconds:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGUSR1)  # libFuzzer then ends as it does when its time is up.


def main(name, *options):
    with atheris.instrument_imports(include=_WATCHED, enable_loader_override=False):
        from fuzz import harness

        target = harness.load(name)
        seeds = list(target.seeds())
    if (corpus := Path(options[-1])).is_dir():
        for number, seed in enumerate(seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
    longest = max(8192, 2 * max(map(len, seeds)))
    atheris.Setup(
        [name, f"-max_len={longest}", *options],
        target.run,
        # `Fuzz` replaces `Mutate`, so it must be looked up late.
        custom_mutator=lambda *given: mutate.mutate(*given, atheris.Mutate, target.words),
    )
    if seconds := os.environ.get("FUZZ_SECONDS"):
        threading.Thread(target=stop_after, args=[int(seconds)], daemon=True).start()
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
