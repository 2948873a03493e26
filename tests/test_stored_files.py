"""What commit 10234b1 stored still opens, and today's code carries on from it.

That commit's own code wrote `stored/10234b1`. Its log lists the nodes `one` and `two`, releases
`bad` and `good`, publishes a token key and revokes `bad`. The monitor and the client saw all of
that, and the wallet holds two tokens and an unfinished batch. The keys guard nothing.
"""

import shutil
import time
from functools import partial

import pytest
from msgspec.structs import replace

from support.compose import REGISTRY
from support.data import ROOT
from support.publishing import size_in_force
from underseal._state.history import History
from underseal._state.wallet import Wallet
from underseal_core.errors import ConfigError, FormatError, VerificationError
from underseal_core.protocol.gateway_config import LogConfig
from underseal_core.protocol.manifest import Node
from underseal_core.release_log import entries
from underseal_core.tlog import tiles
from underseal_core.tokens import headers
from underseal_core.verify import log
from underseal_gateway.evidence.log import Log
from underseal_gateway.tokens import redeemer
from underseal_net.monitor.monitor import Monitor
from underseal_publisher.issuer import keys
from underseal_publisher.log import edits
from underseal_publisher.log.ledger import Ledger
from underseal_publisher.log.publisher import Publisher
from underseal_publisher.log.server import serving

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
