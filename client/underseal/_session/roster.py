"""Which machines can read a prompt for a model, by the newest manifest and its roster."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence

from underseal_core.choice import Account, Choice, Fleet, machines
from underseal_core.errors import VerificationError
from underseal_core.protocol.manifest import Node
from underseal_core.verify.log import Head
from underseal_core.verify.node import VerifiedNode


def listed(head: Head | None) -> Sequence[Node]:
    return head.roster if head else ()


def shuffled(names: Sequence[str], most: int) -> list[str]:
    return secrets.SystemRandom().sample(names, min(most, len(names)))


class Candidates:
    """One model's machines: the state machine's numbers for them, and their nodes' names."""

    def __init__(self, groups: list[tuple[str, ...]], minimum: int) -> None:
        self.groups = groups
        self.machine_of = {name: number for number, names in enumerate(groups) for name in names}
        self.fleet = Fleet(len(groups), minimum)
        self.absent: set[int] = set()  # Those that failed in a way that a challenge can clear.
        self.cleared: set[int] = set()  # By a challenge, and have answered no prompt since.

    def carried(self, name: str, earlier: "Candidates") -> str | None:
        """Turns a draw among earlier machines into one among these, if that costs no more."""
        if name not in self.machine_of or name not in earlier.machine_of:
            return None
        now, then = self.groups[self.machine_of[name]], earlier.groups[earlier.machine_of[name]]
        # A draw from one machine was never paid for.
        if not set(now) <= set(then) or len(earlier.groups) == 1 < len(self.groups):
            return None
        if (at := secrets.randbelow(len(self.groups)) - len(earlier.groups)) < 0:
            return name
        new = [names for names in self.groups if earlier.machine_of.keys().isdisjoint(names)]
        return secrets.choice(new[at]) if at < len(new) else None

    def answered(self, machine: int) -> None:
        self.fleet.answered(machine)
        self.cleared.discard(machine)


class Roster:
    """The state of the choice that all prompts share. Hold `lock` to use `choice` or a fleet."""

    def __init__(
        self, account_of: Callable[[str], Account], minimum: int, allow_shared_cache: bool
    ) -> None:
        self.lock = threading.RLock()
        self.cause = ""  # Of the last failure, for an error that a later prompt raises.
        self.last_failure = float("-inf")  # When a node failed or a prompt was lost.
        self._account_of = account_of
        self._choices: dict[str, Choice] = {}
        self._minimum = minimum
        self._allow_shared_cache = allow_shared_cache
        self._by_model: dict[str, tuple[Head, Candidates]] = {}

    def choice(self, model: str) -> Choice:
        """Returns a model's own credit, or a busy model's answers would pay to steer a rare one."""
        if model not in self._choices:
            self._choices[model] = Choice(self._account_of(model), secrets.randbelow)
        return self._choices[model]

    def models(self) -> list[str]:
        """Returns the models that prompts have asked for."""
        return list(self._by_model)

    def candidates(self, head: Head, model: str) -> Candidates:
        """Raises the `model` check if no listed node may be sent a prompt for `model`."""
        known = self._by_model.get(model)
        if known and known[0] is head:
            return known[1]
        self._require_published(head, model)
        groups = machines(node for node in listed(head) if model in (node.models or (model,)))
        if not groups:
            raise VerificationError("model", f"no node serves {model!a}")
        with self.lock:
            known = self._by_model.get(model)
            same = known[1] if known and known[1].groups == groups else None
            self._by_model[model] = head, same or Candidates(groups, self._minimum)
            return self._by_model[model][1]

    def serves(self, node: VerifiedNode, name: str) -> bool:
        model = node.models.get(name)
        return model is not None and (self._allow_shared_cache or not model.shared_cache)

    def fail(self, candidates: Candidates, machine: int, *, absent: bool) -> None:
        with self.lock:
            candidates.fleet.fail(machine, int(time.time()))
            # A host that passes challenges and fails prompts must not be let back in each time.
            absent = absent and machine not in candidates.cleared
            (candidates.absent.add if absent else candidates.absent.discard)(machine)

    def passed(self, candidates: Candidates, machine: int) -> None:
        """Notes a challenge that passed. It does not show that a model which failed works again."""
        with self.lock:
            if machine in candidates.absent:
                candidates.absent.remove(machine)
                candidates.cleared.add(machine)
                candidates.fleet.restore(machine)

    def missed(self) -> set[tuple[str, int]]:
        """Returns the absent machines of each model that is down to `min_nodes`.

        A draw then costs a whole purse, so no credit is earned until one of them is back.
        """
        with self.lock:
            return {
                (model, machine)
                for model, (_, candidates) in self._by_model.items()
                if self._minimum > 1 and candidates.fleet.count() <= self._minimum
                for machine in candidates.absent
                if machine in candidates.fleet.failed
            }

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


def too_few(needed: int, found: int, cause: object = "") -> VerificationError:
    return VerificationError(
        "node",
        f"min_nodes is {needed} but only {found} distinct machine(s) can serve, so the relay "
        "could be steering this client" + (f"; {cause}" if cause else ""),
    )
