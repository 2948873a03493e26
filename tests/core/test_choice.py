"""The choice of a node, against relays that play their best and fleets that merely fail."""

import random

import pytest

from support.choosing import play
from support.vectors import vector
from underseal_core.choice import Account, Choice, Credit, Ending, Fleet, Need, Stop, machines
from underseal_core.choice.credit import CEILING, LONGEST_PAUSE, MEMORY, REFILL, UNIT
from underseal_core.choice.rules import earning
from underseal_core.protocol.manifest import Node

SIZES = [2, 3, 12, 100, 5000]


class Device:
    """`odds` adds up each draw's chance of hitting a given machine, which is what a relay wins."""

    def __init__(self, size, minimum=1, seed=1):
        self.random, self.account = random.Random(seed), Account()
        self.size, self.minimum, self.odds, self.now = size, minimum, 0, 0
        self.restart()

    def restart(self):
        self.fleet, self.choice = Fleet(self.size, self.minimum), Choice(self.account, self._below)

    def _below(self, among):
        self.odds += 1 / among
        return self.random.randrange(among)

    @property
    def credit(self):
        return self.choice.credit(self.now)

    def prompt(self, fate):
        """`fate(machine, turn)` is an `Ending`, or the `Need` for another draw."""
        turn, step = self.choice.begin(self.fleet, self.now), Need.FIRST
        while isinstance(step, Need):
            drawn = self.choice.draw(self.fleet, turn, step, self.now)
            if isinstance(drawn, Stop):
                told = step in (Need.BUSY, Need.NEXT, Need.DECLINED)
                self.choice.end(turn, Ending.ANSWERED if told else Ending.LOST, self.now)
                return drawn
            step = fate(drawn, turn)
            if step in (Need.FAILED, Need.DECLINED):
                self.fleet.fail(drawn, self.now)
        self.choice.end(turn, step, self.now)
        return drawn


def spending(floor):
    """Fails the others for as long as that leaves the credit above `floor`."""

    def fate(device, turn):
        among = device.size - len(turn.tried)
        if among < device.minimum:
            return Ending.ANSWERED
        cost = UNIT * device.size / max(device.fleet.count(turn.tried), device.minimum)
        left = device.credit.balance + max(turn.purse - turn.paid, 0) - cost
        return Need.FAILED if left > floor else Ending.ANSWERED

    return fate


