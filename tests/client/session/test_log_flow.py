"""The release log from publisher to client: revocation, lagging nodes, forks and upgrades."""

import asyncio
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from msgspec.structs import replace

import underseal
from support import wire
from support.service import CHAT, chat, meddling, prompts, refresh_logs, wait_until
from underseal._session import challenge
from underseal._state import directory
from underseal._state.token_source import TokenSource
from underseal_core.schema import digest
from underseal_core.verify import node as verifier
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox import Sandbox


@pytest.fixture
def pair():
    with Sandbox(nodes=2, relay_rate=0) as sandbox:
        yield sandbox


def renew(publisher, seconds=1):
    """Appends a manifest that differs only in its expiry."""

    def later(manifest):
        (release,) = manifest.releases
        return replace(manifest, releases=(replace(release, expires=release.expires + seconds),))

    publisher.append(later)


def failures(client):
    checks = {node.name: node.checks[-1] for node in client.report().nodes}
    return {name: check.name for name, check in checks.items() if not check.ok}


def test_a_revocation_seen_by_any_client_on_the_device_beats_cached_and_stapled_evidence(pair):
    with underseal.Client(pair.service) as client, underseal.Client(pair.service) as other:
        client.verify()
        pair.publisher.update(lambda manifest: replace(manifest, releases=()))
        pair.stop("node-1")
        pair.start("node-1")
        pair.stop("log")  # node-2 goes on stapling the manifest from before, freshly cosigned.
        assert failures(other)["node-1"] == "release"
        pair.stop("node-1")
        with pytest.raises(underseal.VerificationError) as caught:
            client.post(CHAT, json=chat())
    assert caught.value.check == "release"
    assert not prompts(pair)


async def test_a_request_that_waits_for_anothers_challenge_still_heeds_a_revocation(
    sandbox, monkeypatch
):
    admitted, go_on, admit = threading.Event(), threading.Event(), verifier.admit

    def pause_once(*arguments):
        node = admit(*arguments)
        if not admitted.is_set():
            admitted.set()
            go_on.wait(60)
        return node

    monkeypatch.setattr("underseal._session.challenge.admit", pause_once)
    async with underseal.AsyncClient(sandbox.service) as client:
        first = asyncio.create_task(client.post(CHAT, json=chat()))
        await wire.until(admitted.is_set)
        sandbox.publisher.update(lambda manifest: replace(manifest, releases=()))
        refresh_logs(sandbox)
        with underseal.Client(sandbox.service) as other:
            assert failures(other) == {"node-1": "release"}
        second = asyncio.create_task(client.post(CHAT, json=chat()))
        await asyncio.sleep(0.05)
        go_on.set()
        results = await asyncio.gather(first, second, return_exceptions=True)
    assert [result.check for result in results] == ["release", "release"]


def test_a_lagging_node_is_tolerated(pair):
    renew(pair.publisher)
    pair.publisher.cosign()
    refresh_logs(pair, "node-1")
    with underseal.Client(pair.service) as client:
        assert client.verify().ok
        assert client.verify().ok


def test_a_split_view_is_refused_and_kept_as_proof(sandbox, tmp_path):
    shutil.copytree(sandbox.publisher.directory, tmp_path / "twin")
    renew(sandbox.publisher)
    sandbox.publisher.cosign()
    refresh_logs(sandbox)
    with underseal.Client(sandbox.service) as client:
        client.verify()
        sandbox.stop("node-1", "log")
        shutil.rmtree(sandbox.publisher.directory)
        shutil.copytree(tmp_path / "twin", sandbox.publisher.directory)
        renew(Publisher(sandbox.publisher.directory).claim(), seconds=2)
        sandbox.start("log", "node-1")
        with pytest.raises(underseal.VerificationError, match="forked") as caught:
            client.post(CHAT, json=chat())
    assert caught.value.check == "consistency"
    assert list(directory.state_directory().glob("logs/*.fork-*"))
    assert not prompts(sandbox)


