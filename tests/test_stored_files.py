"""What commit 10234b1 stored still opens, and today's code carries on from it.

That commit's own code wrote `stored/10234b1`. Its log lists the nodes `one` and `two`, releases
`bad` and `good`, publishes a token key and revokes `bad`. The monitor and the client saw all of
that, and the wallet holds two tokens and an unfinished batch. One token is spent, in SQLite
and in Valkey. The keys guard nothing.
"""

import shutil
import time
from datetime import date
from functools import partial

import pytest
from msgspec.structs import replace

from support.compose import REGISTRY
from support.data import ROOT
from support.publishing import size_in_force
from support.stored import stored_tokens
from support.tokens import outcome
from underseal._state.history import History
from underseal._state.wallet import Wallet
from underseal_core.errors import ConfigError, FormatError, Refusal, StateError, VerificationError
from underseal_core.protocol.gateway_config import GatewayConfig, LogConfig
from underseal_core.protocol.manifest import Node
from underseal_core.release_log import entries
from underseal_core.tlog import note, tiles
from underseal_core.tokens import headers
from underseal_core.verify import log
from underseal_core.verify.witnesses import policy_of
from underseal_gateway.evidence.log import Log
from underseal_gateway.tokens import redeemer
from underseal_net.monitor.monitor import Monitor
from underseal_net.storage.files import load_toml
from underseal_publisher.issuer import keys
from underseal_publisher.issuer.accounts import Account, Accounts
from underseal_publisher.log import edits
from underseal_publisher.log.ledger import Ledger
from underseal_publisher.log.publisher import Publisher
from underseal_publisher.log.server import serving
from underseal_publisher.witness.witness import Witness
from underseal_relay import config as relay_config

NODES = Node("one", "1" * 32), Node("two", "2" * 32)
THIRD = Node("three", "3" * 32, ("good",))


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/10234b1", tmp_path / "stored")


@pytest.fixture
def publisher(stored):
    return Publisher(stored / "publisher")


def add_third(publisher):
    return publisher.update(partial(edits.add_nodes, [THIRD]))


def revoked_release(publisher):
    second = tiles.entries((publisher.log_directory / "tile/entries/000.p/2").read_bytes())[1]
    return entries.read(second).manifest().releases[0]


def names(manifest):
    return [release.name for release in manifest.releases]


async def head_of(publisher):
    """As a gateway staples it and a client verifies it."""
    async with serving(publisher.log_directory, "127.0.0.1:0") as listener:
        follower = Log(LogConfig(listener.url, publisher.vkey))
        await follower.refresh()
    return log.verify(follower.evidence, publisher.service().log, int(time.time()))


def test_the_publisher_and_its_witness_go_on_with_the_log(publisher):
    before = publisher.manifest()
    assert (before.version, names(before), before.nodes) == (1, ["good"], NODES)
    assert keys.signer_of(publisher, before.tokens.keys[0])
    publisher.update(lambda manifest: manifest)
    assert (size_in_force(publisher), publisher.manifest()) == (5, before)

    add_third(publisher)
    assert size_in_force(publisher) == 6
    assert publisher.manifest() == replace(before, version=2, nodes=(*NODES, THIRD))
    with pytest.raises(ConfigError, match="a revoked one never comes back"):
        publisher.update(partial(edits.add_release, revoked_release(publisher)))


async def test_a_gateway_says_what_a_log_of_version_1_needs(publisher):
    with pytest.raises(FormatError, match=r"version 1.*`underseal-publisher release`"):
        await head_of(publisher)


@pytest.mark.parametrize(("state", "first"), [("new", 0), ("monitor", 5)])
async def test_a_monitor_finds_nothing_wrong(stored, publisher, state, first):
    add_third(publisher)
    said = []
    async with serving(publisher.log_directory, "127.0.0.1:0") as listener:
        trust = publisher.service().log
        await Monitor(trust, listener.url, REGISTRY, stored / state, said.append).check(time.time)
    assert said[0].startswith(f"entry {first}: + node")
    assert [line for line in said if line.startswith("entry 5")] == [
        f"entry 5: + node three on hardware {'3' * 32}, serving good"
    ]
    assert said[-1].startswith("ok: 6 entries")


def relist_revoked(publisher):
    """Does what only a dishonest publisher would."""
    manifest = publisher.manifest()
    entry, roster = replace(
        manifest, releases=(*manifest.releases, revoked_release(publisher))
    ).encode()
    ledger = Ledger(publisher.log_directory, publisher.directory / "private")
    with ledger.locked() as tip:
        ledger.add_roster(roster)
        ledger.append(publisher._signer, tip, entry, tip.revoked)
    publisher.cosign().require()


