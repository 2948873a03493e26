"""Nodes and logs that lie. No production package has a switch for any of this."""

import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from underseal_core.attestation.types import Quote
from underseal_core.protocol.evidence import Evidence, GpuEvidence, NonceProof, Statement
from underseal_core.schema import from_json, to_json
from underseal_core.tlog import note
from underseal_gateway.evidence.attester import Attester
from underseal_gateway.evidence.keys import Keys
from underseal_gateway.evidence.providers import QuoteProvider
from underseal_gateway.node import GatewayNode
from underseal_net.storage import files
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox.plan import Fault


class Forger:
    """Forges quotes with no hardware, by pasting new reportData into an old one."""

    def __init__(self, vm: QuoteProvider) -> None:
        self._old_data = os.urandom(64)
        self._old = vm.quote(self._old_data)

    def quote(self, report_data: bytes) -> bytes:
        return self._old.replace(self._old_data, report_data)


class ReplayingNode(GatewayNode):
    """Gives everyone the genuine evidence that it made for its first client."""

    _recorded: Evidence | None = None

    async def attest(self, nonce_root: bytes) -> Callable[[NonceProof], Evidence]:
        evidence = self._recorded or (await super().attest(os.urandom(32)))(NonceProof(0, 1, ()))
        self._recorded = evidence
        return lambda proof: replace(evidence, log=self.log.evidence)


class KeySwappingNode(GatewayNode):
    """Stands before a genuine node: passes on its fresh quote, with keys of its own."""

    async def attest(self, nonce_root: bytes) -> Callable[[NonceProof], Evidence]:
        evidence_for = await super().attest(nonce_root)
        own = from_json(evidence_for(NonceProof(0, 1, ())).statement, Statement, "the statement")
        genuine = to_json(replace(own, keys=Keys().live[0].configs))
        quote = await self.attester.attest(genuine, nonce_root)
        return lambda proof: replace(evidence_for(proof), quote=quote)


class BorrowingNode(GatewayNode):
    """Stands before a genuine node, and shows the GPUs of a twin VM on the same chip."""

    borrowed: GpuEvidence | None = None

    async def attest(self, nonce_root: bytes) -> Callable[[NonceProof], Evidence]:
        evidence_for = await super().attest(nonce_root)
        return lambda proof: replace(evidence_for(proof), gpu=self.borrowed)


class CarelessAttester(Attester):
    """Serves whatever NVIDIA says of its GPU, beside any boot quote."""

    def verify_gpu(self, gpu: GpuEvidence, fresh: Quote) -> None:
        pass


NODES = {
    Fault.REPLAYED_EVIDENCE: ReplayingNode,
    Fault.SWAPPED_KEY: KeySwappingNode,
    Fault.BORROWED_GPU: BorrowingNode,
}
STOP_AN_HONEST_GATEWAY = (Fault.BAD_GPU, Fault.DEBUG_ENABLED, Fault.FORGED_QUOTE)


def spoil_log(publisher: Publisher, fault: Fault) -> None:
    """Serves a checkpoint that no witness has cosigned, or none for a long time."""
    path = publisher.log_directory / "checkpoint"
    cosigned = note.parse(path.read_bytes())
    files.write_atomically(path, note.Note(cosigned.text, cosigned.signatures[:1]).encode(), 0o644)
    if fault is Fault.STALE_CHECKPOINT:
        publisher.cosign(now=int(time.time()) - 2 * publisher.service().log.max_age)
