"""One challenge from end to end: the nonce, the evidence, the log's tiles and the checks."""

import os
import time
from collections.abc import Callable

from underseal._session.relay import Relay, SealedResponse
from underseal._state.history import History, MissingTiles
from underseal_core.errors import FormatError, NetworkError, VerificationError
from underseal_core.protocol import challenge
from underseal_core.protocol.constants import LOG_PREFIX, MAX_EVIDENCE
from underseal_core.protocol.service import Service
from underseal_core.verify.log import Head
from underseal_core.verify.node import Appraisal, Passed, VerifiedNode, admit, appraise
from underseal_core.verify.trust import Trust

_MAX_TILE_ROUNDS = 8


class Challenger:
    """Challenges nodes. Threads share one, each through a relay with a runtime of its own."""

    def __init__(
        self, service: Service, history: History, trust: Trust, forget_all: Callable[[], None]
    ) -> None:
        self._service = service
        self._history = history
        self._trust = trust
        self._forget_all = forget_all

    async def verify(
        self, relay: Relay, name: str, passed: Passed, deadline: float
    ) -> VerifiedNode:
        """Returns the node if it passes every check, and raises otherwise."""
        service = self._service
        nonce = os.urandom(challenge.NONCE_SIZE)
        sealed, opener = challenge.seal(nonce, MAX_EVIDENCE)
        reply = await relay.post(name, sealed, deadline, chunked=False)
        response = SealedResponse(reply, opener, MAX_EVIDENCE)
        evidence = await response.read_all(f"node {name}'s evidence", deadline)

        now = int(time.time())
        appraisal = await relay.runtime.call(
            lambda: appraise(evidence, nonce, service, now, passed, self._trust)
        )
        newest = await self._observe(relay, name, appraisal, now, deadline)
        passed("consistency", "the log extends, or is part of, the one that this client saw before")
        return await relay.runtime.call(
            lambda: admit(name, appraisal, newest, service, now, passed)
        )

    async def _observe(
        self, relay: Relay, name: str, appraisal: Appraisal, now: int, deadline: float
    ) -> Head:
        tiles: dict[str, bytes] = {}
        for _ in range(_MAX_TILE_ROUNDS):
            try:
                return await relay.runtime.call(
                    lambda: self._history.observe(appraisal.head, tiles)
                )
            except MissingTiles as missing:
                paths = missing.paths
            heads = filter(None, (self._history.newest(), appraisal.head))
            newer = max(heads, key=lambda head: head.size)
            if newer is appraisal.head:
                # It may revoke what is remembered here, even if its tiles never arrive.
                self._forget_all()
            # Which tile is missing hints at who asks, so only a published release may read it.
            node = admit(name, appraisal, newer, self._service, now, lambda *_: None)
            for path in paths:
                tiles[path] = await self._tile(relay, node, path, deadline)
        raise VerificationError("consistency", "the node's tiles do not complete the proof")

    async def _tile(self, relay: Relay, node: VerifiedNode, path: str, deadline: float) -> bytes:
        sealed, opener = node.seal("GET", LOG_PREFIX + path, (), b"")
        try:
            reply = await relay.post(node.name, sealed, deadline, chunked=True)
            response = SealedResponse(reply, opener, MAX_EVIDENCE)
            return await response.read_all("a tile of the log", deadline)
        except (NetworkError, FormatError) as error:
            raise VerificationError("consistency", f"the proof is incomplete: {error}") from None