STRATEGIES = {
    "fail every other": lambda *_: Need.FAILED,
    "spend all but the last": spending(UNIT),
    "spend the upper half": spending(CEILING // 2),
    "make the others busy": lambda *_: Need.BUSY,
    "overload the others": lambda *_: Need.DECLINED,
    "cut the others": lambda *_: Ending.LOST,
    "pose as down": lambda *_: Ending.EXCUSED,
    "anything": lambda device, _: device.random.choice([*Ending, *list(Need)[1:]]),
}


@pytest.mark.parametrize("minimum", [1, 2])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_relay_beats_the_bound(strategy, size, minimum):
    device, play = Device(size, minimum), STRATEGIES[strategy]
    for count in range(1, 301):
        if count % 100 == 0:
            device.restart()
        device.prompt(lambda drawn, turn: Ending.ANSWERED if drawn == 0 else play(device, turn))
        share = min(3 / size, 1 / minimum) if minimum > 1 else 3 / size
        assert device.odds <= share * count + 18 / size + 1e-9


@pytest.mark.parametrize("excuses", [1, 3])
@pytest.mark.parametrize(("ending", "gain"), [(Ending.ANSWERED, 2), (Ending.LOST, -1)])
def test_excused_calls_add_nothing_to_a_prompts_purse(ending, gain, excuses):
    device = Device(12)
    choice, fleet = device.choice, device.fleet
    device.account.change(lambda credit: credit.plus(-8 * UNIT))
    turn = choice.begin(fleet, 0)
    choice.draw(fleet, turn, Need.FIRST, 0)
    for _ in range(excuses):
        choice.end(turn, Ending.EXCUSED, 0)
        assert device.credit.balance == 10 * UNIT
        turn = choice.begin(fleet, 0, earlier=turn.spent)
    choice.end(turn, ending, 0)
    assert device.credit.balance == (10 + gain) * UNIT


@pytest.mark.parametrize("seed", range(20))
def test_prompts_side_by_side_never_pay_more_than_their_purses_and_the_credit(seed):
    """The relay has a few calls excused over and over, while the others' draws drain the pool."""
    device, dice = Device(100), random.Random(seed)
    choice, fleet, paid = device.choice, device.fleet, 0
    held = [choice.begin(fleet, 0) for _ in range(3)]
    for count in range(len(held) + 1, 40):
        turn = choice.begin(fleet, 0)
        for _ in range(dice.randrange(12)):
            choice.draw(fleet, turn, Need.DECLINED if seed % 2 else Need.FAILED, 0)
            place = dice.randrange(len(held))
            choice.end(held[place], Ending.EXCUSED, 0)
            held[place] = choice.begin(fleet, 0, earlier=held[place].spent)
        choice.end(turn, dice.choice([*Ending]), 0)
        paid += turn.paid
        assert paid + device.credit.balance <= 3 * UNIT * count + CEILING


@pytest.mark.parametrize("size", SIZES[2:])
def test_the_bound_is_tight_and_a_relay_that_passes_it_is_named(size):
    device, play = Device(size), spending(UNIT)
    assert Stop.UNPAID not in [device.prompt(lambda _, t: play(device, t)) for _ in range(300)]
    assert device.odds * size / 300 > 2.2
    stops = [device.prompt(lambda drawn, _: Need.FAILED) for _ in range(3)]
    assert stops[-1] is Stop.UNPAID


@pytest.mark.parametrize("size", SIZES)
def test_cutting_answers_for_an_app_to_retry_ends_in_a_pause(size):
    device = Device(size)
    stops = [device.prompt(lambda *_: Ending.LOST) for _ in range(20)]
    assert stops.index(Stop.UNPAID) == 19


def test_failing_the_draws_made_ahead_is_paid_for():
    device, seen = Device(5000), 0
    while not device.credit.paused:
        for machine in device.choice.draw_ahead(device.fleet):
            device.fleet.fail(machine, 0)
        device.prompt(lambda *_, odd=seen % 2: Need.FAILED if odd else Ending.ANSWERED)
        seen += 1
    assert device.odds * 5000 <= 3 * seen + 18 + 8


@pytest.mark.parametrize(
    ("size", "minimum"), [(2, 1), (3, 1), (3, 2), (12, 2), (100, 2), (5000, 2)]
)
def test_a_third_of_the_fleet_may_be_down(size, minimum):
    device = Device(size, minimum)
    for device.now in range(0, 20_000, 5):
        drawn = device.prompt(lambda drawn, _: Ending.ANSWERED if drawn % 3 else Need.FAILED)
        assert not isinstance(drawn, Stop)


@pytest.mark.parametrize("size", SIZES)
def test_a_fleet_that_declines_everything_leaves_credit(size):
    device = Device(size)
    for device.now in range(200):
        assert device.prompt(lambda *_: Need.DECLINED) is not Stop.UNPAID
    assert device.credit.balance > 3 * UNIT


@pytest.mark.parametrize(("size", "minimum"), [(2, 1), (3, 1), (4, 2), (5, 2), (6, 2), (12, 2)])
@pytest.mark.parametrize("batch", [9, 64, 200, 2000])
def test_a_batch_that_meets_full_nodes_can_still_leave_one_that_fails(size, minimum, batch):
    device = Device(size, minimum)
    choice, fleet = device.choice, device.fleet
    turns = [choice.begin(fleet, 0) for _ in range(batch)]
    at = {turn: choice.draw(fleet, turn, Need.FIRST, 0) for turn in turns}
    for turn in 2 * turns:  # Machine 0 holds its prompts, and the others are busy.
        if at[turn] and not isinstance(drawn := choice.draw(fleet, turn, Need.BUSY, 0), Stop):
            at[turn] = drawn
    fleet.fail(0, 0)
    again = [choice.draw(fleet, turn, Need.FAILED, 0) for turn in turns if not at[turn]]
    assert again or batch < 64
    assert Stop.UNPAID not in again


@pytest.mark.parametrize("size", [2, 3, 4, 12])
def test_a_batch_can_leave_a_machine_whose_model_is_down(size):
    device = Device(size)
    choice, fleet = device.choice, device.fleet
    turns = [choice.begin(fleet, 0) for _ in range(60)]
    declined = [turn for turn in turns if choice.draw(fleet, turn, Need.FIRST, 0) == 0]
    fleet.fail(0, 0)
    again = {choice.draw(fleet, turn, Need.DECLINED, 0) for turn in declined}
    assert again
    assert again <= set(range(1, size))


def test_passing_over_empty_queues_leaves_credit_for_longer_ones():
    device = Device(3)
    choice, fleet = device.choice, device.fleet
    for _ in range(50):
        device.prompt(lambda *_: Need.NEXT)
        assert device.credit.balance > CEILING // 2
    device.account.change(lambda credit: credit.plus(CEILING * 3 // 4 - credit.balance))
    turn = choice.begin(fleet, 0)
    choice.draw(fleet, turn, Need.FIRST, 0)
    assert choice.draw(fleet, turn, Need.NEXT, 0) is Stop.SPARED
    assert not isinstance(choice.draw(fleet, turn, Need.BUSY, 0), Stop)


@pytest.mark.parametrize("size", SIZES)
def test_any_number_of_prompts_at_once_leaves_the_stored_credit_alone(size):
    device = Device(size)
    choice, fleet = device.choice, device.fleet
    turns = [choice.begin(fleet, 0) for _ in range(500)]
    assert not any(isinstance(choice.draw(fleet, turn, Need.FIRST, 0), Stop) for turn in turns)
    assert device.credit == Credit(1)
    for turn in turns:  # The relay restarts.
        choice.end(turn, Ending.LOST, 0)
    assert not isinstance(device.prompt(lambda *_: Ending.ANSWERED), Stop)


def with_leases(size, count):
    device = Device(size)
    for live in range(count):
        turn = device.choice.begin(device.fleet, 0, leases=live)
        device.choice.draw(device.fleet, turn, Need.FIRST, 0)
        device.choice.end(turn, Ending.ANSWERED, 0)
    return device


def move(device, live, draws=1):
    """Whether a turn whose lease's machine has failed can pay for so many draws."""
    turn = device.choice.begin(device.fleet, 0, leased=True, leases=live)
    turn.tried.add(0)
    drawn = [device.choice.draw(device.fleet, turn, Need.FAILED, 0) for _ in range(draws)]
    return Stop.UNPAID not in drawn


@pytest.mark.parametrize("size", SIZES)
def test_savings_move_half_of_all_leases_and_keep_the_bound(size):
    device = with_leases(size, 200)
    assert all(move(device, 200) for _ in range(100))
    assert device.credit == Credit(1)
    assert not all(move(device, 200) for _ in range(400))
    assert device.odds <= (3 * 200 + 18) / size + 1e-9


def test_savings_pay_for_one_draw_of_a_later_turn_and_end_with_the_leases():
    assert not move(with_leases(100, 200), 200, draws=19)
    device = with_leases(100, 200)
    assert sum(move(device, 1) for _ in range(30)) == 20
    device = with_leases(100, 200)
    turn = device.choice.begin(device.fleet, 0, leases=200)
    assert not device.choice.charge(device.fleet, turn, 4, 0)


def test_draws_are_uniform_among_those_left():
    fleet, numbers = Fleet(7), iter(range(4))
    fleet.fail(2, 0)
    assert {fleet.pick(lambda _: next(numbers), {0, 2, 5}) for _ in range(4)} == {1, 3, 4, 6}


def test_the_pause_doubles_to_an_hour_and_no_clock_makes_it_longer():
    credit, now, pauses = Credit(1, 0), 10**9, []
    for _ in range(11):
        credit = credit.pausing(now)
        pauses.append(credit.pause)
        assert credit.at(now + credit.pause - 1).paused
        assert not credit.at(0).at(credit.pause).paused
        now += credit.pause
        credit = credit.at(now)
        assert (credit.paused, credit.balance) == (False, REFILL)
    assert pauses == [10, 20, 40, 80, 160, 320, 640, 1280, 2560, LONGEST_PAUSE, LONGEST_PAUSE]
    assert credit.at(now + MEMORY).pausing(now + MEMORY).pause == 10


def test_what_an_answer_earns():
    earned = [
        earning(Fleet(*fleet)) for fleet in [(2, 1), (3, 1), (12, 1), (2, 2), (3, 2), (12, 6)]
    ]
    assert earned == [3000, 2000, 3000, 1000, 1500, 2000]


def test_names_that_share_a_machine_or_a_backend_are_one():
    def node(name, machine, *backends):
        return Node(name, machine * 32, backends=tuple(backend * 32 for backend in backends))

    roster = [node("a", "1", "7"), node("b", "2", "8"), node("c", "3"), node("d", "3")]
    roster += [node("e", "4", "7", "8"), node("f", "5")]
    assert machines(roster) == [("a", "b", "e"), ("c", "d"), ("f",)]


@pytest.mark.parametrize("case", vector("choice"), ids=lambda case: case["name"])
def test_the_vectors(case):
    assert play(case) == case["steps"]