async def test_the_monitor_remembers_the_revocation(stored, publisher):
    relist_revoked(publisher)
    said = []
    async with serving(publisher.log_directory, "127.0.0.1:0") as listener:
        trust = publisher.service().log
        with pytest.raises(VerificationError, match="first in entry 5"):
            await Monitor(trust, listener.url, REGISTRY, stored / "monitor", said.append).check(
                time.time
            )
    assert any("FINDING" in line and "was revoked" in line for line in said)


async def test_the_client_catches_up_and_a_revoked_release_stays_revoked(stored, publisher):
    history = partial(History, publisher.service().log, stored / "client")
    known = history().newest()
    assert (known.size, known.manifest, known.roster) == (5, publisher.manifest(), NODES)

    add_third(publisher)
    relist_revoked(publisher)
    head = await head_of(publisher)
    assert names(head.manifest) == ["good", "bad"]
    for newest in (history().observe(head, {}), history().newest()):
        assert (newest.size, names(newest.manifest)) == (7, ["good"])
        assert newest.roster == (*NODES, THIRD)


def test_the_wallets_tokens_are_still_good(stored, publisher):
    live = add_third(publisher).tokens
    wallet = Wallet(stored / "wallet", live, lambda: int(time.time()))
    assert len(wallet.begin(live.keys[0], 9, b"account")) == 1
    tokens = {wallet.take(), wallet.take()}
    assert len(tokens) == 2
    assert all(redeemer.verified(headers.authorization(token), live) for token in tokens)


def test_the_service_file_and_the_relays_configuration_open(stored, publisher):
    service = publisher.service()
    assert (service.relays, service.nodes) == (("https://relay.example",), ("one", "two"))
    assert service.issuer
    assert policy_of(service.log).logs[0].key == publisher.key
    relay = relay_config.load(stored / "relay/relay.toml")
    assert (relay.config.workers, list(relay.config.nodes)) == (2, ["node-1"])
    assert relay.credential == "0123456789abcdef" * 4
    assert relay.server_tls()


async def test_a_gateways_configuration_opens_and_a_spent_token_stays_spent(stored, publisher):
    config = load_toml(stored / "gateway/gateway.toml", GatewayConfig)
    assert ([model.name for model in config.models], config.log.key) == (["smol"], publisher.vkey)
    tokens = replace(config.tokens, sqlite=str(stored / "gateway/spent.sqlite"))
    gateway = redeemer.Redeemer(tokens, None, config.log.key)
    await gateway.start()
    live, held = stored_tokens(stored)
    assert sorted([await outcome(gateway, token, live) for token in held]) == [
        "honoured",
        "token_spent",
    ]
    await gateway.close()


def test_a_witness_remembers_what_it_cosigned(stored, publisher):
    witness, now = Witness(stored / "witness"), int(time.time())
    signed = (publisher.log_directory / "checkpoint").read_bytes()
    assert witness.add_checkpoint(b"old 0\n\n" + signed, now) == (409, b"5\n")
    status, line = witness.add_checkpoint(b"old 5\n\n" + signed, now)
    assert (status, witness.key.verify(note.parse(signed + line))) == (200, now)


def test_accounts_keep_their_keys_quotas_and_use(stored, publisher):
    api_keys = dict(line.split() for line in (stored / "api-keys").read_text().splitlines())
    then = 20_000 * 86400
    with Accounts(keys.folder(publisher)) as accounts:
        assert accounts.list(then) == [
            Account("gone", 10, None, 10, True),
            Account("monthly", 500, 30, 400, False),
            Account("shop", 1000, None, 872, False),
        ]
        with pytest.raises(Refusal, match="revoked"):
            accounts.authenticate(api_keys["gone"])
        assert accounts.charge(api_keys["shop"], b"first", 128, then) == 128  # A repeat is free.
        assert accounts.charge(api_keys["shop"], b"second", 999, then) == 872
    with Accounts(keys.folder(publisher)) as accounts:
        assert accounts.usage() == {
            "monthly": {None: 100},
            "shop": {None: 128, date(2024, 10, 4): 872},
        }


def test_a_backup_made_after_the_upgrade_is_known_for_a_copy(publisher, tmp_path):
    publisher.cosign()
    with pytest.raises(StateError, match="restored or copied"):
        Publisher(shutil.copytree(publisher.directory, tmp_path / "backup")).cosign()
