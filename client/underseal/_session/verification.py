"""Challenging nodes, and remembering for a while those that passed."""

import time
from dataclasses import dataclass, replace
from typing import get_args

from underseal._io.runtime import Lock, Runtime
from underseal._report import NO_PROTECTION, CheckResult, NodeReport
from underseal._session.challenge import Challenger
from underseal._session.relay import Relay
from underseal._state.history import History
from underseal_core.errors import (
    Check,
    Error,
    FormatError,
    NetworkError,
    Timeout,
    VerificationError,
)
from underseal_core.protocol.service import Service
from underseal_core.verify.log import Head
from underseal_core.verify.node import (
    MAX_EVIDENCE_AGE,
    VerifiedNode,
)
from underseal_core.verify.trust import Trust

CHALLENGE_TIMEOUT = 15.0
# Evidence is renewed this long before it expires, so that it outlasts the request's journey.
MARGIN = 10
LONG_AGO, NO_DEADLINE = float("-inf"), float("inf")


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
        self._latest: dict[str, ChallengeResult] = {}
        self._challenger = Challenger(service, self.history, trust, self._latest.clear)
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
            result = await self._challenger.verify(
                self._relay, name, passed, min(deadline, began + CHALLENGE_TIMEOUT)
            )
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
