"""The machines that can read a prompt, and which of them have failed lately."""

import heapq
from collections.abc import Callable, Collection, Iterable

from underseal_core.protocol.manifest import Node

FIRST_BACK_OFF, LONGEST_BACK_OFF = 10, 320  # Seconds.

Below = Callable[[int], int]  # Returns a uniform number from 0 up to, but not including, its own.


def machines(nodes: Iterable[Node]) -> list[tuple[str, ...]]:
    """Groups the names of nodes that share a machine or a backend, in the roster's order."""
    above: dict[str, str] = {}

    def root(machine: str) -> str:
        while (parent := above.setdefault(machine, machine)) != machine:
            above[machine] = above[parent]
            machine = parent
        return machine

    nodes = list(nodes)
    for node in nodes:
        for backend in node.backends:
            above[root(backend)] = root(node.hardware_id)
    groups: dict[str, list[str]] = {}
    for node in nodes:
        groups.setdefault(root(node.hardware_id), []).append(node.name)
    return [tuple(names) for names in groups.values()]


class Fleet:
    """Machines numbered from 0. No step takes longer for there being more of them."""

    def __init__(self, size: int, minimum: int = 1) -> None:
        self.size = size
        self.minimum = minimum  # No draw is among fewer.
        self.ahead: list[tuple[int, int]] = []  # Draws made early: a machine, and among how many.
        self._standing = list(range(size))
        self._places = {machine: machine for machine in self._standing}
        self._failed: dict[int, int] = {}  # Until when.
        self._expiries: list[tuple[int, int]] = []
        self._back_offs: dict[int, int] = {}

    @property
    def failed(self) -> Collection[int]:
        return self._failed.keys()

    def count(self, without: Collection[int] = ()) -> int:
        return len(self._standing) - sum(machine in self._places for machine in without)

    def pick(self, below: Below, without: Collection[int] = ()) -> int:
        """Picks uniformly among the standing machines, less those in `without`."""
        place = below(self.count(without))
        for skipped in sorted(self._places[each] for each in without if each in self._places):
            place += skipped <= place
        return self._standing[place]

    def fail(self, machine: int, now: int) -> None:
        """Sets a machine aside, for twice as long as the last time unless it answered since."""
        if machine in self._failed:
            return
        last, place = self._standing.pop(), self._places.pop(machine)
        if last != machine:
            self._standing[place], self._places[last] = last, place
        back_off = min(2 * self._back_offs.get(machine, 0) or FIRST_BACK_OFF, LONGEST_BACK_OFF)
        self._back_offs[machine], self._failed[machine] = back_off, now + back_off
        heapq.heappush(self._expiries, (now + back_off, machine))

    def answered(self, machine: int) -> None:
        self._back_offs.pop(machine, None)

    def restore(self, machine: int) -> None:
        if self._failed.pop(machine, None) is not None:
            self._places[machine] = len(self._standing)
            self._standing.append(machine)

    def restore_due(self, now: int) -> None:
        expiries = self._expiries
        # One that lies too far ahead shows that the clock was set back.
        while expiries and not now < expiries[0][0] <= now + LONGEST_BACK_OFF:
            until, machine = heapq.heappop(expiries)
            if self._failed.get(machine) == until:
                self.restore(machine)

    def restore_all(self, but: Collection[int]) -> None:
        for machine in [each for each in self._failed if each not in but]:
            self.restore(machine)
        self._expiries = sorted((until, machine) for machine, until in self._failed.items())
