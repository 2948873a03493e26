"""CPU time and memory of processes, and the rows in which they are shown."""

import ctypes
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

HEADING = (
    "| `ONLY=` | work | Underseal | compared with | ratio | target |\n"
    "| --- | --- | ---: | --- | ---: | --- |"
)

Sample = Callable[[], float]  # Does one round of work, checks it, and gives its figure.

_LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    peer: str
    theirs: float
    at_most: float | None = None
    at_least: float | None = None
    unit: Literal["s", "KB", "MiB", "tokens", "a second"] = "s"

    def markdown(self, name: str) -> str:
        ratio, target = self.ours / self.theirs, ""
        if self.at_most is not None:
            target = f"≤ {self.at_most:.3g}, {_verdict(ratio <= self.at_most)}"
        if self.at_least is not None:
            target = f"≥ {self.at_least:.3g}, {_verdict(ratio >= self.at_least)}"
        peer = f"{self.peer}: {self._show(self.theirs)}"
        cells = name, self.work, self._show(self.ours), peer, _digits(ratio), target
        return f"| {' | '.join(cells)} |"

    def _show(self, value: float) -> str:
        if self.unit != "s":
            return f"{_digits(value)} {self.unit}"
        return f"{_digits(value * 1e6)} µs" if value < 1e-3 else f"{_digits(value * 1e3)} ms"


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _digits(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def cpu(pid: int) -> float:
    """User plus system seconds of a process, with its threads and its living children."""
    clock = ctypes.c_int()
    if _LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return time.clock_gettime(clock.value) + sum(cpu(int(child)) for child in children)


def memory(pid: int, field: Literal["VmRSS", "VmHWM"]) -> float:
    """Resident MiB, now or at their peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def own_cpu(work: Callable[[], object], count: int = 1) -> float:
    """This process's CPU time for one call, out of `count`."""
    began = time.process_time()
    for _ in range(count):
        work()
    return (time.process_time() - began) / count


def require(condition: object, failure: str) -> None:
    """A wrong answer is often a cheap one, so it must end the run."""
    if not condition:
        raise RuntimeError(failure)
