"""`Client` and `AsyncClient` against an honest service."""

import asyncio
import contextlib
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web
from msgspec.structs import replace

import underseal
from support import wire
from support.service import (
    CHAT,
    chat,
    edited_service,
    meddling,
    on_loop,
    prompts,
    refresh_logs,
    serving,
)
from underseal._session import challenge, verification
from underseal_core.ohttp import media
from underseal_relay import relay as real_relay
from underseal_relay.config import RelayConfig, TlsFiles
from underseal_sandbox import Sandbox
from underseal_sandbox.cli.tcp_recorder import TcpRecorder
from underseal_sandbox.parties.model import GREETING


def said(response):
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def test_it_is_an_httpx_client_whose_base_url_goes_nowhere(shared):
    with underseal.Client(str(shared.service)) as client:
        assert isinstance(client, httpx.Client)
        assert (client.base_url.scheme, client.base_url.host) == ("https", "underseal.invalid")
        assert said(client.post(CHAT, json=chat("é 😀\u2028"))) == GREETING + "é 😀\u2028"


async def test_the_async_client_does_the_same(shared):
    async with underseal.AsyncClient(shared.service) as client:
        assert isinstance(client, httpx.AsyncClient)
        assert (await client.verify()).ok
        response = await client.post(CHAT, json=chat("hi"))
        assert said(response) == GREETING + "hi"
        assert response.headers["underseal-node"] == "node-1"
        assert response.headers["underseal-release"] == "sandbox"
        async with client.stream("POST", CHAT, json=chat(stream=True)) as response:
            assert (await response.aread()).endswith(b"data: [DONE]\n\n")


def test_a_32_mib_request_passes(shared):
    document = chat("short")
    document["messages"].insert(0, {"role": "system", "content": "x" * (32 << 20)})
    with underseal.Client(shared.service) as client:
        assert said(client.post(CHAT, json=document)) == GREETING + "short"
    assert json.loads(prompts(shared)[-1])["messages"] == document["messages"]
    shared.parties["model"].received.clear()


def test_the_relay_gets_no_header_of_the_app_and_cannot_set_a_cookie(shared):
    async def set_cookie(post, request):
        kind = media.RESPONSE if post.is_challenge else media.CHUNKED_RESPONSE
        body = await relay.fetch(post)
        return web.Response(body=body, content_type=kind, headers={"set-cookie": "id=1"})

    with meddling(shared, set_cookie) as relay, underseal.Client(relay.service) as client:
        for _ in range(2):
            client.post(CHAT, json=chat("marmalade"), headers={"authorization": "Bearer sk-1"})
    assert len(relay.sealed) == 2
    for post in relay.sealed:
        assert set(post.headers) == {"host", "content-type", "content-length", "incremental"}
        assert b"marmalade" not in post.body
    first, second = (post.body for post in relay.sealed)
    assert first[7:1127] != second[7:1127]  # A fresh ephemeral key each time.


