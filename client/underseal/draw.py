"""Choosing the node for a request, so that a relay cannot steer a user to one of its choice."""

import secrets
import time
from collections.abc import AsyncIterator

from underseal.nodes import EVER, Nodes, Outcome
from underseal_core.errors import Error, VerificationError
from underseal_core.tlog.head import Head
from underseal_core.verifier import VerifiedNode

# For this long a node that failed its challenge is drawn only when the others will not do.
BACK_OFF = 10.0
# A model is called unknown only on evidence this recent, as it may have just been published.
RECENT = 30.0


class Draw:
    def __init__(self, nodes: Nodes, allow_shared_cache: bool) -> None:
        self._nodes = nodes
        self._allow_shared_cache = allow_shared_cache
        # Machines whose last prompt got no sealed answer. Passing challenges but dropping prompts
        # would steer an app that retries, so these do not count towards `min_nodes`.
        self.silent: set[str] = set()

    async def node(self, model: str | None) -> VerifiedNode:
        """A uniform draw among the nodes that pass every check and serve `model`, if given."""
        try:
            return await self._draw(model, EVER)
        except VerificationError as error:
            if error.check != "model":
                raise
        return await self._draw(model, time.monotonic() - RECENT)

    async def survey(self) -> list[Outcome]:
        """A fresh challenge to every node."""
        outcomes: list[Outcome] = []
        async for outcomes in self._in_random_order(time.monotonic()):  # noqa: B007
            pass
        return sorted(outcomes, key=lambda outcome: outcome.report.name)

    def require(self, outcomes: list[Outcome], model: str | None) -> list[VerifiedNode]:
        """The nodes among `outcomes` that can serve, if they are enough; else the reason."""
        fit = self._fit(outcomes, model)
        machines, needed = len({node.hardware_id for node in fit}), self._nodes.service.min_nodes
        if machines >= needed:
            return fit
        errors = [o.result for o in outcomes if isinstance(o.result, Error)]
        # A failed check says more than a failed connection.
        errors.sort(key=lambda error: not isinstance(error, VerificationError))
        if fit:
            because = f"; {errors[0]}" if errors else ""
            raise VerificationError(
                "node",
                f"min_nodes is {needed} but only {machines} distinct machine(s) passed, "
                f"so the relay could be steering this client{because}",
            )
        raise errors[0] if errors else VerificationError("model", f"no node serves {model!a}")

    def serves(self, node: VerifiedNode, name: str) -> bool:
        model = node.models.get(name)
        return model is not None and (self._allow_shared_cache or not model.shared_cache)

    async def _draw(self, model: str | None, since: float) -> VerifiedNode:
        outcomes: list[Outcome] = []
        async for outcomes in self._in_random_order(since):
            if model is not None and isinstance(node := outcomes[-1].result, VerifiedNode):
                self._require_published(node.head, model)
            fit = self._fit(outcomes, model)
            answering = {node.hardware_id for node in fit} - self.silent
            if len(answering) >= self._nodes.service.min_nodes:
                return fit[0]
        # Too few are known to answer: this prompt finds out whether a silent one does now.
        return next(n for n in self.require(outcomes, model) if n.hardware_id in self.silent)

    async def _in_random_order(self, since: float) -> AsyncIterator[list[Outcome]]:
        """Yields the outcomes so far after each node, and starts over when the roster changes."""
        history = self._nodes.history
        newest = history.newest()
        outcomes: list[Outcome] = []
        while names := self._untried(newest, outcomes):
            outcome = await self._nodes.check(secrets.choice(names), newest, since)
            before, newest = newest, history.newest()
            if newest and (not before or before.root != newest.root):
                outcomes = []
            else:
                outcomes.append(outcome)
                yield outcomes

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

    def _fit(self, outcomes: list[Outcome], model: str | None) -> list[VerifiedNode]:
        nodes = [o.result for o in outcomes if isinstance(o.result, VerifiedNode)]
        return [node for node in nodes if model is None or self.serves(node, model)]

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
