"""What each incident in a prompt's journey does to the standing of its node.

A relay that lets challenges pass but fails prompts could steer an app that retries. So whatever
the relay may have caused keeps the machine from counting towards `min_nodes` for a while.
"""

import time
from enum import Enum, auto
from typing import NamedTuple

from underseal._session.relay import KeyRejected, NodeDown
from underseal._session.verification import LONG_AGO, NodeCache
from underseal_core import cover
from underseal_core.errors import Error, RelayError
from underseal_core.verify.node import VerifiedNode

# For this long a failed challenge puts a node last, and a suspended machine does not count.
BACK_OFF = 10.0
STALLED = 1.0  # Seconds.

# However slow its model, a live gateway sends a frame at each tick. Half of that pace will do.
_SECONDS_PER_BYTE = 2 * cover.TICK / cover.FRAME
_UPLINK = 64 << 10  # Bytes a second. Sending the prompt at this pace is nobody's fault.


class Incident(Enum):
    NOT_RUN = auto()  # The node is down or lacks the key, so the prompt may be sent again.
    RESEND_FAILED = auto()
    RATE_LIMITED = auto()
    REFUSED = auto()  # A relay can provoke that, by padding, slowing or copying the request.
    CUT = auto()
    STALLED = auto()  # An app that gives up on a prompt is steered like one that is refused.

    @staticmethod
    def of(error: BaseException) -> "Incident":
        if isinstance(error, KeyRejected | NodeDown):
            return Incident.NOT_RUN
        if isinstance(error, RelayError) and error.status == 429:
            return Incident.RATE_LIMITED
        return Incident.CUT if isinstance(error, Error) else Incident.STALLED


class _Effect(NamedTuple):
    reverify: bool  # Challenge the node again before its next prompt.
    suspend: bool  # Stop counting its machine.


_EFFECTS = {
    Incident.NOT_RUN: _Effect(reverify=True, suspend=False),
    Incident.RESEND_FAILED: _Effect(reverify=False, suspend=True),
    Incident.RATE_LIMITED: _Effect(reverify=False, suspend=True),
    Incident.REFUSED: _Effect(reverify=False, suspend=True),
    Incident.CUT: _Effect(reverify=True, suspend=True),
    Incident.STALLED: _Effect(reverify=True, suspend=True),
}


class Standing:
    def __init__(self, nodes: NodeCache) -> None:
        self._nodes = nodes
        self._suspended: dict[str, float] = {}

    def record(self, node: VerifiedNode, incident: Incident) -> None:
        effect = _EFFECTS[incident]
        if effect.suspend and self._nodes.service.min_nodes > 1:
            self._suspended[node.hardware_id] = time.monotonic()
        if effect.reverify:
            self._nodes.forget(node)

    def suspended(self, node: VerifiedNode) -> bool:
        return time.monotonic() < self._suspended.get(node.hardware_id, LONG_AGO) + BACK_OFF

    def failed_lately(self, name: str) -> bool:
        return time.monotonic() < self._nodes.failed_at(name) + BACK_OFF


class Lag:
    """Measures the waiting that no frames account for, to tell a slow model from a slow relay."""

    def __init__(self, sent: int) -> None:
        self._settled = -sent / _UPLINK
        self._since: float | None = None

    @property
    def waiting(self) -> bool:
        return self._since is not None

    @property
    def stalled(self) -> bool:
        return self._seconds() > STALLED

    def wait(self) -> None:
        self._since = time.monotonic()

    def got(self, size: int) -> None:
        """Ends a wait. A burst pays for the wait before it, but buys no silence after it."""
        self._settled, self._since = max(self._seconds() - size * _SECONDS_PER_BYTE, 0), None

    def _seconds(self) -> float:
        return self._settled + (0 if self._since is None else time.monotonic() - self._since)
