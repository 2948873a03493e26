"""Counters with fixed labels, and the listener that serves them with the relay's health."""

import mmap
from collections.abc import Iterator
from enum import IntEnum, auto

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from underseal_core.errors import Refusal


class Ending(IntEnum):
    """Says how a request ended. Its `code` labels the counter and the relay's own refusal."""

    RELAYED = 0
    GATEWAY_REFUSED = auto()
    GATEWAY_UNREACHABLE = auto()
    BAD_GATEWAY = auto()
    CUT = auto()
    CLIENT_LEFT = auto()
    BAD_REQUEST = auto()
    UNTRUSTED_PROXY = auto()
    UNKNOWN_NODE = auto()
    BAD_METHOD = auto()
    REQUEST_TIMEOUT = auto()
    TOO_LARGE = auto()
    BAD_MEDIA_TYPE = auto()
    RATE_LIMITED = auto()
    OVERLOADED = auto()
    INTERNAL_ERROR = auto()

    @property
    def code(self) -> str:
        return self.name.lower()


ENDING_OF = {ending.code: ending for ending in Ending}

# The other cells of a worker's row.
IN_FLIGHT, SERVING, RESTARTS, RELOAD_FAILED = range(len(Ending), len(Ending) + 4)


class Metrics(Collector):
    """Keeps a row of counts for each worker, in anonymous memory that forked processes share.

    A cell has one writer at a time, and a row outlives its worker, so no count is ever lost.
    """

    def __init__(self, workers: int) -> None:
        size = 8 * (RELOAD_FAILED + 1)
        self.rows = [memoryview(mmap.mmap(-1, size)).cast("q") for _ in range(workers)]

    def worker_died(self, index: int) -> None:
        row = self.rows[index]
        row[Ending.CUT] += row[IN_FLIGHT]
        row[IN_FLIGHT] = row[SERVING] = 0
        row[RESTARTS] += 1

    def total(self, cell: int) -> int:
        return sum(row[cell] for row in self.rows)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "underseal_relay_requests", "Requests, by how they ended.", labels=["outcome"]
        )
        for ending in Ending:
            requests.add_metric([ending.code], self.total(ending))
        yield requests
        for family, name, text, cell in (
            (GaugeMetricFamily, "requests_in_flight", "Requests being relayed.", IN_FLIGHT),
            (GaugeMetricFamily, "workers", "Workers that take new requests.", SERVING),
            (CounterMetricFamily, "worker_restarts", "Workers that were replaced.", RESTARTS),
            (GaugeMetricFamily, "reload_failed", "1 if the last reload failed.", RELOAD_FAILED),
        ):
            yield family(f"underseal_relay_{name}", text, value=self.total(cell))

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if request.method not in ("GET", "HEAD") or request.path not in ("/metrics", "/healthz"):
            raise Refusal(404, "not_found", "only GET /metrics and GET /healthz are served here")
        if request.path == "/metrics":
            headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
            return web.Response(body=generate_latest(self), headers=headers)
        if not self.total(SERVING):
            raise Refusal(503, "not_serving", "no worker takes new requests")
        return web.Response(text="ok\n")
