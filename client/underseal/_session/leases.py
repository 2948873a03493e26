"""The conversations whose cache a node keeps, and the node of each.

A request continues a lease only if it begins with all of the lease's last request. A shared opening
is not enough: it would put an app's unrelated prompts on one node for one draw, and would let one
of its users time guesses against another's cache.
"""

import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from underseal._io.runtime import side_by_side
from underseal._session.conversation import marks
from underseal._session.relay import Relay, SealedResponse
from underseal._session.response import NodeAnswer
from underseal._session.verification import AT_ONCE
from underseal_core import bhttp, minimal
from underseal_core.errors import Error
from underseal_core.protocol import cache
from underseal_core.protocol.manifest import Model
from underseal_core.verify.node import VerifiedNode

K = TypeVar("K")
V = TypeVar("V")

MAX_LEASES = 1024
CLOSING = 3.0  # Seconds that closing spends on ending leases. Any others end when they are idle.
_LONGEST_REPLY = 1 << 16


@dataclass(eq=False)
class Lease:
    node: str | None = None  # None until a node that keeps caches has answered.
    key: bytes = b""  # The one key that its handle is sealed to.
    handle: str = field(default="", repr=False)
    used: float = 0.0  # By the wall clock, which goes on while the device sleeps.

    @property
    def live(self) -> bool:
        return abs(time.time() - self.used) < cache.IDLE


class Leases:
    """Threads share it. Nothing here is written to disk."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_mark: dict[bytes, Lease] = {}  # By the mark of its last request.
        self._given: dict[str, tuple[VerifiedNode, Lease]] = {}  # By handle.

    def turn(self, call: minimal.Call) -> "LeaseTurn | None":
        """Continues the call's lease, or begins one. A call that is no conversation has none."""
        if not (found := marks(call)):
            return None
        with self._lock:
            for mark in reversed(found):
                if (lease := self._by_mark.pop(mark, None)) and lease.live:
                    break
            else:
                mark, lease = found[-1], Lease()
            lease.used = time.time()
            _put(self._by_mark, found[-1], lease)
        return LeaseTurn(self, lease, call.path, mark)

    def count(self) -> int:
        """Returns how many live leases have a node."""
        with self._lock:
            return sum(1 for lease in self._by_mark.values() if lease.node and lease.live)

    def handle(self, lease: Lease, node: VerifiedNode) -> str:
        """Returns a lease's handle. Each key gets a new one, so no node learns another's."""
        with self._lock:
            if lease.key != node.public_key:
                lease.key, lease.handle = node.public_key, secrets.token_hex(cache.HANDLE_SIZE)
            _put(self._given, lease.handle, (node, lease))
            return lease.handle

    def branch(self, mark: bytes, node: str) -> None:
        """Lets whatever continues `mark` stay on a node, with an empty cache."""
        with self._lock:
            if mark not in self._by_mark:
                _put(self._by_mark, mark, Lease(node, used=time.time()))

    async def close(self, relay: Relay) -> None:
        """Tells the nodes to end the leases, newest first."""
        with self._lock:
            given, self._given, self._by_mark = self._given, {}, {}
        deadline = time.monotonic() + CLOSING

        async def end(handle: str) -> None:
            if time.monotonic() >= deadline:
                return
            # This key has had the handle already, so the node need not be verified again.
            node = given[handle][0]
            sealed, opener = node.seal("DELETE", cache.PATH, [(cache.FIELD, handle)], b"")
            with suppress(Error):
                reply = await relay.post(node.name, sealed, deadline, chunked=True, only=True)
                await SealedResponse(reply, opener, _LONGEST_REPLY).drain(deadline)

        live = [handle for handle in reversed(given) if given[handle][1].live]
        await side_by_side(relay.runtime, end, live, AT_ONCE)


class LeaseTurn:
    """One request's part in a lease. Unless it is the first, it goes to `node` with no draw."""

    def __init__(self, leases: Leases, lease: Lease, path: str, continued: bytes) -> None:
        self.node = lease.node
        self._leases = leases
        self._lease = lease
        self._path = path
        self._continued = continued

    def fields(self, node: VerifiedNode, model: Model) -> bhttp.Fields:
        if not cache.is_kept(model, self._path):
            return ()
        return ((cache.FIELD, self._leases.handle(self._lease, node)),)

    def answered(self, answer: NodeAnswer) -> None:
        """Moves the lease to the node whose answer has begun."""
        answer.cache = cache.is_kept(answer.model, self._path)
        if answer.status == 200:
            self._lease.node = answer.node.name if answer.cache else None

    def end(self, *, whole: bool) -> None:
        self._lease.used = time.time()
        # A user who rewords a failed turn must not earn the relay that failed it a new draw.
        if not whole and self.node and self._lease.node:
            self._leases.branch(self._continued, self._lease.node)


def _put(table: dict[K, V], key: K, value: V) -> None:
    """Adds an entry as the newest, and forgets the oldest if there are then too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > MAX_LEASES:
        del table[next(iter(table))]
