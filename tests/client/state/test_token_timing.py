"""How many prompts an issuer can bring near a fetch, in simulated time and with no signatures."""

import random
from bisect import bisect_left
from contextlib import nullcontext, suppress
from functools import cache, partial
from itertools import count
from types import SimpleNamespace

import pytest

from support.tokens import CHALLENGE, EPOCH
from underseal._options import DEFAULT_TIMEOUT
from underseal._state import refill as refilling
from underseal._state import token_source, wallet
from underseal._state.refill import LOW, TICK, Refill
from underseal._state.token_source import BATCH, ShortBatch, TokenSource
from underseal_core.errors import QuotaExhausted, TokenError
from underseal_core.protocol.token_keys import MIN_LIFETIME, TokenKey, TokenKeys
from underseal_core.tokens import type2

NEAR = 59
SPENT, DOWN = "quota", "failure"


@cache
def key_of(week):
    """A key of the right form, whose id ends in another byte than the last week's."""
    moduli, start = count((1 << 2047) + (week << 32) + 1, 2), EPOCH + week * MIN_LIFETIME
    keys = (TokenKey(type2.encode_key(n), start, week) for n in moduli)
    return next(key for key in keys if key.id[-1] % 2 == week % 2)


class World:
    """A device, a log that rotates as often as it may, and an issuer that follows `policy`."""

    name = "the issuer"
    has_api_key = True

    def __init__(self, monkeypatch, directory, seed, policy):
        self.random, self.policy, self.directory = random.Random(seed), policy, directory
        self.now, self.prompts, self.fetches = EPOCH, [], []
        self.followed = set()  # The prompts that a fetch came soon after.
        self.granted, disk = None, {}
        stored = SimpleNamespace(
            path=directory / "wallet",
            read=lambda: disk.get("wallet"),
            write=partial(disk.__setitem__, "wallet"),
            locked=nullcontext,
        )
        monkeypatch.setattr(wallet, "_file_in", lambda _: stored)
        monkeypatch.setattr(wallet, "locked", lambda *_: nullcontext())
        monkeypatch.setattr(wallet, "secrets", SimpleNamespace(SystemRandom=lambda: self.random))
        monkeypatch.setattr(type2, "begin", lambda *_: None)
        monkeypatch.setattr(token_source, "_now", lambda: self.now)

    def keys(self):
        week = (self.now - EPOCH) // MIN_LIFETIME
        return TokenKeys(CHALLENGE, tuple(key_of(n) for n in (week, week - 1) if n >= 0))

    def account(self):
        return b"account"

    def issue(self, _, pending):
        self.fetches.append(self.now)
        if self.prompts and self.now - self.prompts[-1] <= NEAR:
            self.followed.add(len(self.prompts))
        self.now += self.random.randint(0, 15)
        self.fetches.append(self.now)
        self.granted = self.policy(self)
        if self.granted in (SPENT, DOWN):
            raise (QuotaExhausted if self.granted == SPENT else TokenError)("no")
        return [bytes(type2.TOKEN_SIZE)] * self.granted

    def program(self):
        source = TokenSource(self, self.directory)
        refill = Refill(source, self.keys)
        refill.begin()
        return source, refill

    def prompt(self, source):
        with suppress(TokenError):
            source.take(self.keys())
            self.prompts.append(self.now)

    def held(self):
        return wallet.balance_in(self.directory, self.now)

    def near(self):
        """Counts the prompts that came first after a fetch, and soon after it."""
        firsts = ((bisect_left(self.prompts, at), at) for at in self.fetches)
        return len({i for i, at in firsts if self.prompts[i:] and self.prompts[i] - at <= NEAR})


def last_each_time(size):
    return lambda world: SPENT if world.granted == size else size


POLICIES = {
    "honest": lambda _: BATCH,
    "one at a time": lambda _: 1,
    "one, then a failure": lambda world: DOWN if world.granted == 1 else 1,
    "one, called the last": last_each_time(1),
    "all but one, called the last": last_each_time(BATCH - 1),
    "only when empty": lambda world: DOWN if world.held() else BATCH,
    "the first batch alone": lambda world: DOWN if world.prompts else BATCH,
    "at random": lambda world: world.random.choice([DOWN, SPENT, SPENT, 1, 2, 30, BATCH]),
}


@pytest.fixture
def new_world(monkeypatch, tmp_path):
    return partial(World, monkeypatch, tmp_path)


@pytest.mark.parametrize("gaps", [(1, 5), (61, 900), (61, 900, 86400), (86400, 2 * MIN_LIFETIME)])
@pytest.mark.parametrize("policy", POLICIES)
def test_of_programs_that_send_one_prompt_one_in_128_is_near_a_fetch(new_world, policy, gaps):
    world = new_world(f"{policy} {gaps}", POLICIES[policy])
    for _ in range(400):
        world.prompt(world.program()[0])
        world.now += world.random.choice(gaps)
    assert world.prompts
    assert world.near() <= 1 + len(world.prompts) // 128
    assert len(world.followed) <= len(world.prompts) // 128


def test_an_honest_issuer_serves_every_such_program(new_world):
    world = new_world(0, POLICIES["honest"])
    for _ in range(400):
        world.prompt(world.program()[0])
        world.now += 100
    assert (len(world.prompts), world.near(), len(world.fetches)) == (400, 4, 2 * 4)


