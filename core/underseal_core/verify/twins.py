"""Twins: more runs of the gateway at once on one machine than the machine has names.

Each run has keys of its own, so a host that gives each user another run can link that user's
prompts. A statement is made at an unknown moment between the challenge and its answer, so only
what holds for every such moment counts, and a slow relay can hide twins but never feign them.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from underseal_core.schema import Record

# An age counts only if it passes the time that it must span by this much.
SLACK = 2.0  # Seconds.
DRIFT = 0.01  # Of that time.
# If the client's two clocks differ on that time by more, it slept or its clock was set.
MAX_DISAGREEMENT = 1.0


class Moment(NamedTuple):
    monotonic: float  # It keeps order, but may stand still during sleep.
    wall: float  # It runs during sleep, but can be set.


class Attested(Record):
    statement: bytes
    quote: bytes  # The raw quote that binds it.


class Sighting(Record):
    """One statement of a node that passed every check."""

    run: bytes
    age: float  # Seconds.
    sent: Moment  # Before the challenge left.
    received: Moment  # After its answer came.
    names: int  # How many the roster gave the machine.
    attested: Attested


class Twins(Record):
    """What a client keeps as proof. The times in it are the client's own word."""

    version: Literal[1]
    hardware_id: str
    runs: int  # How many served at one moment.
    sightings: tuple[Sighting, ...]


def find(hardware_id: str, sightings: Sequence[Sighting]) -> Twins | None:
    """Returns proof if one machine's sightings show more runs at one moment than it had names."""
    by_run: dict[bytes, list[Sighting]] = {}
    for each in sightings:
        by_run.setdefault(each.run, []).append(each)
    for middle in sightings:
        others: dict[bytes, tuple[Sighting, ...]] = {}
        for later in sightings:
            if later.run != middle.run and (shown := _spanning(middle, later, by_run[later.run])):
                others[later.run] = shown
        involved = (middle, *(each for shown in others.values() for each in shown))
        if len(others) + 1 > max(each.names for each in involved):
            return Twins(1, hardware_id, len(others) + 1, involved)
    return None


def _spanning(
    middle: Sighting, later: Sighting, of_its_run: list[Sighting]
) -> tuple[Sighting, ...]:
    """The sightings, if any, that show `later`'s run serving both before and after `middle`."""
    if later.sent.monotonic <= middle.received.monotonic:
        return ()
    for earlier in of_its_run:
        if earlier.received.monotonic < middle.sent.monotonic:
            return earlier, later  # Order alone shows it, whatever the clocks did.
    spans = later.received.monotonic - middle.sent.monotonic, later.received.wall - middle.sent.wall
    steady = max(spans) - min(spans) <= MAX_DISAGREEMENT
    return (later,) if steady and later.age > max(spans) * (1 + DRIFT) + SLACK else ()