def test_a_client_far_behind_asks_for_missing_tiles_under_the_attested_key(sandbox):
    async def no_tiles(post, request):
        return None if post.is_challenge else web.Response(status=502)

    with meddling(sandbox) as relay, underseal.Client(relay.service) as client:
        client.verify()
        for _ in range(256):
            renew(sandbox.publisher)
        sandbox.publisher.cosign()
        refresh_logs(sandbox)
        relay.meddle = no_tiles
        assert failures(client) == {"node-1": "consistency"}
        relay.meddle, relay.posts = None, []
        assert client.verify().ok
        assert len(relay.sealed) == 1


def test_a_damaged_state_file_stops_the_client(shared):
    with underseal.Client(shared.service) as client:
        client.verify()
    (path,) = directory.state_directory().glob("logs/*.state")
    path.write_bytes(path.read_bytes()[:-9])
    with underseal.Client(shared.service) as client, pytest.raises(underseal.StateError):
        client.post(CHAT, json=chat())


def test_a_node_that_joins_is_used_and_one_that_leaves_is_not_with_the_same_service_file(pair):
    roster = pair.publisher.manifest().nodes
    with meddling(pair, nodes=["node-1"]) as relay, underseal.Client(relay.service) as client:
        for listed in (roster[:1], roster[1:]):
            pair.publisher.update(lambda manifest, nodes=listed: replace(manifest, nodes=nodes))
            refresh_logs(pair)
            client.verify()
            relay.posts.clear()
            for _ in range(10):
                client.post(CHAT, json=chat())
            assert {post.node for post in relay.sealed} == {listed[0].name}


def test_nodes_upgrade_one_by_one_with_no_failed_request(pair):
    compose, finished = b"# The next release.\n", threading.Event()
    (old,) = pair.publisher.manifest().releases
    new = replace(old, name="next", compose_sha256=digest(compose))

    def keep_asking(client):
        asked = 0
        while not finished.is_set():
            assert client.post(CHAT, json=chat()).status_code == 200
            asked += 1
            time.sleep(0.01)
        return asked

    def let_some_pass():
        seen = len(prompts(pair))
        wait_until(lambda: len(prompts(pair)) > seen + 10 or any(u.done() for u in users))

    with underseal.Client(pair.service) as client, ThreadPoolExecutor(3) as pool:
        users = [pool.submit(keep_asking, client) for _ in range(3)]
        try:
            pair.publisher.update(lambda m: replace(m, releases=(old, new)), [compose])
            for name in pair.plan.nodes:
                let_some_pass()
                pair.plan.compose_path(name).write_bytes(compose)
                pair.stop(name)
                pair.start(name)
            pair.publisher.update(lambda manifest: replace(manifest, releases=(new,)))
            refresh_logs(pair)
            assert client.verify().ok
            let_some_pass()
        finally:
            finished.set()
        assert sum(user.result() for user in users) == len(prompts(pair))


def test_a_revocation_seen_while_a_token_is_fetched_stops_the_prompt(monkeypatch):
    def revoke_first(*given):
        sandbox.publisher.update(lambda manifest: replace(manifest, releases=()))
        refresh_logs(sandbox)
        with underseal.Client(sandbox.service) as other:
            assert not other.report().ok
        return take(*given)

    take = TokenSource.take
    monkeypatch.setattr(TokenSource, "take", revoke_first)
    with (
        Sandbox(tokens=True) as sandbox,
        meddling(sandbox) as relay,
        underseal.Client(relay.service, api_key=sandbox.api_key) as client,
        pytest.raises(underseal.VerificationError, match="release"),
    ):
        client.post(CHAT, json=chat())
    assert not relay.sealed


def test_a_revocation_that_is_stored_during_a_challenge_stops_its_prompt(monkeypatch):
    def revoke_first(*given):
        monkeypatch.setattr(challenge, "admit", admit)
        sandbox.publisher.update(lambda manifest: replace(manifest, releases=()))
        refresh_logs(sandbox)
        with underseal.Client(sandbox.service) as other:
            assert not other.report().ok
        return admit(*given)

    admit = challenge.admit
    monkeypatch.setattr(challenge, "admit", revoke_first)
    with (
        Sandbox() as sandbox,
        meddling(sandbox) as relay,
        underseal.Client(relay.service) as client,
        pytest.raises(underseal.VerificationError, match="release"),
    ):
        client.post(CHAT, json=chat())
    assert not relay.sealed
