"""Whether a prompt could be served now. It rests on scheduled checks, and never on a request."""

import asyncio
import time
from enum import StrEnum, auto

from underseal_core.attestation import nvidia, quote
from underseal_core.errors import Error, VerificationError
from underseal_core.protocol.boot_quote import gpu_nonce
from underseal_core.protocol.service import DEFAULT_MAX_AGE
from underseal_core.tlog import proof
from underseal_gateway.backends.single_flight import SingleFlight
from underseal_gateway.node import GatewayNode

INTERVAL = 15.0


class Trouble(StrEnum):
    DRAINING = auto()
    WITHDRAWN = auto()
    RELEASE_EXPIRED = auto()
    MODEL_DOWN = auto()
    NO_QUOTE = auto()
    HARDWARE_REFUSED = auto()
    LOG_STALE = auto()
    TOKENS_UNAVAILABLE = auto()
    CERTIFICATE_EXPIRED = auto()


class Vitals:
    def __init__(self, node: GatewayNode) -> None:
        self.quote_seconds: float | None = None
        self.expiries: dict[str, int] = {}  # Of the evidence that last passed.
        self._node = node
        self._checks = SingleFlight(self._check)
        self._found: set[Trouble] | None = None

    async def maintain(self) -> None:
        try:
            while True:
                await asyncio.sleep(INTERVAL)
                await self.check()
        finally:
            self._checks.close()

    async def check(self) -> None:
        await self._checks.join()

    async def troubles(self, *, draining: bool) -> list[Trouble]:
        """Returns all that would stop a prompt, in the order of `Trouble`."""
        if self._found is None:
            await self.check()
        node, now = self._node, time.time()
        await node.backends.recheck()
        known = {
            Trouble.DRAINING: draining,
            Trouble.WITHDRAWN: node.withdrawn() is not None,
            Trouble.RELEASE_EXPIRED: now >= (node.withdrawal.release_expires or now + 1),
            Trouble.MODEL_DOWN: not all(node.backends.up().values()),
            Trouble.LOG_STALE: now > self.cosigned() + DEFAULT_MAX_AGE,
            Trouble.CERTIFICATE_EXPIRED: now >= (node.hop.expires or now + 1),
        }
        return [each for each in Trouble if known.get(each) or each in (self._found or ())]

    def cosigned(self) -> int:
        """Returns the newest time that a witness claims. Only clients have the keys to check it."""
        note = proof.parse(self._node.log.evidence.proof).note
        origin = note.text.partition(b"\n")[0].decode()
        lines = (line for line in note.signatures if line.name != origin)
        return max((int.from_bytes(line.value[:8]) for line in lines), default=0)

    async def _check(self) -> None:
        found, node = await self._check_evidence(), self._node
        if node.redeemer and not await node.redeemer.works(node.log.manifest.tokens):
            found.add(Trouble.TOKENS_UNAVAILABLE)
        self._found = found

    async def _check_evidence(self) -> set[Trouble]:
        """Takes a quote, and judges it and the GPUs by the service's policy, as a client would."""
        node, began = self._node, time.monotonic()
        try:
            fresh = await node.attester.attest(b"health", bytes(32))
        except Error:
            self.quote_seconds = None
            return {Trouble.NO_QUOTE}
        self.quote_seconds = time.monotonic() - began
        now = int(time.time())
        try:
            machine = quote.verify(fresh, node.config.policy, node.roots, now)
            self.expiries["collateral"] = machine.expires
            if gpu := node.attester.gpu:
                nonce = gpu_nonce(quote.parse(gpu.boot_quote.raw).report_data)
                self.expiries["gpu_token"] = nvidia.verify(
                    gpu.token, nonce, node.roots, now
                ).expires
        except VerificationError:
            return {Trouble.HARDWARE_REFUSED}
        return set()
