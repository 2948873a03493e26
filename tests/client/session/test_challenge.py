"""One challenge at a time against real gateways: sizes, rosters, twins and other versions."""

import json
import time
import zlib
from base64 import b64decode
from contextlib import contextmanager

import pytest
from aiohttp import web
from msgspec.structs import replace

import underseal
from support.challenging import challenging
from support.service import CHAT, Standard, chat, meddling, prompts, refresh_logs
from underseal._state import directory
from underseal_core import bhttp
from underseal_core.attestation import quote
from underseal_core.errors import NetworkError, Refusal, VerificationError
from underseal_core.protocol import challenge, parcel
from underseal_core.protocol.evidence import statement_binding
from underseal_core.protocol.manifest import Node
from underseal_sandbox import Sandbox


@pytest.fixture
def pair():
    with Sandbox(nodes=2, relay_rate=0) as sandbox:
        yield sandbox


def fails(check, match=None):
    return pytest.raises(VerificationError, match=match, check=lambda error: error.check == check)


def list_more(sandbox, *nodes):
    sandbox.publisher.update(lambda m: replace(m, nodes=(*m.nodes, *nodes)))
    refresh_logs(sandbox)


def many(count, prefix="n"):
    return [Node(f"{prefix}{n}", f"{n:0128x}", (f"model-{n % 5}",)) for n in range(count)]


@contextmanager
def measuring(sandbox):
    """A relay that notes the size of each answer."""

    async def measure(post, request):
        body = await relay.fetch(post)
        relay.sizes.append(len(body))
        return web.Response(body=body, content_type="message/ohttp-res")

    with meddling(sandbox, measure) as relay:
        relay.sizes = []
        yield relay


@pytest.mark.parametrize("options", [{}, {"platform": "snp", "remote_backend": True}])
def test_a_further_node_costs_less_and_only_its_first_challenge_is_brief(options):
    with (
        Sandbox(nodes=2, **options) as pair,
        measuring(pair) as relay,
        challenging(relay) as verify,
    ):
        for name in ("node-1", "node-2", "node-2"):
            verify(name)
    first, further, again = relay.sizes
    assert further <= 10_000
    assert 1.2 * further < min(first, again) <= 24_000
    assert len({len(post.body) for post in relay.posts}) == 1


def test_a_client_that_lacks_a_part_asks_again_in_full(pair):
    with meddling(pair) as relay, challenging(relay) as verify:
        verify("node-1")
        list_more(pair, *many(1))
        assert len(verify("node-2").head.roster) == 3
    assert [post.node for post in relay.posts] == ["node-1", "node-2", "node-2"]


def test_so_does_one_whose_collateral_does_not_fit(pair, monkeypatch):
    def unfit(data, held, spare=None):
        return unpack(data, held, spare and replace(spare, collateral="{}"))

    unpack = parcel.unpack
    monkeypatch.setattr(parcel, "unpack", unfit)
    with meddling(pair) as relay, challenging(relay) as verify:
        verify("node-1")
        verify("node-2")
    assert (len(relay.posts), len(verify.passed)) == (3, 10)


def test_a_large_roster_is_fetched_sealed_and_kept(pair):
    list_more(pair, *many(5000))
    assert pair.parties["node-1"].log.evidence.roster is None
    with meddling(pair) as relay:
        with challenging(relay) as verify:
            assert len(verify("node-1").head.roster) == 5002
        with challenging(relay) as verify:
            verify("node-2")
            (release,) = pair.publisher.manifest().releases
            pair.publisher.update(lambda m: replace(m, releases=(replace(release, name="new"),)))
            refresh_logs(pair)
            assert verify("node-1").release.name == "new"
            assert len(relay.sealed) == 1

            list_more(pair, *many(1, "late"))
            assert len(verify("node-1").head.roster) == len(verify.history.newest().roster) == 5003
            assert len(relay.sealed) == 2


def test_a_relay_that_holds_back_the_roster_cannot_keep_a_removed_node_in_use(pair):
    async def no_roster(post, request):
        return None if post.is_challenge else web.Response(status=502)

    list_more(pair, *many(200))
    with meddling(pair) as relay, challenging(relay) as verify:
        size = verify("node-2").head.size
        pair.publisher.update(lambda m: replace(m, nodes=(m.nodes[0], *m.nodes[2:])))
        refresh_logs(pair)
        relay.meddle = no_roster
        with pytest.raises(NetworkError):
            verify("node-2")
        newest = verify.history.newest()
        assert (newest.size, newest.lacks_roster, len(newest.roster)) == (size + 1, True, 202)
        relay.meddle = None
        with fails("node", "does not list this machine"):
            verify("node-2")
        assert not verify.history.newest().lacks_roster


@pytest.mark.parametrize("data", [b"plain", zlib.compress(b'{"version":1,"nodes":[]}')], ids=len)
def test_another_roster_fails_the_node_check(sandbox, monkeypatch, data):
    async def wrong(path):
        return data

    list_more(sandbox, *many(200))
    monkeypatch.setattr(sandbox.parties["node-1"].log, "file", wrong)
    with meddling(sandbox) as relay, challenging(relay) as verify, fails("node", "the roster is"):
        verify("node-1")


