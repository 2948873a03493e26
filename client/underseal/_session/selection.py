"""Choosing the node for a request, so that a relay cannot steer a user to one of its choice.

A relay can fail whichever nodes it likes. The client therefore draws among at least `min_nodes`
machines that passed, and only after they have: no one of them gets a prompt with a chance above
one in `min_nodes`.
"""

import secrets
import time
from collections.abc import Callable

from underseal._session.verification import EVER, NEVER, Nodes, Outcome
from underseal_core.errors import Error, VerificationError
from underseal_core.verify.log import Head
from underseal_core.verify.node import VerifiedNode

# For this long a failed challenge puts a node last, and a dropped prompt keeps it from counting.
BACK_OFF = 10.0
# A model is called unknown only on evidence this recent, as it may have just been published.
RECENT = 30.0


class Draw:
    def __init__(self, nodes: Nodes, allow_shared_cache: bool) -> None:
        self._nodes = nodes
        self._needed = nodes.service.min_nodes
        self._allow_shared_cache = allow_shared_cache
        self._dropped: dict[str, float] = {}

    async def node(self, model: str | None, deadline: float) -> VerifiedNode:
        """A uniform draw among the nodes that pass every check and serve `model`, if given."""
        try:
            return await self._draw(model, EVER, deadline)
        except VerificationError as error:
            if error.check != "model":
                raise
        return await self._draw(model, time.monotonic() - RECENT, deadline)

    async def survey(self) -> list[Outcome]:
        """A fresh challenge to every node."""
        outcomes = await self._challenge_until(lambda _: False, time.monotonic(), NEVER)
        return sorted(outcomes, key=lambda outcome: outcome.report.name)

    def dropped(self, node: VerifiedNode) -> None:
        """Passing challenges but dropping prompts would steer an app that retries."""
        if self._needed > 1:
            self._dropped[node.hardware_id] = time.monotonic()

    def serves(self, node: VerifiedNode, name: str) -> bool:
        model = node.models.get(name)
        return model is not None and (self._allow_shared_cache or not model.shared_cache)

    def require(self, outcomes: list[Outcome], model: str | None) -> list[VerifiedNode]:
        """The nodes among `outcomes` that can serve, if they are enough; else the reason."""
        fit = self._fit(outcomes, model)
        if len(fit) >= self._needed:
            return fit
        errors = [o.result for o in outcomes if isinstance(o.result, Error)]
        # A failed check says more than a failed connection.
        errors.sort(key=lambda error: not isinstance(error, VerificationError))
        dropped = any(
            self._dropped_lately(o.result) for o in outcomes if isinstance(o.result, VerifiedNode)
        )
        if fit or dropped:
            cause = errors[0] if errors else "a prompt was dropped just now" if dropped else ""
            raise VerificationError(
                "node",
                f"min_nodes is {self._needed} but only {len(fit)} distinct machine(s) can serve, "
                "so the relay could be steering this client" + (f"; {cause}" if cause else ""),
            )
        raise errors[0] if errors else VerificationError("model", f"no node serves {model!a}")

    async def _draw(self, model: str | None, since: float, deadline: float) -> VerifiedNode:
        def enough(outcomes: list[Outcome]) -> bool:
            if model is not None and isinstance(node := outcomes[-1].result, VerifiedNode):
                self._require_published(node.head, model)
            return len(self._fit(outcomes, model)) >= self._needed

        outcomes = await self._challenge_until(enough, since, deadline)
        return secrets.choice(self.require(outcomes, model))

    async def _challenge_until(
        self, enough: Callable[[list[Outcome]], bool], since: float, deadline: float
    ) -> list[Outcome]:
        """Goes through the nodes in random order, and starts over when the manifest changes."""
        history = self._nodes.history
        newest = history.newest()
        outcomes: list[Outcome] = []
        while names := self._untried(newest, outcomes):
            outcomes.append(await self._nodes.check(secrets.choice(names), newest, since, deadline))
            before, newest = newest, history.newest()
            if newest and (not before or before.root != newest.root):
                outcomes = []
            elif enough(outcomes):
                break
        return outcomes

    def _untried(self, newest: Head | None, outcomes: list[Outcome]) -> list[str]:
        tried = {outcome.report.name for outcome in outcomes}
        names = {node.name for node in newest.manifest.nodes} - tried if newest else set()
        if not names and all(isinstance(outcome.result, Error) for outcome in outcomes):
            # There is no roster yet, or it is so old that none of its nodes is left.
            names = set(self._nodes.service.nodes) - tried
        return [name for name in names if not self._failed_lately(name)] or list(names)

    def _failed_lately(self, name: str) -> bool:
        last = self._nodes.last(name)
        return bool(
            last and isinstance(last.result, Error) and time.monotonic() < last.ended + BACK_OFF
        )

    def _dropped_lately(self, node: VerifiedNode) -> bool:
        return time.monotonic() < self._dropped.get(node.hardware_id, EVER) + BACK_OFF

    def _fit(self, outcomes: list[Outcome], model: str | None) -> list[VerifiedNode]:
        """One node for each machine."""
        machines = {
            node.hardware_id: node
            for outcome in outcomes
            if isinstance(node := outcome.result, VerifiedNode)
            and (model is None or self.serves(node, model))
            and not self._dropped_lately(node)
        }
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
