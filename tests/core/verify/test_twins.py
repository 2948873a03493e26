"""No restarts, delays, sleep or clock changes frame a machine. The vectors have single cases."""

import random

from underseal_core.verify.twins import Attested, Moment, Sighting, find


def sightings(chance, gateways, names, restart):
    """Each gateway restarts now and then. The relay picks one, and delays both ways at will."""
    lives = [[(-chance.uniform(0, 9999), chance.randbytes(16))] for _ in range(gateways)]
    for life in lives:
        life += sorted((chance.uniform(0, 600), chance.randbytes(16)) for _ in range(restart))
    asleep, woken = sorted(chance.uniform(0, 600) for _ in range(2))
    set_at = chance.uniform(0, 600)
    # Setting the clock back by just the time slept is the one case that no device can notice.
    step = chance.choice([0, 5, -3600, 86400])
    rate = chance.uniform(0.995, 1.005)

    def moment(real):
        awake = min(real, asleep) + max(real - woken, 0)
        return Moment(awake * rate, real * rate + step * (real > set_at))

    for _ in range(8):
        sent = chance.uniform(0, 600)
        made = sent + chance.choice([0.01, 1, 100])
        received = made + chance.choice([0.01, 1, 100])
        began, run = max(each for each in chance.choice(lives) if each[0] <= made)
        yield Sighting(run, made - began, moment(sent), moment(received), names, Attested(b"", b""))


def caught(gateways, names, restart):
    chance = random.Random(1)
    return sum(bool(find("", [*sightings(chance, gateways, names, restart)])) for _ in range(1500))


def test_a_machine_with_a_gateway_for_each_name_is_never_accused():
    assert [caught(names, names, restart=4) for names in (1, 2, 3)] == [0, 0, 0]


def test_one_gateway_too_many_is_often_caught_even_so():
    assert caught(2, 1, restart=0) > 1000
    assert caught(3, 2, restart=0) > 400


def test_a_machine_of_many_names_is_judged_in_quadratic_time():
    class Counted(list):
        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    blank, ticks = Attested(b"", b""), [Moment(n, n) for n in range(100)]
    sightings = Counted(
        Sighting(bytes([n]), 0, ticks[2 * n], ticks[2 * n + 1], 50, blank) for n in range(50)
    )
    sightings.passes = 0
    assert find("a", sightings) is None
    assert sightings.passes <= 2 * 50
