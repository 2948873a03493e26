"""Whether the newest manifest still lists this node's release, its machine and its backends'.

A client checks that too, but only when it challenges, which it may not do for 45 minutes.
"""

from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum

from underseal_core.attestation import quote
from underseal_core.attestation.machine import Machine
from underseal_core.errors import Refusal
from underseal_core.protocol.constants import Code
from underseal_core.protocol.evidence import BackendEvidence
from underseal_core.protocol.manifest import Manifest
from underseal_core.workload import kind_of
from underseal_net.process import events


class ListingEvent(StrEnum):
    LISTED = "listed"
    RELEASE_WITHDRAWN = "release_not_listed"
    MACHINE_WITHDRAWN = "machine_not_listed"
    BACKEND_WITHDRAWN = "backend_not_listed"


_MISSING = {
    ListingEvent.RELEASE_WITHDRAWN: "release",
    ListingEvent.MACHINE_WITHDRAWN: "machine",
    ListingEvent.BACKEND_WITHDRAWN: "backend's machine",
}


class Withdrawal:
    """Judges each new manifest or backend once. It calls `drop_keys` when it stops serving."""

    def __init__(self, machine: Machine, boot: bytes, drop_keys: Callable[[], None]) -> None:
        self.release_expires: int | None = None  # None while its release is not listed.
        self._machine = machine
        self._boot = boot
        self._drop_keys = drop_keys
        self._manifest: Manifest | None = None
        self._backends: set[bytes] = set()
        self._state = ListingEvent.LISTED

    def refusal(
        self, manifest: Manifest, backends: Mapping[str, BackendEvidence]
    ) -> Refusal | None:
        """Returns what a prompt is to be told, if the node is withdrawn."""
        quotes = {backend.boot_quote.raw for backend in backends.values()}
        if manifest is not self._manifest or quotes != self._backends:
            before, self._state = self._state, self._judge(manifest, quotes)
            self._manifest, self._backends = manifest, quotes
            if self._state is not before:
                events.emit(self._state)
                if before is ListingEvent.LISTED:
                    self._drop_keys()
        if self._state is ListingEvent.LISTED:
            return None
        message = f"the newest manifest does not list this node's {_MISSING[self._state]}"
        return Refusal(503, Code.WITHDRAWN, message)

    def _judge(self, manifest: Manifest, backend_quotes: Iterable[bytes]) -> ListingEvent:
        machine = self._machine
        ours = (r for r in manifest.releases if kind_of(r).matches(machine, r, self._boot))
        self.release_expires = max((release.expires for release in ours), default=None)
        if self.release_expires is None:
            return ListingEvent.RELEASE_WITHDRAWN
        # A gateway does not know its name, so any entry for its machine will do.
        entries = [node for node in manifest.nodes if node.hardware_id == machine.hardware_id]
        if not entries:
            return ListingEvent.MACHINE_WITHDRAWN
        backends = {quote.parse(raw).hardware_id for raw in backend_quotes}
        if not any(backends <= set(node.backends) for node in entries):
            return ListingEvent.BACKEND_WITHDRAWN
        return ListingEvent.LISTED
