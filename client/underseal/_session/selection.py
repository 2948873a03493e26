"""Choosing the node for a request, so that a relay cannot steer a user to one of its choice.

A relay can fail whichever nodes it likes. The client therefore draws among at least `min_nodes`
machines that passed, and only after they have: no one of them gets a prompt with a chance above
one in `min_nodes`.
"""

import secrets
import time
from collections.abc import Callable

from underseal._session.standing import Standing
from underseal._session.verification import LONG_AGO, NO_DEADLINE, ChallengeResult, NodeCache
from underseal_core.errors import Error, VerificationError
from underseal_core.verify.log import Head
from underseal_core.verify.node import VerifiedNode

# A model is called unknown only on evidence this recent, as it may have just been published.
RECENT = 30.0


class Selector:
    def __init__(self, nodes: NodeCache, standing: Standing, allow_shared_cache: bool) -> None:
        self._nodes = nodes
        self._needed = nodes.service.min_nodes
        self._allow_shared_cache = allow_shared_cache
        self._standing = standing

    async def node(self, model: str | None, deadline: float) -> VerifiedNode:
        """Draws uniformly among the nodes that pass every check and serve `model`, if given."""
        try:
            return await self._draw(model, LONG_AGO, deadline)
        except VerificationError as error:
            if error.check != "model":
                raise
        return await self._draw(model, time.monotonic() - RECENT, deadline)

    async def survey(self) -> list[ChallengeResult]:
        """Challenges every node afresh."""
        attempts = await self._challenge_until(lambda _: False, time.monotonic(), NO_DEADLINE)
        return sorted(attempts, key=lambda attempt: attempt.report.name)

    def serves(self, node: VerifiedNode, name: str) -> bool:
        model = node.models.get(name)
        return model is not None and (self._allow_shared_cache or not model.shared_cache)

    def require(self, attempts: list[ChallengeResult], model: str | None) -> list[VerifiedNode]:
        """Returns the nodes that can serve, or raises the reason why they are too few."""
        usable = self._usable(attempts, model)
        if len(usable) >= self._needed:
            return usable
        errors = [a.result for a in attempts if isinstance(a.result, Error)]
        # A failed check says more than a failed connection.
        errors.sort(key=lambda error: not isinstance(error, VerificationError))
        dropped = any(map(self._standing.suspended, _passed(attempts)))
        if usable or dropped:
            cause = errors[0] if errors else "a prompt was dropped just now" if dropped else ""
            raise VerificationError(
                "node",
                f"min_nodes is {self._needed} but only {len(usable)} distinct machine(s) can "
                "serve, so the relay could be steering this client"
                + (f"; {cause}" if cause else ""),
            )
        raise errors[0] if errors else VerificationError("model", f"no node serves {model!a}")

    async def _draw(self, model: str | None, since: float, deadline: float) -> VerifiedNode:
        def enough(attempts: list[ChallengeResult]) -> bool:
            if model is not None and isinstance(node := attempts[-1].result, VerifiedNode):
                self._require_published(node.head, model)
            return len(self._usable(attempts, model)) >= self._needed

        attempts = await self._challenge_until(enough, since, deadline)
        return secrets.choice(self.require(attempts, model))

    async def _challenge_until(
        self, enough: Callable[[list[ChallengeResult]], bool], since: float, deadline: float
    ) -> list[ChallengeResult]:
        """Goes through the nodes in random order, and starts over when the manifest changes."""
        history = self._nodes.history
        newest = history.newest()
        attempts: list[ChallengeResult] = []
        while names := self._untried(newest, attempts):
            attempts.append(await self._nodes.check(secrets.choice(names), newest, since, deadline))
            before, newest = newest, history.newest()
            if newest and (not before or before.root != newest.root):
                attempts = []
            elif enough(attempts):
                break
        return attempts

    def _untried(self, newest: Head | None, attempts: list[ChallengeResult]) -> list[str]:
        tried = {attempt.report.name for attempt in attempts}
        names = {node.name for node in newest.manifest.nodes} - tried if newest else set()
        if not names and not _passed(attempts):
            # There is no roster yet, or it is so old that none of its nodes is left.
            names = set(self._nodes.service.nodes) - tried
        return [name for name in names if not self._standing.failed_lately(name)] or list(names)

    def _usable(self, attempts: list[ChallengeResult], model: str | None) -> list[VerifiedNode]:
        """Returns the nodes that can serve `model`, one for each machine."""
        serving = (node for node in _passed(attempts) if model is None or self.serves(node, model))
        machines = {n.hardware_id: n for n in serving if not self._standing.suspended(n)}
        return list(machines.values())

    def _require_published(self, newest: Head, name: str) -> None:
        published = [model for release in newest.manifest.releases for model in release.models]
        named = [model for model in published if model.name == name]
        if not named:
            names = ", ".join(sorted({model.name for model in published}))
            raise VerificationError(
                "model", f"no release lists {name[:200]!a}; use one of: {names}"
            )
        if not self._allow_shared_cache and all(model.shared_cache for model in named):
            raise VerificationError(
                "model",
                f"the server of {name} shares its prompt cache between users, so timing can tell "
                "one what another asked; to accept that, pass allow_shared_cache=True "
                "(--allow-shared-cache)",
            )


def _passed(attempts: list[ChallengeResult]) -> list[VerifiedNode]:
    return [a.result for a in attempts if isinstance(a.result, VerifiedNode)]