def test_software_that_is_not_published_is_not_asked_for_the_roster():
    with Sandbox(fault="unpublished-release") as sandbox:
        list_more(sandbox, *many(200))
        with meddling(sandbox) as relay, challenging(relay) as verify, fails("release"):
            verify("node-1")
    assert not relay.sealed


def test_a_client_that_needs_both_tiles_and_a_roster_gets_both(sandbox, monkeypatch):
    with meddling(sandbox) as relay, challenging(relay) as verify:
        verify("node-1")
        with monkeypatch.context() as quickly:
            quickly.setattr("os.fsync", lambda _: None)
            quickly.setattr(sandbox.publisher, "require_newest", lambda: None)
            for size in range(256):
                sandbox.publisher.append(
                    lambda m, n=size: replace(m, nodes=(m.nodes[0], *many(1, f"n{n}")))
                )
        list_more(sandbox, *many(200))
        assert len(verify("node-1").head.roster) == len(verify.history.newest().roster) == 202
    assert len(relay.sealed) == 2


def test_twins_are_refused_for_good_with_their_statements_as_proof():
    with Sandbox(fault="twin-node", relay_rate=0) as sandbox, meddling(sandbox) as relay:
        with challenging(relay) as verify, fails("key", "gateways at once"):
            for _ in range(4):
                verify("node-1")
        assert "key" not in verify.passed
        with underseal.Client(relay.service) as client, fails("key", "kept as proof"):
            client.post(CHAT, json=chat())
        assert not prompts(sandbox)

    (path,) = directory.state_directory().glob("logs/*.twins-*.json")
    proof, runs = json.loads(path.read_bytes()), set()
    for sighting in proof["sightings"]:
        statement, raw = (b64decode(sighting["attested"][key]) for key in ("statement", "quote"))
        assert quote.parse(raw).report_data[:32] == statement_binding(statement)
        assert quote.parse(raw).hardware_id == proof["hardware_id"]
        runs.add(json.loads(statement)["run"])
    assert len(runs) == proof["runs"] > 1


def test_a_machine_may_run_a_gateway_for_each_of_its_names():
    with Sandbox(fault="twin-node", relay_rate=0) as sandbox, meddling(sandbox) as relay:
        (node,) = sandbox.publisher.manifest().nodes
        list_more(sandbox, replace(node, name="second"), replace(node, name="third"))
        sandbox.stop("node-1")
        sandbox.start("node-1")
        with challenging(relay) as verify:
            for _ in range(7):
                verify("node-1")
        with underseal.Client(relay.service) as client:
            relay.meddle = lambda *_: to("node-1")
            assert "marmalade" in client.post(CHAT, json=chat("marmalade")).text


async def to(node):
    return node


def test_a_restart_is_no_twin_and_a_statement_gives_its_age(sandbox):
    def statement():
        return json.loads(Standard(sandbox).evidence(bytes(32)).statement)

    with meddling(sandbox) as relay, challenging(relay) as verify:
        verify("node-1")
        old, stopped = statement(), time.monotonic()
        sandbox.stop("node-1")
        sandbox.start("node-1")
        time.sleep(0.05)
        verify("node-1")
    new = statement()
    assert old["run"] != new["run"]
    assert 50 <= new["age"] <= 1000 * (time.monotonic() - stopped)


def test_a_fork_under_the_publishers_own_witnesses_needs_trust_in_it():
    with Sandbox(fault="publisher-quorum") as sandbox:
        public = sandbox.plan.path("publisher-in-public") / "log/checkpoint"
        served = sandbox.publisher.log_directory / "checkpoint"
        (size, root), (its_size, its_root) = (
            path.read_text().split("\n")[1:3] for path in (public, served)
        )
        assert (size, root != its_root) == (its_size, True)
        with underseal.Client(sandbox.service) as client, fails("log", "trust_publisher"):
            client.verify()
        with underseal.Client(sandbox.service, trust_publisher=True) as client:
            assert client.verify().ok


def test_a_client_of_protocol_1_is_told_to_upgrade(shared):
    standard = Standard(shared)
    head = bhttp.RequestHead("POST", "https", "underseal.invalid", "/challenge", ())
    response = standard.post(standard.seal(bhttp.encode(head, bytes(32)), challenge.KEY.config)[0])
    assert (response.status_code, response.json()["code"]) == (426, "old_client")


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        (Refusal(400, "not_a_challenge", ""), "must upgrade the gateway"),
        (Refusal(426, "old_client", ""), "upgrade this client"),
    ],
)
def test_a_gateway_of_another_protocol_is_named(shared, monkeypatch, refusal, advice):
    def refuse(*_):
        raise refusal

    monkeypatch.setattr(challenge, "read", refuse)
    with underseal.Client(shared.service) as client, fails("hardware", advice):
        client.verify()
