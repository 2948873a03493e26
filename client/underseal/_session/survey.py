"""Asking nodes with no prompt in hand: for the manifest, or for a report on them all.

Nothing here is a draw. A node that passes is no likelier to get a prompt than it has paid for.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from underseal._io.runtime import side_by_side
from underseal._report import CheckResult, Report
from underseal._session.relay import RelayDown, SealedResponse, Silent
from underseal._session.roster import listed, shuffled, too_few
from underseal._session.verification import (
    AT_ONCE,
    CHALLENGE_TIMEOUT,
    ChallengeResult,
    Verifier,
    clearest,
    unreachable,
)
from underseal_core import bhttp
from underseal_core.choice import machines
from underseal_core.errors import Error, FormatError, NetworkError, Timeout, VerificationError
from underseal_core.ohttp.exchange import ClientRequest
from underseal_core.protocol import challenge
from underseal_core.protocol.constants import AUTHORITY, MAX_EVIDENCE
from underseal_core.verify.node import VerifiedNode

ROUNDS = 4  # Challenges to each node, so that two gateways behind one name may show.
OUTAGE = 1.0  # A report says that the relay is away, and does not wait for it.


async def any_node(
    verifier: Verifier, since: float, deadline: float, asked: Mapping[str, object] = {}
) -> VerifiedNode:
    """Returns some node that passes. It asks one, unless one has failed, and then many at once."""
    cache = verifier.cache
    errors = {name: result for name, result in asked.items() if isinstance(result, Error)}
    newest = cache.history.newest()
    for name, attempt in list(cache.latest.items()):
        if attempt.began >= since and (node := cache.valid(name, newest)):
            return node
    for width in (AT_ONCE if errors else 1, AT_ONCE, AT_ONCE, AT_ONCE):
        # The service file's names serve when the roster is so old that none of its nodes is left.
        names = [node.name for node in listed(cache.history.newest()) if node.name not in errors]
        if not names or len(errors) > AT_ONCE:
            names = [name for name in cache.service.nodes if name not in errors] or names
        results = await verifier.check_all(shuffled(names, width), since, deadline)
        for name, result in results.items():
            if isinstance(result, VerifiedNode):
                return result
            errors[name] = result
    raise clearest(errors.values())


class Survey:
    """Challenges every node afresh."""

    def __init__(self, verifier: Verifier, deadline: float) -> None:
        self._verifier = verifier
        self._cache = verifier.cache
        self._deadline = deadline
        self._found: dict[str, ChallengeResult] = {}
        self._stopped: Error | None = None  # The relay is down, or the time is up.

    async def report(self, *, cache: bool = False) -> tuple[Report, Error | None]:
        """Returns the report, and the error that a prompt would now raise, if any."""
        while names := self._unasked():
            await self._ask_all(names)
        if all(isinstance(attempt.result, Silent) for attempt in self._found.values()):
            await self._ask_all(list(self._found))  # They may be slow, and now get longer.
        for _ in range(ROUNDS - 1):
            await self._ask_all([node.name for node in self._passed()])
        await self._try_chunked()
        failure = self._failure()
        nodes = tuple(attempt.report for _, attempt in sorted(self._found.items()))
        if isinstance(failure, VerificationError):
            # Too few nodes is no fault of any one of them, but none may be used.
            short = CheckResult(failure.check, False, failure.detail)
            nodes = tuple(node.failing(short) if node.ok else node for node in nodes)
        simulated = self._cache.service.simulated is not None
        cached = cache and any(m.keeps_cache for n in self._passed() for m in n.models.values())
        return Report(all(node.ok for node in nodes), simulated, nodes, cached), failure

    def _passed(self) -> list[VerifiedNode]:
        return [a.result for a in self._found.values() if isinstance(a.result, VerifiedNode)]

    def _unasked(self) -> list[str]:
        """Returns the roster's other names, and those that passed under an older manifest."""
        newest = self._cache.history.newest()
        roster = {node.name for node in listed(newest)}
        for node in self._passed():
            if newest and node.head.size < newest.size:
                del self._found[node.name]
        if self._passed():  # A name that only the service file still has is no part of the service.
            self._found = {name: found for name, found in self._found.items() if name in roster}
        elif roster <= self._found.keys():
            roster = set(self._cache.service.nodes)
        return sorted(roster - self._found.keys())

    async def _ask_all(self, names: Sequence[str]) -> None:
        await side_by_side(self._verifier.relay.runtime, self._ask, names, AT_ONCE)

    async def _ask(self, name: str) -> None:
        began = time.monotonic()
        try:
            if not self._stopped:
                self._found[name] = await self._verifier.check(name, began, self._deadline)
                return
        except (RelayDown, Timeout) as error:
            self._stopped = error
        self._found.setdefault(name, unreachable(name, self._stopped, began))

    async def _try_chunked(self) -> None:
        """Sends one request in a prompt's media type, which not every relay carries."""
        passed, relay, deadline = self._passed(), self._verifier.relay, self._deadline
        if not passed or self._stopped:
            return
        node = passed[0]
        # Under the challenge key it gets a sealed refusal, which shows as much as an answer.
        request = ClientRequest(challenge.KEY.config, chunked=True)
        head = bhttp.RequestHead("GET", "https", AUTHORITY, "/", ())
        sealed = request.seal(bhttp.encode(head, b""), final=True)
        try:
            reply = await relay.patiently(
                lambda: relay.post(node.name, sealed, deadline, chunked=True), deadline, OUTAGE
            )
            limit = min(deadline, time.monotonic() + CHALLENGE_TIMEOUT)
            await SealedResponse(reply, request.response(), MAX_EVIDENCE).drain(limit)
        except (NetworkError, FormatError) as error:
            for each in passed if isinstance(error, RelayDown) else [node]:
                found = self._found[each.name]
                report = replace(found.report, unreachable=f"a chunked request failed: {error}")
                self._found[each.name] = replace(found, result=error, report=report)

    def _failure(self) -> Error | None:
        passed, needed = {node.name for node in self._passed()}, self._cache.service.min_nodes
        errors = [a.result for a in self._found.values() if isinstance(a.result, Error)]
        if not passed:
            return clearest(errors)
        groups = machines(listed(self._cache.history.newest()))
        count = sum(not passed.isdisjoint(names) for names in groups)
        if count >= needed:
            return None
        return self._stopped or too_few(needed, count, clearest(errors) if errors else "")
