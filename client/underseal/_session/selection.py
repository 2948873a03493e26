"""One prompt's draws: the state machine chooses, and challenges find out whether it chose well."""

import time
from contextlib import suppress

from underseal._session.kept import Kept
from underseal._session.leases import Leases
from underseal._session.relay import NodeDown, Silent
from underseal._session.roster import Candidates, Roster, listed, shuffled, too_few
from underseal._session.survey import any_node
from underseal._session.verification import AT_ONCE, LONG_AGO, Verifier, clearest
from underseal_core import minimal
from underseal_core.choice import Choice, Ending, Need, Stop, Turn
from underseal_core.choice.credit import CEILING, UNIT
from underseal_core.errors import Error, StateError, VerificationError
from underseal_core.verify.log import Head
from underseal_core.verify.node import VerifiedNode

# A model is called unknown only on evidence this recent, as it may have just been published.
RECENT = 30.0
RESTART_WAIT = 5.0  # How long a service's only machine gets to come back.


class Selection:
    def __init__(
        self,
        roster: Roster,
        verifier: Verifier,
        model: str,
        deadline: float,
        leased: str | None = None,
        leases: Leases | None = None,
        kept: Kept | None = None,
    ) -> None:
        # From an earlier call of this prompt, and after `end` for the next. A relay can have a call
        # excused at no cost, so that must not give it another draw.
        self.kept = kept
        self.leased = leased  # The node that an earlier turn of the conversation drew.
        self._leases = leases
        self._roster = roster
        self._verifier = verifier
        self._cache = verifier.cache
        self._asked = model
        self.model = model  # As the release spells it, once a manifest is known.
        self._deadline = deadline
        self._needed = verifier.cache.service.min_nodes
        self._candidates = Candidates([], 1)
        self._turn: Turn | None = None
        self._errors: list[Error] = []
        self._failed: set[str] = set()  # The names that failed this prompt.
        self._siblings: list[str] = []  # Other names of the machine that was drawn last.
        self.drawn: str | None = None  # The name being tried.

    @property
    def alone(self) -> bool:
        """Whether no other node could serve."""
        return len(self._candidates.machine_of) == 1

    @property
    def troubled(self) -> bool:
        """Whether a node has failed this prompt, other than by its own sealed word."""
        return bool(self._errors)

    @property
    def _choice(self) -> Choice:
        return self._roster.choice(self.model)

    async def first(self) -> VerifiedNode:
        """Returns the first node to send to."""
        newest = self._cache.history.newest()
        if newest and listed(newest) and not newest.lacks_roster:
            self._candidates = await self._candidates_now(newest)
            await self._look_first()
            self._begin()
            if self.kept:
                drawn = self._upheld(self.kept.name, self.kept.among)
            else:
                drawn = self._adopt(self.leased) if self.leased else None
        else:
            drawn = await self._start()
        node = await self._next(Need.FIRST, drawn)
        assert node is not None
        return node

    async def another(self, need: Need) -> VerifiedNode | None:
        """Returns another node. Only a draw that the prompt can do without may give none."""
        return await self._next(need, None)

    async def again(self, name: str, since: float = LONG_AGO) -> VerifiedNode | Error:
        """Verifies a node that is drawn already."""
        began, silences = time.monotonic(), 0
        while True:
            result = (await self._verifier.check(name, since, self._deadline)).result
            if isinstance(result, VerifiedNode) and not self._turn:
                self._spell(result.head)
            if isinstance(result, VerifiedNode) and not self._roster.serves(result, self.model):
                if since == LONG_AGO:  # It may have only just got its model.
                    since = began - RECENT
                    continue
                return VerificationError("model", f"node {name} does not serve {self.model!a}")
            silences += isinstance(result, Silent)
            down = isinstance(result, NodeDown) and time.monotonic() < began + RESTART_WAIT
            if not (self.alone and (down or (isinstance(result, Silent) and silences < 3))):
                return result
            await self._verifier.relay.runtime.sleep(0.25)

    def failed(self, name: str, error: Error | None, *, absent: bool = True) -> None:
        """Notes that a node failed. Its machine is set aside once all its names have."""
        self._failed.add(name)
        if error:
            self._errors.append(error)
            self._roster.cause, self._roster.last_failure = str(error), time.monotonic()
        machine = self._candidates.machine_of.get(name)
        if machine is not None and self._failed.issuperset(self._candidates.groups[machine]):
            self._roster.fail(self._candidates, machine, absent=absent)

    def end(self, ending: Ending, answered_by: str | None = None) -> None:
        # An answer is not thrown away for this. The next draw on the credit reports it.
        with self._roster.lock, suppress(StateError):
            candidates = self._candidates
            if (machine := candidates.machine_of.get(answered_by or "")) is not None:
                candidates.answered(machine)
            if ending is Ending.LOST:
                self._roster.last_failure = time.monotonic()
                # Or a host that cuts its answers would keep its share, and use up the credit.
                machine = candidates.machine_of.get(self.drawn or "")
                # After another machine's failure, the loss may not be this one's doing.
                if machine is not None and self._failed < set(candidates.groups[machine]):
                    self._roster.fail(candidates, machine, absent=False)
            if self._turn:
                self._choice.end(self._turn, ending, _now())
        if self._turn and self.drawn:
            kept = Kept(self.drawn, self._turn.spent, self._candidates)
            self.kept = kept if ending is Ending.EXCUSED else None

    def _begin(self) -> Turn:
        live = self._leases.count() if self._leases else 0
        fleet, spent = self._candidates.fleet, self.kept.spent if self.kept else 0
        with self._roster.lock:
            self._turn = self._choice.begin(fleet, _now(), bool(self.leased), live, spent)
        return self._turn

    async def _candidates_now(self, newest: Head) -> Candidates:
        with suppress(VerificationError):
            return self._roster.candidates(newest, self._spell(newest))
        node = await any_node(self._verifier, time.monotonic() - RECENT, self._deadline)
        newest = self._cache.history.newest() or node.head
        return self._roster.candidates(newest, self._spell(newest))

    def _spell(self, head: Head) -> str:
        published = [model.name for release in head.manifest.releases for model in release.models]
        self.model = minimal.model_named(self._asked, published)
        return self.model

    async def _start(self) -> str | None:
        """Draws among the service file's names. That stands if it is cheap, once N is known."""
        names = sorted(set(self._cache.service.nodes))
        asked = shuffled(names, self._needed)
        results = await self._verifier.check_all(asked, LONG_AGO, self._deadline)
        if not any(isinstance(result, VerifiedNode) for result in results.values()):
            await self._any_other(names, results)
        newest = self._cache.history.newest()
        assert newest is not None
        candidates = self._candidates = await self._candidates_now(newest)
        turn = self._begin()
        for name, result in results.items():
            if isinstance(result, Error):
                self.failed(name, result)
        # The likeliest machine had this many of the names, so it was a draw among `among`.
        most = max(len(set(group).intersection(names)) for group in candidates.groups)
        among = len(names) // max(most, 1)
        cheap = among >= self._needed and candidates.fleet.size * UNIT <= among * turn.earns
        if not (cheap or candidates.fleet.size == 1):
            return None
        with self._roster.lock:
            paid = self._choice.charge(candidates.fleet, turn, among, _now())
        drawn = self._adopt(asked[0]) if paid else None
        return None if drawn in self._failed else drawn

    async def _any_other(self, names: list[str], results: dict[str, VerifiedNode | Error]) -> None:
        if len(names) > 1:
            await any_node(self._verifier, LONG_AGO, self._deadline, results)
            return
        # The only way in gets the patience of a service's only machine.
        self._candidates = Candidates([tuple(names)], 1)
        if isinstance(results[names[0]], NodeDown | Silent):
            results[names[0]] = await self.again(names[0])
        if isinstance(results[names[0]], Error):
            await any_node(self._verifier, LONG_AGO, self._deadline, results)

    def _adopt(self, name: str) -> str | None:
        machine = self._candidates.machine_of.get(name)
        if machine is None or self._turn is None:
            return None
        self._turn.tried.add(machine)
        self._siblings = [other for other in self._candidates.groups[machine] if other != name]
        return name

    def _upheld(self, name: str, among: Candidates) -> str | None:
        """Takes up a draw that was made from these or earlier machines."""
        carried = name if name == self.leased else self._candidates.carried(name, among)
        return self._adopt(carried) if carried else None

    async def _next(self, need: Need, name: str | None) -> VerifiedNode | None:
        while True:
            if name is None and not self._siblings:
                if need is Need.FAILED:
                    await self._look_first()
                stop = self._draw(need)
                if stop and need in (Need.BUSY, Need.NEXT, Need.DECLINED):
                    return None
                if stop:
                    if await self._follow_roster():
                        continue
                    raise await self._explain(stop)
            name = self.drawn = name or self._siblings.pop()
            result = await self._verified(name)
            if isinstance(result, VerifiedNode):
                earlier = self._candidates
                if not self._take_newest_roster():
                    return result
                name = self._upheld(name, earlier)
                continue
            self.failed(name, result)
            self._take_newest_roster()
            if self._siblings and len(self._errors) > AT_ONCE:
                self._siblings = []  # One machine of very many names must not hold a prompt up.
            name, need = None, Need.FAILED if need is Need.FIRST else need

    def _draw(self, need: Need) -> Stop | None:
        assert self._turn is not None
        with self._roster.lock:
            drawn = self._choice.draw(self._candidates.fleet, self._turn, need, _now())
        if isinstance(drawn, Stop):
            return drawn
        names = self._candidates.groups[drawn]
        self._siblings = list(names) if len(names) == 1 else shuffled(names, 4 * AT_ONCE)
        return None

    async def _verified(self, name: str) -> VerifiedNode | Error:
        """Verifies a node, and beside it as many other machines as `min_nodes` asks for."""
        if self._needed == 1:
            return await self.again(name)
        own = self._candidates.machine_of[name]
        asked, passing = [name], self._passing()
        while len(passing | {own}) < self._needed:
            others = self._unasked(passing | {own}, self._needed - len(passing | {own}))
            if not others:
                raise too_few(self._needed, len(passing), self._cause())
            results = await self._ask([*asked, *others], LONG_AGO)
            if isinstance(result := results.get(name), Error):
                return result
            # One that is about to expire has passed too, or it would be asked again without end.
            passed = {self._candidates.machine_of[each] for each in results.keys() - self._failed}
            asked, passing = [], passing | passed | self._passing()
        return await self.again(name)

    def _passing(self, since: float = LONG_AGO) -> set[int]:
        """Returns verified machines that serve the model, up to one more than are needed."""
        newest, found = self._cache.history.newest(), set[int]()
        for name, attempt in list(self._cache.latest.items()):
            if attempt.began < since:
                continue
            node, machine = self._cache.valid(name, newest), self._candidates.machine_of.get(name)
            if node and machine is not None and self._roster.serves(node, self.model):
                found.add(machine)
                if len(found) > self._needed:
                    break
        return found

    def _unasked(self, skipped: set[int], count: int) -> list[str]:
        if len(self._failed) > 3 * AT_ONCE:
            return []
        of, failed = self._candidates.machine_of, self._candidates.fleet.failed
        names = [name for name in of if of[name] not in skipped and name not in self._failed]
        return shuffled([name for name in names if of[name] not in failed] or names, count)

    async def _ask(self, names: list[str], since: float) -> dict[str, VerifiedNode | Error]:
        """Challenges nodes that were not drawn, and notes how they did."""
        results = await self._verifier.check_all(names, since, self._deadline)
        for name, result in results.items():
            if isinstance(result, Error):
                self.failed(name, result)
            elif not self._roster.serves(result, self.model):
                self.failed(name, VerificationError("model", f"no node serves {self.model!a}"))
            else:
                self._roster.passed(self._candidates, self._candidates.machine_of[name])
        return results

    async def _look_first(self) -> None:
        """After trouble, finds a node that passes before it draws, so that an outage is free."""
        if self._candidates.fleet.size == 1:
            return
        with self._roster.lock:
            credit = self._choice.credit(_now())
        low = credit.paused or credit.balance <= CEILING // 2
        if low and not await self._any_passes() and not await self._follow_roster():
            raise clearest(self._errors)

    async def _any_passes(self) -> bool:
        """Whether a node has passed since the last failure. It asks a likely one, and then many."""
        since = self._roster.last_failure
        if self._passing(since):
            return True
        likely = [self._candidates.groups[machine][0] for machine in self._passing()][:1]
        if since == LONG_AGO:
            likely = self._as_for_a_draw()
        for names in (likely, self._unasked(set(), AT_ONCE)):
            await self._ask([name for name in names if name not in self._failed], since)
            if self._passing(since):
                return True
        return not self._errors  # With no failure to report, the draw will find out.

    def _as_for_a_draw(self) -> list[str]:
        """Returns what the next draw will challenge. To ask more would show a low credit."""
        with self._roster.lock:
            drawn = self._choice.draw_ahead(self._candidates.fleet)[:1]
        names = [name for each in drawn for name in shuffled(self._candidates.groups[each], 1)]
        return [*names, *self._unasked(set(drawn), self._needed - 1)]

    async def _follow_roster(self) -> bool:
        """Moves to a newer roster, if nodes failed for being gone from it."""
        known = self._candidates.machine_of
        if not self._passing() and (others := set(self._cache.service.nodes) - known.keys()):
            await self._verifier.check_all(shuffled([*others], AT_ONCE), LONG_AGO, self._deadline)
        return self._take_newest_roster()

    def _take_newest_roster(self) -> bool:
        """Says whether the model's machines have changed. Nothing is refunded."""
        newest = self._cache.history.newest()
        try:
            candidates = self._roster.candidates(newest, self.model) if newest else None
        except VerificationError:
            return False
        if candidates is None or candidates is self._candidates:
            return False
        self._candidates, self._failed, self._siblings = candidates, set(), []
        self.drawn = None
        if self._turn and self._turn.earns:
            self._turn.tried.clear()
        elif self._turn:
            self._begin()
        return True

    async def _explain(self, stop: Stop) -> Error:
        fleet, cause = self._candidates.fleet, self._cause()
        if stop is Stop.EXHAUSTED:
            left = fleet.size - len(self._turn.tried if self._turn else ())
            if left and not self._passing():
                await self._ask(self._unasked(set(), AT_ONCE), LONG_AGO)
            if left and self._passing():
                return too_few(self._needed, left, cause)
            return clearest(self._errors)
        if self._errors and not await self._any_passes():  # It is down, and nobody is steering.
            return clearest(self._errors)
        with self._roster.lock:
            credit = self._choice.credit(_now())
        return VerificationError(
            "node",
            "too many draws have failed, so the relay could be steering this client to a node of "
            f"its choice; more credit comes in {max(credit.since + credit.pause - _now(), 1)} s"
            + (f"; the last cause: {cause}" if (cause := cause or self._roster.cause) else ""),
        )

    def _cause(self) -> str:
        return str(self._errors[-1]) if self._errors else ""


def _now() -> int:
    return int(time.time())
