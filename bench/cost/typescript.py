"""The TypeScript client: what a page downloads, and its CPU on Node."""

import json
import statistics
import subprocess
from collections.abc import Iterator
from typing import Any

from cost import model
from cost.measure import Row, require
from cost.rig import Rig, service_file
from support.data import ROOT

_BUDGET = "the budget"


def size(_: Rig) -> Iterator[Row]:
    sizes = {name: count / 1000 for name, count in _measure("sizes").items()}
    start = sizes["start"]
    tdx = start + sizes["tdx.worker"]
    yield Row("a page's gzipped code, before a verifier", start, _BUDGET, 100, 1, unit="KB")
    yield Row("the same, with the verifiers for TDX and GPUs", tdx, _BUDGET, 250, 1, unit="KB")


def first(rig: Rig) -> Iterator[Row]:
    def verify() -> list[float]:
        *costs, status = _measure("first", service_file(rig.service))
        require(status == 200, "the node was not verified")
        return costs

    (rounds,) = rig.rounds(verify, count=5)
    main, every = map(statistics.median, zip(*rounds, strict=True))
    yield Row("Node's first verification (TDX, GPU, log), main thread", main, _BUDGET, 0.2, 1)
    yield Row("the same, all threads", every, _BUDGET, 0.2, 1)


def stream(rig: Rig) -> Iterator[Row]:
    job = model.Job(events=rig.scaled(400))
    places = service_file(rig.service), rig.model.origin, model.PATH
    costs = []
    for rounds in _measure("stream", *places, job.body.decode(), 1 if rig.quick else 5):
        for _, status, answer in rounds:
            job.check(status, answer.encode())
        costs.append(statistics.median(cost for cost, _, _ in rounds) / job.events)
    yield Row("`createFetch`, an event at 100 a second", costs[0], "Node's `fetch`", costs[1], 2)


def _measure(*arguments: object) -> Any:
    command = ["node", ROOT / "typescript/bench/measure.js", *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
