import pytest

from underseal_relay.addresses import Proxies, pack, subscriber
from underseal_relay.config import RelayConfig
from underseal_relay.rate import BURST_SECONDS, KEY_SECONDS, RateTable


@pytest.fixture
def table():
    table = RateTable()
    table.rotate(0)
    return table


def admitted(table, now, who=b"a", tries=100):
    return sum(table.admit(who, 8, now) for _ in range(tries))


def test_allows_a_burst_and_then_the_rate(table):
    assert admitted(table, 1) == 8 * BURST_SECONDS
    assert admitted(table, 2) == 8
    assert admitted(table, 2, b"b") == 8 * BURST_SECONDS
    assert admitted(table, 50) == 8 * BURST_SECONDS


def test_by_default_a_hundred_clients_behind_one_address_can_verify_twelve_nodes_at_once(table):
    rate, requests = RelayConfig(1, {}).rate, 100 * (12 * 4 + 1)
    assert all(table.admit(b"office", rate, 1) for _ in range(requests))


def test_a_crowd_of_spent_addresses_rarely_costs_a_bystander(table):
    for number in range(1000):
        table.admit(number.to_bytes(4), 0.01, 1)
    refused = sum(not table.admit(number.to_bytes(5), 1000, 1) for number in range(5000))
    assert refused < 10  # 0.3 is expected; with one cell for each address it would be 38.


def test_forgets_everything_once_a_period(table):
    def cells():
        return {index for index, cell in enumerate(table._cells) if cell}

    admitted(table, 1)
    before = cells()
    table.rotate(KEY_SECONDS - 1)
    assert cells() == before
    table.rotate(KEY_SECONDS)
    assert not cells()
    admitted(table, KEY_SECONDS)
    assert cells() != before


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("192.0.2.1", "::ffff:192.0.2.1", True),
        ("192.0.2.1", "192.0.2.2", False),
        ("::ffff:192.0.2.1", "::ffff:192.0.2.2", False),
        ("2001:db8:0:100::1", "2001:DB8:0:1ff:ffff::2", True),
        ("2001:db8:0:100::1", "2001:db8:0:200::1", False),
        ("fe80::1%eth0", "fe80::2", True),
    ],
)
def test_who_shares_an_allowance(one, other, same):
    assert (subscriber(pack(one)) == subscriber(pack(other))) == same


@pytest.mark.parametrize(
    ("peer", "fields", "client"),
    [
        ("192.0.2.9", ["192.0.2.1"], "192.0.2.9"),
        ("10.0.0.1", [], "10.0.0.1"),
        ("::ffff:10.0.0.1", ["192.0.2.1"], "192.0.2.1"),
        ("10.0.0.1", ["192.0.2.7, 192.0.2.1 , 10.255.255.255", "fd00::1"], "192.0.2.1"),
        ("10.0.0.1", ["192.0.2.1:5000"], "192.0.2.1"),
        ("10.0.0.1", ["[2001:db8::1]:5000"], "2001:db8::1"),
        ("10.0.0.1", ["192.0.2.7, unknown"], "10.0.0.1"),
        ("10.0.0.1", ["\udcff\0"], "10.0.0.1"),
    ],
)
def test_finds_the_client_behind_proxies(peer, fields, client):
    assert Proxies(["10.0.0.0/8", "fd00::/8"]).client(pack(peer), fields) == pack(client)
