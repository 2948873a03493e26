"""Challenging nodes, and remembering for a while those that passed."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import get_args

from underseal._io.runtime import Lock, side_by_side
from underseal._report import NO_PROTECTION, CheckResult, NodeReport
from underseal._session.challenge import Challenger
from underseal._session.relay import Relay, RelayDown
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
from underseal_core.verify.node import MAX_EVIDENCE_AGE, VerifiedNode
from underseal_core.verify.trust import Trust

CHALLENGE_TIMEOUT = 15.0
# Evidence is renewed this long before it expires, so that it outlasts the request's journey.
MARGIN = 10
_WAKING = 3  # Seconds in which those who waited for a challenge take its result.
AT_ONCE = 16  # Nodes that are asked side by side.
LONG_AGO = float("-inf")


@dataclass(frozen=True)
class ChallengeResult:
    """The verified node, or the error, that one challenge gave."""

    result: VerifiedNode | Error
    report: NodeReport
    began: float  # Monotonic time.
    ended: float
    hurried: bool = False  # Its caller's time ran out. Others may have more patience.


class NodeCache:
    """The latest result for each node. Threads share it."""

    def __init__(self, service: Service, trust: Trust) -> None:
        self.service = service
        self.history = History(service.log)
        self.latest: dict[str, ChallengeResult] = {}
        self.challenger = Challenger(service, self.history, trust, self.latest.clear)

    def valid(self, name: str, newest: Head | None, margin: float = MARGIN) -> VerifiedNode | None:
        return _valid(self.latest.get(name), newest, margin)

    def forget(self, node: VerifiedNode) -> None:
        attempt = self.latest.get(node.name)
        if attempt and attempt.result is node:
            self.latest.pop(node.name, None)


class Verifier:
    """Fills the cache, through one runtime's connections. A relay's failure is raised, not kept."""

    def __init__(self, cache: NodeCache, relay: Relay, outage: float | None = None) -> None:
        self.cache = cache
        self.relay = relay
        self._outage = outage
        self._locks: dict[str, Lock] = {}

    async def check_all(
        self, names: Iterable[str], since: float, deadline: float
    ) -> dict[str, VerifiedNode | Error]:
        results = {}

        async def check(name: str) -> None:
            results[name] = (await self.check(name, since, deadline)).result

        await side_by_side(self.relay.runtime, check, names, AT_ONCE)
        return results

    async def check(self, name: str, since: float, deadline: float) -> ChallengeResult:
        """Challenges a node, unless a result begun after `since` is valid. Waiters share one."""
        attempt = self.cache.latest.get(name)
        if attempt and attempt.began >= since and _valid(attempt, self.cache.history.newest()):
            return attempt
        return await self.relay.patiently(
            lambda: self._check(name, since, deadline), deadline, self._outage
        )

    async def _check(self, name: str, since: float, deadline: float) -> ChallengeResult:
        asked, lock = time.monotonic(), self._locks.setdefault(name, self.relay.runtime.lock())
        try:
            await lock.acquire(deadline)
        except TimeoutError:
            raise Timeout(f"node {name} was not verified in time") from None
        try:
            latest = self.cache.latest
            attempt = latest.get(name)
            if attempt and attempt.began >= since:
                # What came during the wait counts as this caller's own, however soon it expires.
                # Or a host could have its waiters challenge it one by one, and hold them all.
                meanwhile = attempt.ended >= asked and not attempt.hurried
                margin = -_WAKING if meanwhile else MARGIN
                failed = meanwhile and isinstance(attempt.result, Error)
                if failed or _valid(attempt, self.cache.history.newest(), margin):
                    return attempt
            attempt = await self._challenge(name, deadline)
            # A manifest that was stored meanwhile may have revoked it.
            while isinstance(attempt.result, VerifiedNode) and self._outdated(attempt.result):
                attempt = await self._challenge(name, deadline)
            latest[name] = attempt
            if isinstance(attempt.result, Timeout) and attempt.ended >= deadline:
                latest[name] = replace(attempt, hurried=True)
                raise attempt.result
            return attempt
        finally:
            lock.release()

    def _outdated(self, node: VerifiedNode) -> bool:
        newest = self.cache.history.newest()
        return newest is not None and newest.size > node.head.size

    async def _challenge(self, name: str, deadline: float) -> ChallengeResult:
        began = time.monotonic()
        checks: list[CheckResult] = []

        def passed(check: Check, detail: str) -> None:
            if check == "hardware" and self.cache.service.simulated:
                detail = f"{NO_PROTECTION} {detail}"
            checks.append(CheckResult(check, True, detail))

        result: VerifiedNode | Error
        failed = []
        try:
            limit = min(deadline, began + CHALLENGE_TIMEOUT)
            result = await self.cache.challenger.verify(self.relay, name, passed, limit)
        except VerificationError as error:
            result = VerificationError(error.check, f"node {name}: {error.detail}")
            failed = [CheckResult(error.check, False, error.detail)]
        except RelayDown:
            raise
        except (NetworkError, FormatError) as error:
            return unreachable(name, error, began)
        checks.sort(key=lambda check: get_args(Check).index(check.name))
        report = NodeReport(name, (*checks, *failed))
        if not isinstance(result, Error):
            ending = result.release.expiry_warning(int(time.time()))
            report = replace(report, trusted=result.trusted, warnings=(ending,) if ending else ())
        return ChallengeResult(result, report, began, time.monotonic())


def unreachable(name: str, error: Error, began: float) -> ChallengeResult:
    report = NodeReport(name, (), unreachable=str(error))
    return ChallengeResult(error, report, began, time.monotonic())


def clearest(errors: Iterable[Error]) -> Error:
    """Returns the last error, but a failed check says more than a failed connection."""
    ranked = sorted(errors, key=lambda error: isinstance(error, VerificationError))
    return ranked[-1] if ranked else VerificationError("node", "no node is left to try")


def _valid(
    attempt: ChallengeResult | None, newest: Head | None, margin: float = MARGIN
) -> VerifiedNode | None:
    if (
        attempt is not None
        and isinstance(node := attempt.result, VerifiedNode)
        # A newer manifest may have revoked it, whichever process on this device saw that one.
        and newest is not None
        and node.head.root == newest.root
        # The wall clock can be set back, and the monotonic one stands still during sleep.
        and time.time() < node.expires - margin
        and time.monotonic() < attempt.began + MAX_EVIDENCE_AGE
    ):
        return node
    return None
