"""Challenges are answered in batches: one quote serves every nonce that waited for it."""

import asyncio
from collections.abc import Awaitable, Callable

from underseal_core.errors import Error, Refusal
from underseal_core.protocol.evidence import Evidence, NonceProof
from underseal_core.tlog import merkle

MAX_WAITING = 4096

# Quotes a Merkle root, and returns what makes each client's evidence from its nonce's proof.
Attest = Callable[[bytes], Awaitable[Callable[[NonceProof], Evidence]]]


class Challenges:
    def __init__(self, attest: Attest) -> None:
        self._attest = attest
        self._waiting: list[tuple[bytes, asyncio.Future[Evidence]]] = []
        self._arrived = asyncio.Event()

    async def answer(self, nonce: bytes) -> Evidence:
        if len(self._waiting) >= MAX_WAITING:
            raise Refusal(503, "overloaded", "too many challenges are waiting for a quote")
        evidence: asyncio.Future[Evidence] = asyncio.get_running_loop().create_future()
        self._waiting.append((nonce, evidence))
        self._arrived.set()
        return await evidence

    async def maintain(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            batch, self._waiting = self._waiting, []
            root, paths = merkle.inclusion_proofs([merkle.leaf_hash(nonce) for nonce, _ in batch])
            try:
                evidence_for = await self._attest(root)
            except Error:
                evidence_for = None
            for index, (_, future) in enumerate(batch):
                if future.cancelled():
                    continue
                if evidence_for:
                    proof = NonceProof(index, len(batch), tuple(paths[index]))
                    future.set_result(evidence_for(proof))
                else:
                    future.set_exception(
                        Refusal(503, "no_quote", "the node cannot get a quote with its collateral")
                    )
