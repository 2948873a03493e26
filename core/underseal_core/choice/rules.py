"""What a draw costs and who pays.

A draw among k of N machines gives each a chance of 1/k and costs N/k. So whatever the relay does,
one machine can expect no more prompts than the total paid, divided by N. Each prompt brings a
purse of at most 3, and the stored credit adds at most 18.

The purses of the prompts under way are pooled in memory. Any number of them can therefore run at
once, and the stored credit changes only when something fails.

A node that stops moves all its leases at once, which the credit alone cannot pay for. So what the
ceiling cuts off is saved for those moves, up to one purse for each live lease.
"""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from underseal_core.choice.credit import CEILING, UNIT, Account, Credit
from underseal_core.choice.fleet import Below, Fleet

AHEAD = 8  # Draws made early, so that their machines can be verified before they are needed.


class Need(StrEnum):
    """Why a draw is wanted. One that the prompt can do without must leave a reserve."""

    FIRST = auto()
    FAILED = auto()  # The last machine failed, for all that the client can tell.
    DECLINED = auto()  # It said under seal that it cannot serve. The app could be given that.
    BUSY = auto()  # The prompt could queue there.
    NEXT = auto()  # It could be first in a queue, so the credit is kept for longer ones.


_RESERVES = {Need.DECLINED: CEILING // 3, Need.BUSY: CEILING // 2, Need.NEXT: CEILING * 3 // 4}


class Ending(StrEnum):
    ANSWERED = auto()  # The answer was whole, or still flowing when the app left.
    EXCUSED = auto()  # The relay as a whole failed, or the app left before anything was late.
    LOST = auto()


class Stop(Enum):
    """Why there is no draw."""

    EXHAUSTED = auto()  # Too few machines are left that this prompt has not tried.
    SPARED = auto()  # It could be done without, and the credit is low.
    UNPAID = auto()


@dataclass(eq=False)
class Turn:
    """One prompt's draws."""

    earns: int
    purse: int
    last_chance: bool  # It began with no credit, so losing it starts a pause.
    leased: bool = False
    spent: int = 0  # What left its purse in calls that were excused, even for others' draws.
    tried: set[int] = field(default_factory=set)
    paid: int = 0
    ended: bool = False


def earning(fleet: Fleet) -> int:
    """Returns what a whole answer earns: 3 at most, and within the bound of `min_nodes`."""
    # Of two machines one must be able to fail, and no rule can tell that from steering.
    most = 3 * UNIT if fleet.size == 2 else min(3 * UNIT, 2 * UNIT * fleet.size // 3)
    return max(min(most, _cost(fleet, fleet.minimum)) if fleet.minimum > 1 else most, UNIT)


def _cost(fleet: Fleet, among: int) -> int:
    return -(-UNIT * fleet.size // among)


class Choice:
    def __init__(self, account: Account, below: Below) -> None:
        self._account = account
        self._below = below
        self._pool = 0  # What is left of the purses.
        self._purses = 0
        self._savings = 0

    def credit(self, now: int) -> Credit:
        return self._account.change(lambda credit: credit.at(now))

    def begin(
        self, fleet: Fleet, now: int, leased: bool = False, leases: int = 0, earlier: int = 0
    ) -> Turn:
        """`leased` says that the prompt continues a lease, and `leases` how many are live.

        A prompt that is sent again goes on with its purse, less what it spent `earlier`.
        """
        self._savings = min(self._savings, leases * earning(fleet))
        # With one machine there is nowhere to be steered to. A lease earns on its first turn
        # alone, or a relay could save up on its later ones, and break it until it liked the draw.
        if fleet.size <= 1 or leased:
            return Turn(0, 0, last_chance=False, leased=leased)
        credit, earns = self.credit(now), earning(fleet)
        purse = 0 if credit.paused else max(earns - earlier, 0)
        turn = Turn(earns, purse, credit.balance < UNIT, spent=earlier)
        self._pool += turn.purse
        self._purses += turn.purse
        return turn

    def draw(self, fleet: Fleet, turn: Turn, need: Need, now: int) -> int | Stop:
        """Draws a machine that this prompt has not tried, and pays for it."""
        if fleet.size - len(turn.tried) < fleet.minimum:
            return Stop.EXHAUSTED
        if fleet.size == 1:
            turn.tried.add(0)
            return 0
        if need is Need.FIRST and fleet.ahead:
            # The relay has seen its challenge, so it is paid for even if it has failed since.
            if not self.charge(fleet, turn, fleet.ahead[0][1], now):
                del fleet.ahead[0]
                return Stop.UNPAID
            machine, _ = fleet.ahead.pop(0)
            if machine not in fleet.failed:
                turn.tried.add(machine)
                return machine
        among = self._among(fleet, turn, now)
        if need in _RESERVES:
            # Against queues, the pool keeps what the prompts under way would need if one machine
            # failed or declined them all. The credit's reserve covers a few.
            holding = need is not Need.DECLINED and self._purses > CEILING // 2
            held = 2 * self._purses // fleet.size if holding else 0
            if not self._pay(turn, _cost(fleet, among), now, _RESERVES[need], held):
                return Stop.SPARED
        elif not self.charge(fleet, turn, among, now):
            return Stop.UNPAID
        machine = fleet.pick(self._below, turn.tried)
        turn.tried.add(machine)
        return machine

    def charge(self, fleet: Fleet, turn: Turn, among: int, now: int) -> bool:
        """Pays for a draw among so many machines, or else starts a pause."""
        if fleet.size <= 1 or self._pay(turn, _cost(fleet, among), now):
            return True
        self._account.change(lambda credit: credit.at(now).pausing(now))
        return False

    def draw_ahead(self, fleet: Fleet) -> list[int]:
        """Returns the machines of the next prompts' first draws, which are paid for when used."""
        among = fleet.count()
        while len(fleet.ahead) < AHEAD and among and _cost(fleet, among) <= earning(fleet):
            fleet.ahead.append((fleet.pick(self._below), among))
        return [machine for machine, _ in fleet.ahead]

    def end(self, turn: Turn, ending: Ending, now: int) -> None:
        """Settles a prompt. Only the first call for it counts."""
        if turn.ended or not turn.earns:
            return
        turn.ended = True
        self._purses -= turn.purse
        if ending is Ending.ANSWERED:
            self._pool += turn.earns - turn.spent - turn.purse
        elif ending is Ending.EXCUSED:
            unspent = min(max(turn.purse - turn.paid, 0), self._pool)
            self._pool -= unspent
            turn.spent += turn.purse - unspent
        else:
            self._pool -= turn.spent + turn.purse
        kept = min(max(self._pool, 0), self._purses)
        moved, self._pool = self._pool - kept, kept
        over = 0

        def settle(credit: Credit) -> Credit:
            nonlocal over
            credit = credit.at(now)
            over = max(credit.balance + moved - CEILING, 0)
            # Many answers cut at one stroke empty the credit, but only the next loss pauses.
            broke = turn.last_chance and credit.balance + moved < 0
            return (credit.pausing(now) if broke else credit).plus(moved)

        self._account.change(settle)
        self._savings += over

    def _among(self, fleet: Fleet, turn: Turn, now: int) -> int:
        """Decides which machines that failed get another chance, and counts those to draw among."""
        balance = self.credit(now).balance
        if balance > CEILING // 2:
            fleet.restore_due(now)
        among = fleet.count(turn.tried)
        # Only the upper half of the credit is spent on avoiding failures that may be over.
        spare = max(self._pool, turn.earns) + max(balance - CEILING // 2, 0)
        if among < fleet.minimum or _cost(fleet, among) > spare:
            fleet.restore_all(but=turn.tried)
        return fleet.count(turn.tried)

    def _pay(self, turn: Turn, cost: int, now: int, reserve: int = 0, held: int = 0) -> bool:
        # One draw a turn, or a relay could spend all the savings on steering one conversation.
        saved = min(self._savings, cost) if turn.leased and not turn.paid else 0
        short, paid = max(cost - saved - max(self._pool - held, 0), 0), False

        def withdraw(credit: Credit) -> Credit:
            nonlocal paid
            credit = credit.at(now)
            paid = credit.balance >= short and (not reserve or credit.balance > reserve)
            return credit.plus(-short) if paid else credit

        if short or reserve:
            self._account.change(withdraw)
            if not paid:
                return False
        self._savings -= saved
        self._pool -= cost - saved - short
        turn.paid += cost
        return True