@pytest.mark.parametrize(
    ("method", "path", "document", "status", "words"),
    [
        ("POST", "/v1/files", chat(), 404, CHAT),
        ("POST", CHAT, chat(seed="one"), 400, "`seed`"),
        ("POST", CHAT, {"messages": []}, 400, "`model`"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_refused_on_the_device(
    shared, method, path, document, status, words
):
    with meddling(shared) as relay, underseal.Client(relay.service) as client:
        response = client.request(method, path, json=document)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert not relay.sealed


def test_models_come_from_the_manifest_and_an_unlisted_one_is_not_sent(shared):
    with meddling(shared) as relay, underseal.Client(relay.service) as client:
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["stand-in"]
        with pytest.raises(underseal.VerificationError, match="use one of: stand-in") as caught:
            client.post(CHAT, json=chat(model="gpt-4"))
    assert caught.value.check == "model"
    assert not relay.sealed


def test_a_shared_prompt_cache_needs_the_apps_consent(sandbox):
    def share(manifest):
        (release,) = manifest.releases
        model = replace(release.models[0], server="ollama", shared_cache=True)
        return replace(manifest, releases=(replace(release, models=(model,)),))

    sandbox.publisher.update(share)
    refresh_logs(sandbox)
    with (
        underseal.Client(sandbox.service) as client,
        pytest.raises(underseal.VerificationError, match="allow_shared_cache"),
    ):
        client.post(CHAT, json=chat())
    assert not prompts(sandbox)
    with underseal.Client(sandbox.service, allow_shared_cache=True) as client:
        assert client.post(CHAT, json=chat()).status_code == 200


def test_threads_share_one_verification_also_across_a_key_change(shared):
    with (
        meddling(shared) as relay,
        underseal.Client(relay.service) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        for challenges in (1, 2):
            answers = pool.map(lambda n: said(client.post(CHAT, json=chat(str(n)))), range(32))
            assert list(answers) == [GREETING + str(number) for number in range(32)]
            assert len(relay.challenges) == challenges
            on_loop(shared, shared.parties["node-1"].keys.replace)


async def test_tasks_share_one_verification_and_survive_its_first_waiter_leaving(shared):
    async def slowly(post, request):
        await asyncio.sleep(0.1 if post.is_challenge else 0)

    with meddling(shared, slowly) as relay:
        async with underseal.AsyncClient(relay.service) as client:
            first, *rest = [
                asyncio.create_task(client.post(CHAT, json=chat(str(n)))) for n in range(20)
            ]
            await wire.until(lambda: relay.challenges)
            first.cancel()
            answers = await asyncio.gather(*rest)
    assert [said(answer) for answer in answers] == [GREETING + str(n) for n in range(1, 20)]
    assert len(relay.challenges) <= 2


async def test_evidence_that_is_about_to_expire_serves_all_who_waited(shared, monkeypatch):
    async def expiring(challenger, relay, *given):
        node = await verify(challenger, relay, *given)
        node.expires = int(time.time()) + 5
        await relay.runtime.sleep(0.05)
        return node

    verify = verification.Challenger.verify
    monkeypatch.setattr(verification.Challenger, "verify", expiring)
    with meddling(shared) as relay:
        async with underseal.AsyncClient(relay.service) as client:
            await asyncio.gather(*(client.post(CHAT, json=chat(str(n))) for n in range(20)))
    assert len(relay.challenges) < 10


def test_evidence_that_expires_during_its_challenge_fails(shared, monkeypatch):
    def late(*given):
        node = admit(*given)
        node.expires = int(time.time()) - 1
        return node

    admit = challenge.admit
    monkeypatch.setattr(challenge, "admit", late)
    with (
        underseal.Client(shared.service) as client,
        pytest.raises(underseal.VerificationError, match="the evidence expired"),
    ):
        client.post(CHAT, json=chat())


FORKS = """
import os, sys, underseal
from underseal._session import ahead
ahead.MEAN_WAIT = 1e8  # A challenge at random would take a connection of its own.
client = underseal.Client(sys.argv[1])
def ask(text):
    document = {"model": "stand-in", "messages": [{"role": "user", "content": text}]}
    answer = client.post("/v1/chat/completions", json=document).json()
    assert answer["choices"][0]["message"]["content"].endswith(text)
ask("before")
children = []
for _ in range(3):
    if not (pid := os.fork()):
        for number in range(10):
            ask(f"{os.getpid()} {number}")
        client.close()
        os._exit(0)
    children.append(pid)
for number in range(10):
    ask(f"parent {number}")
assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
"""


def test_a_forked_child_gets_its_own_answers_over_its_own_connection(shared):
    with TcpRecorder(shared.plan.url("relay")) as tap:
        service = edited_service(shared, relay=tap.url)
        subprocess.run([sys.executable, "-c", FORKS, service], check=True, timeout=60)
    assert len(tap.conversations) == 4


def test_a_key_change_and_a_restart_are_invisible_and_run_nothing_twice(sandbox):
    with underseal.Client(sandbox.service) as client, ThreadPoolExecutor(1) as pool:
        said(client.post(CHAT, json=chat()))
        on_loop(sandbox, sandbox.parties["node-1"].keys.replace)
        said(client.post(CHAT, json=chat()))
        sandbox.stop("node-1")
        waiting = pool.submit(client.post, CHAT, json=chat())
        time.sleep(0.1)
        sandbox.start("node-1")
        said(waiting.result())
    assert len(prompts(sandbox)) == 3


@pytest.mark.parametrize("clock", ["time", "monotonic"])
def test_a_node_is_verified_again_within_the_hour_by_either_clock(shared, monkeypatch, clock):
    with meddling(shared) as relay, underseal.Client(relay.service) as client:
        client.get("/v1/models")
        client.get("/v1/models")
        assert len(relay.challenges) == 1
        clocks = {"time": time.time, "monotonic": time.monotonic}
        clocks[clock] = lambda: getattr(time, clock)() + 3600
        monkeypatch.setattr(verification, "time", SimpleNamespace(**clocks))
        with contextlib.suppress(underseal.VerificationError):  # An hour on, all is stale.
            client.get("/v1/models")
        assert len(relay.challenges) == 2


def test_the_relay_is_reached_over_tls_that_must_verify(shared, tmp_path):
    identity = wire.identity()
    (tmp_path / "c").write_bytes(identity.certificate)
    (tmp_path / "k").write_bytes(identity.key)
    tls = TlsFiles(str(tmp_path / "c"), str(tmp_path / "k"))
    gateways = {"node-1": shared.plan.gateway_url("node-1")}
    block = real_relay.running(RelayConfig(1, gateways, "127.0.0.1:0", tls=tls))
    service = edited_service(shared, relay=shared.call(block.__aenter__()).url)
    try:
        with underseal.Client(service, tls=identity.client) as client:
            said(client.post(CHAT, json=chat()))
        with underseal.Client(service) as client, pytest.raises(underseal.RelayError, match="CERT"):
            client.post(CHAT, json=chat())
    finally:
        shared.call(block.__aexit__(None, None, None))


def test_a_service_files_text_or_address_is_not_taken_for_its_path():
    for given in ('version = 1\nnodes = ["a"]', "https://log.example/service.toml"):
        with pytest.raises(underseal.ConfigError, match="give the path"):
            underseal.Client(given)


def test_a_plain_relay_off_loopback_is_refused(shared):
    with pytest.raises(underseal.ConfigError, match="relay must start with https://"):
        underseal.Client(edited_service(shared, relay="http://relay.example"))


@pytest.mark.parametrize("name", ["mounts", "transport", "base_url", "trust_env", "verify"])
def test_no_argument_can_route_around_the_seal(shared, name):
    with pytest.raises(TypeError, match=name):
        underseal.Client(shared.service, **{name: None})


def test_a_proxy_carries_only_the_sealed_hop(shared, monkeypatch):
    with meddling(shared) as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        with underseal.Client(shared.service) as client:
            said(client.post(CHAT, json=chat()))
            said(client.post(CHAT, json=chat()))
        assert not proxy.posts
        with underseal.Client(shared.service, proxy=proxy.url) as client:
            said(client.post(CHAT, json=chat("marmalade")))
        assert len(proxy.sealed) == 1
        assert b"marmalade" not in proxy.sealed[0].body


def test_the_environments_proxy_serves_a_relay_off_loopback(shared, monkeypatch):
    asked = []

    async def refuse(request):
        asked.append((request.method, request.headers["host"]))
        return web.Response(status=403)

    with serving(shared, refuse) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        service = edited_service(shared, relay="https://relay.invalid")
        with underseal.Client(service) as client, pytest.raises(underseal.RelayError):
            client.post(CHAT, json=chat())
    assert asked == [("CONNECT", "relay.invalid:443")]


def test_with_tokens_in_the_wallet_a_prompt_makes_one_request_and_the_key_stays_with_the_issuer():
    with Sandbox(tokens=True) as sandbox, meddling(sandbox) as relay:
        with underseal.Client(relay.service) as client, pytest.raises(underseal.TokenError):
            client.post(CHAT, json=chat())
        assert not relay.sealed
        with underseal.Client(relay.service, api_key=sandbox.api_key) as client:
            said(client.post(CHAT, json=chat()))
            sandbox.stop("issuer")
            before = len(relay.posts)
            said(client.post(CHAT, json=chat()))
            assert len(relay.posts) == before + 1
        for seen in sandbox.parties["model"].received:
            assert "authorization" not in seen.headers
            assert json.loads(seen.body)["max_tokens"] == 8192
        assert not any("authorization" in post.headers for post in relay.posts)


def test_importing_the_package_loads_no_cryptography_and_no_server():
    code = "import sys, underseal._cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert not {"cryptography", "dcap_qvl", "aiohttp", "openai", "jwt"} & set(loaded.split())
