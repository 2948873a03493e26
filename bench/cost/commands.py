"""Whole commands, from the start of the interpreter to its exit."""

import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from cost.measure import Row, Sample, require
from cost.model import MIB
from cost.rig import BIN, Rig, service_file
from support.data import DATA
from underseal_sandbox.parties.model import NAME

UNDERSEAL = BIN / "underseal"


def command(*words: str | Path, given: bytes = b"") -> Sample:
    def children() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    def sample() -> float:
        before = children()
        done = subprocess.run(words, input=given, capture_output=True)
        require(done.returncode == 0, f"{words} failed: {done.stdout + done.stderr!r}")
        return children() - before

    return sample


def _beside_httpx(rig: Rig, rounds: int, *rows: tuple[str, Sample, float | None]) -> Iterator[Row]:
    samples = (sample for _, sample, _ in rows)
    httpx, *costs = rig.medians(
        command(sys.executable, "-c", "import httpx"), *samples, count=rounds
    )
    for (work, _, target), cost in zip(rows, costs, strict=True):
        yield Row(work, cost, "`import httpx`", httpx, target)


def start(rig: Rig) -> Iterator[Row]:
    return _beside_httpx(
        rig,
        7,
        ("`import underseal`", command(sys.executable, "-c", "import underseal"), 2),
        ("`underseal --help`", command(UNDERSEAL, "--help"), 3),
    )


def _inspect(evidence: str, at: str, **files: str) -> Sample:
    """Real evidence, as of a time when its collateral was valid."""
    folder = DATA / "attestation"
    options = (f"--{option}={folder / name}" for option, name in files.items())
    return command(UNDERSEAL, "inspect", folder / evidence, "--at", at, *options)


def commands(rig: Rig) -> Iterator[Row]:
    workload = _inspect(
        "secretvm/tdx_small_quote.hex",
        "2026-07-01T00:00:00Z",
        collateral="tdx/collateral_b0c06f_2026-06-29.json",
        compose="secretvm/tdx_small_compose.yaml",
        registry="secretvm/registry_tdx.csv",
    )
    one_gpu, eight_gpus = (
        _inspect(
            f"nvidia/nras_pass_{count}gpu_response.json",
            "2026-06-29T02:30:00Z",
            collateral="nvidia/jwks_2026-06-29.json",
        )
        for count in (1, 8)
    )
    with rig.new_service(backend=None, model=NAME) as service:  # It echoes the prompt.
        path = service_file(service)
        chat = UNDERSEAL, "chat", "--service", path
        yield from _beside_httpx(
            rig,
            3,
            ("`underseal verify`", command(UNDERSEAL, "verify", "--service", path), None),
            ("`underseal chat`, one line", command(*chat, given=b"Hello"), None),
            ("`underseal chat`, 3 MiB each way", command(*chat, given=b"so " * MIB), None),
            ("`underseal inspect`, TDX quote and workload", workload, None),
            ("`underseal inspect`, one GPU", one_gpu, None),
            ("`underseal inspect`, eight GPUs", eight_gpus, None),
        )
