"""The relay's counters. Their labels are fixed, but for the names of the nodes."""

import mmap
from collections.abc import Iterator
from enum import IntEnum, auto

from underseal_net.server.metrics import metric
from underseal_relay.config import MAX_NAMES, Settings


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
_AT_A_NODE = [ending for ending in Ending if ending <= Ending.CLIENT_LEFT]

# The other cells of a block.
IN_FLIGHT, SERVING, RESTARTS, RELOAD_FAILED, _CELLS = range(len(Ending), len(Ending) + 5)


class Metrics:
    """Keeps a row of counts for each worker, in anonymous memory that forked processes share.

    A row has a block of cells for the relay itself, and then one for each node. A cell has one
    writer at a time, and a row outlives its worker, so no count is ever lost.
    """

    def __init__(self, settings: Settings, workers: int) -> None:
        size = 8 * _CELLS * (1 + MAX_NAMES)  # Only the pages in use take memory.
        self.rows = [memoryview(mmap.mmap(-1, size)).cast("q") for _ in range(workers)]
        self._blocks: dict[str, int] = {}
        self.configure(settings)

    def has_room_for(self, settings: Settings) -> bool:
        return len(self._blocks.keys() | settings.config.nodes) <= MAX_NAMES

    def configure(self, settings: Settings) -> None:
        """Gives new nodes their blocks. Each process does so in the same order, so all agree.

        A dropped node keeps its block, in which its last requests are still counted.
        """
        self.settings = settings
        for name in settings.config.nodes:
            self._blocks.setdefault(name, _CELLS * (1 + len(self._blocks)))

    def of_node(self, worker: int, name: str) -> "memoryview[int]":
        start = self._blocks[name]
        return self.rows[worker][start : start + _CELLS]

    def worker_died(self, worker: int) -> None:
        for name in self._blocks:
            counts = self.of_node(worker, name)
            counts[Ending.CUT] += counts[IN_FLIGHT]
            counts[IN_FLIGHT] = 0
        self.rows[worker][SERVING] = 0
        self.rows[worker][RESTARTS] += 1

    def healthy(self) -> bool:
        return self._total(SERVING) > 0

    def collect(self) -> Iterator[str]:
        settings, nodes = self.settings, self.settings.config.nodes
        yield metric(
            "underseal_relay_requests_total",
            "Requests, by how they ended.",
            {ending.code: self._total(ending) for ending in Ending},
            "outcome",
        )
        yield metric(
            "underseal_relay_node_requests_total",
            "Requests for each node, by how they ended.",
            {(name, end.code): self._at(name, end) for name in nodes for end in _AT_A_NODE},
            "node",
            "outcome",
        )
        yield metric(
            "underseal_relay_node_requests_in_flight",
            "Requests being relayed to each node.",
            {name: self._at(name, IN_FLIGHT) for name in nodes},
            "node",
        )
        yield metric(
            "underseal_relay_certificate_expiry_timestamp_seconds",
            "When the first certificate in each file expires.",
            {
                key: min(each.expires for each in held)
                for key, held in settings.certificates.items()
            },
            "file",
        )
        for name, meaning, value in (
            ("nodes", "Nodes in the configuration.", len(nodes)),
            ("requests_in_flight", "Requests being relayed.", self._total(IN_FLIGHT)),
            ("workers", "Workers that take new requests.", self._total(SERVING)),
            ("worker_restarts_total", "Workers that were replaced.", self._total(RESTARTS)),
            ("reload_failed", "1 if the last reload failed.", self._total(RELOAD_FAILED)),
        ):
            yield metric(f"underseal_relay_{name}", meaning, value)

    def _at(self, name: str, cell: int) -> int:
        return sum(row[self._blocks[name] + cell] for row in self.rows)

    def _total(self, cell: int) -> int:
        end = _CELLS * (1 + len(self._blocks))
        return sum(sum(row[cell:end:_CELLS]) for row in self.rows)