def run_for(world, ticks, prompts_at):
    """Runs one program, and returns the numbers of the ticks that fetched."""
    (source, refill), fetched = world.program(), []
    for tick in range(ticks):
        for _ in range(prompts_at(tick)):
            world.prompt(source)
        world.now, before = world.now + world.random.randint(*TICK), len(world.fetches)
        refill.tick()
        fetched += [tick] * (len(world.fetches) > before)
    return fetched


@pytest.mark.parametrize("policy", POLICIES)
def test_an_app_that_retries_without_pause_does_not_follow_the_refills(new_world, policy):
    world = new_world(policy, POLICIES[policy])
    (source, refill), marked = world.program(), 0
    for _ in range(20):
        refill.tick()
        sent = len(world.prompts)  # The wallet was empty, so only a fetch lets this one leave.
        world.prompt(source)
        marked += len(world.prompts) > sent and world.fetches[-1] == world.now
        world.now += wallet.REST[1]
        for _ in range(world.held()):
            world.prompt(source)
        world.now += wallet.REST[1]
    assert marked <= 1 + len(world.prompts) // 128


def test_an_issuer_that_tops_the_wallet_up_to_the_mark_sees_no_prompt_in_the_fetches(new_world):
    def to_the_mark(world):
        return max(LOW - world.held(), 0) or SPENT

    world = new_world(0, to_the_mark)
    assert run_for(world, 40, lambda tick: tick % 10 == 5) == list(range(6, 40))


@pytest.mark.parametrize("rate", [1, 30, 150])
def test_once_it_has_settled_a_running_client_fetches_by_the_clock_alone(new_world, rate):
    world = new_world(rate, POLICIES["honest"])
    source, refill = world.program()
    for tick in range(3000 // (rate + 10)):
        before = len(world.fetches)
        for _ in range(rate):
            source.take(world.keys())
        assert len(world.fetches) == before or tick < 2
        world.now += world.random.randint(*TICK)
        refill.tick()


@pytest.mark.parametrize("refusal", [DOWN, SPENT])
@pytest.mark.parametrize("prompts", [0, 1], ids=["may skip a rest", "may not"])
def test_an_issuer_cannot_keep_one_account_on_a_key_that_the_others_have_left(
    new_world, refusal, prompts
):
    world = new_world(0, lambda world: BATCH if world.now < key_of(1).not_before else refusal)
    source, _ = world.program()
    for _ in range(prompts):
        source.take(world.keys())
    keys = TokenKeys(CHALLENGE, (key_of(1), key_of(0)))  # Nobody rotates again.
    world.now = keys.next_rotation
    with pytest.raises(TokenError, match=r"^no$"):
        source.take(keys)


def test_a_wallet_that_is_filled_under_a_new_key_outlasts_the_old_one(new_world):
    world = new_world(0, POLICIES["honest"])
    source = TokenSource(world, world.directory)
    source.fill(world.keys(), 200)
    world.now = key_of(1).not_before
    keys = world.keys()
    source.fill(keys, 200)
    world.now, world.policy = keys.next_rotation, lambda _: DOWN
    for _ in range(200):
        source.take(keys)


def test_a_running_client_makes_no_prompt_wait_when_the_old_keys_tokens_end(new_world):
    world = new_world(0, POLICIES["honest"])
    source, refill = world.program()
    source.take(world.keys())  # No other may cut a rest short now.
    world.now = key_of(1).not_before
    for _ in range(2):
        refill.tick()
    keys, fetches = world.keys(), len(world.fetches)
    world.now = keys.next_rotation
    source.take(keys)
    assert len(world.fetches) == fetches


def test_a_short_batch_in_the_background_is_raised_by_the_next_prompt(new_world):
    world = new_world(0, POLICIES["one at a time"])
    source, _ = world.program()
    with pytest.raises(ShortBatch, match="the issuer signed only 1 of 128"):
        source.take(world.keys())
    assert source.take(world.keys())


@pytest.mark.parametrize("gaps", [(0,), (0, 0, 0, 1, 200), (600, 86400), (3 * MIN_LIFETIME,)])
@pytest.mark.parametrize("running", [True, False])
def test_with_an_honest_issuer_no_prompt_waits_for_more_than_one_rest(new_world, gaps, running):
    world = new_world(f"{gaps} {running}", POLICIES["honest"])
    source, refill = world.program()
    for _ in range(400):
        try:
            source.take(world.keys())
        except wallet.MustRest as rest:
            world.now += rest.seconds
            source.take(world.keys())
        world.now += (gap := world.random.choice(gaps))
        if not running:
            source, refill = world.program()
        elif gap >= TICK[0]:
            refill.tick()
    assert 2 * wallet.REST[1] <= DEFAULT_TIMEOUT


def test_a_tick_that_fell_due_while_the_program_was_frozen_is_skipped(monkeypatch):
    now, ticks, delays = [0.0], [], [0, 3600, 0.5, 5]

    def wait(seconds):
        if not delays:
            return True
        now[0] += seconds + delays.pop(0)
        return False

    monkeypatch.setattr(refilling, "time", SimpleNamespace(time=lambda: now[0]))
    stopped = SimpleNamespace(wait=wait)
    refilling._run(
        SimpleNamespace(begin=list, stopped=stopped, tick=lambda: ticks.append(len(delays)))
    )
    assert ticks == [3, 1]
