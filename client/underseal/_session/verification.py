"""Challenging nodes, and remembering for a while those that passed."""

import os
import time
from dataclasses import dataclass, replace
from typing import get_args

from underseal._io.runtime import Lock, Runtime
from underseal._report import NO_PROTECTION, CheckResult, NodeReport
from underseal._session.relay import Relay, SealedResponse
from underseal._state.history import History, MissingTiles
from underseal_core.errors import (
    Check,
    Error,
    FormatError,
    NetworkError,
    Timeout,
    VerificationError,
)
from underseal_core.protocol import challenge
from underseal_core.protocol.constants import LOG_PREFIX, MAX_EVIDENCE
from underseal_core.protocol.service import Service
from underseal_core.verify.log import Head
from underseal_core.verify.node import (
    MAX_EVIDENCE_AGE,
    Appraisal,
    Passed,
    VerifiedNode,
    admit,
    appraise,
)
from underseal_core.verify.trust import Trust

CHALLENGE_TIMEOUT = 15.0
# Evidence is renewed this long before it expires, so that it outlasts the request's journey.
MARGIN = 10
LONG_AGO, NO_DEADLINE = float("-inf"), float("inf")
_MAX_TILE_ROUNDS = 8


@dataclass(frozen=True)
class ChallengeResult:
    """The verified node, or the error, that one challenge gave."""

    result: VerifiedNode | Error
    report: NodeReport
    began: float  # Monotonic time.
    ended: float
    hurried: bool = False  # Its caller's time ran out. Others may have more patience.


class NodeCache:
    def __init__(self, service: Service, relay: Relay, runtime: Runtime, trust: Trust) -> None:
        self.service = service
        self.history = History(service.log)
        self._relay = relay
        self._runtime = runtime
        self._trust = trust
        self._latest: dict[str, ChallengeResult] = {}
        self._locks: dict[str, Lock] = {}

    def failed_at(self, name: str) -> float:
        attempt = self._latest.get(name)
        return attempt.ended if attempt and isinstance(attempt.result, Error) else LONG_AGO

    def forget(self, node: VerifiedNode) -> None:
        attempt = self._latest.get(node.name)
        if attempt and attempt.result is node:
            self._latest.pop(node.name, None)

    async def check(
        self, name: str, newest: Head | None, since: float, deadline: float
    ) -> ChallengeResult:
        """Challenges a node, unless a result begun after `since` is valid. Waiters share one."""
        attempt = self._latest.get(name)
        if attempt and attempt.began >= since and _still_valid(attempt, newest):
            return attempt
        asked, lock = time.monotonic(), self._locks.setdefault(name, self._runtime.lock())
        try:
            await lock.acquire(deadline)
        except TimeoutError:
            raise Timeout(f"node {name} was not verified in time") from None
        try:
            attempt = self._latest.get(name)
            if attempt and attempt.began >= since:
                failed_meanwhile = isinstance(attempt.result, Error) and attempt.ended >= asked
                shared = failed_meanwhile and not attempt.hurried
                if shared or _still_valid(attempt, self.history.newest()):
                    return attempt
            attempt = self._latest[name] = await self._challenge(name, deadline)
            if isinstance(attempt.result, Timeout) and attempt.ended >= deadline:
                self._latest[name] = replace(attempt, hurried=True)
                raise attempt.result
            return attempt
        finally:
            lock.release()

    async def _challenge(self, name: str, deadline: float) -> ChallengeResult:
        began = time.monotonic()
        checks: list[CheckResult] = []

        def passed(check: Check, detail: str) -> None:
            if check == "hardware" and self.service.simulated:
                detail = f"{NO_PROTECTION} {detail}"
            checks.append(CheckResult(check, True, detail))

        result: VerifiedNode | Error
        failed = []
        try:
            result = await self._verify(name, passed, min(deadline, began + CHALLENGE_TIMEOUT))
        except VerificationError as error:
            result = VerificationError(error.check, f"node {name}: {error.detail}")
            failed = [CheckResult(error.check, False, error.detail)]
        except (NetworkError, FormatError) as error:
            result = error
            failed = [CheckResult("hardware", False, f"no evidence arrived: {error}")]
        checks.sort(key=lambda check: get_args(Check).index(check.name))
        trusted = () if isinstance(result, Error) else result.trusted
        report = NodeReport(name, (*checks, *failed), trusted)
        return ChallengeResult(result, report, began, time.monotonic())

    async def _verify(self, name: str, passed: Passed, deadline: float) -> VerifiedNode:
        service = self.service
        nonce = os.urandom(challenge.NONCE_SIZE)
        sealed, opener = challenge.seal(nonce, MAX_EVIDENCE)
        reply = await self._relay.post(name, sealed, deadline, chunked=False)
        response = SealedResponse(reply, opener, MAX_EVIDENCE)
        evidence = await response.read_all(f"node {name}'s evidence", deadline)

        now = int(time.time())
        appraisal = await self._runtime.call(
            lambda: appraise(evidence, nonce, service, now, passed, self._trust)
        )
        newest = await self._observe(name, appraisal, now, deadline)
        passed("consistency", "the log extends, or is part of, the one that this client saw before")
        return await self._runtime.call(
            lambda: admit(name, appraisal, newest, service, now, passed)
        )

    async def _observe(self, name: str, appraisal: Appraisal, now: int, deadline: float) -> Head:
        tiles: dict[str, bytes] = {}
        for _ in range(_MAX_TILE_ROUNDS):
            try:
                return await self._runtime.call(lambda: self.history.observe(appraisal.head, tiles))
            except MissingTiles as missing:
                paths = missing.paths
            heads = filter(None, (self.history.newest(), appraisal.head))
            newer = max(heads, key=lambda head: head.size)
            if newer is appraisal.head:
                # It may revoke what is remembered here, even if its tiles never arrive.
                self._latest.clear()
            # Which tile is missing hints at who asks, so only a published release may read it.
            node = admit(name, appraisal, newer, self.service, now, lambda *_: None)
            for path in paths:
                tiles[path] = await self._tile(node, path, deadline)
        raise VerificationError("consistency", "the node's tiles do not complete the proof")

    async def _tile(self, node: VerifiedNode, path: str, deadline: float) -> bytes:
        sealed, opener = node.seal("GET", LOG_PREFIX + path, (), b"")
        try:
            reply = await self._relay.post(node.name, sealed, deadline, chunked=True)
            response = SealedResponse(reply, opener, MAX_EVIDENCE)
            return await response.read_all("a tile of the log", deadline)
        except (NetworkError, FormatError) as error:
            raise VerificationError("consistency", f"the proof is incomplete: {error}") from None


def _still_valid(attempt: ChallengeResult, newest: Head | None) -> bool:
    node = attempt.result
    return (
        isinstance(node, VerifiedNode)
        # A newer manifest may have revoked it, whichever process on this device saw that one.
        and newest is not None
        and node.head.root == newest.root
        # The wall clock can be set back, and the monotonic one stands still during sleep.
        and time.time() < node.expires - MARGIN
        and time.monotonic() < attempt.began + MAX_EVIDENCE_AGE
    )
