"""Tokens from the command line to the gateway, in a whole service."""

import asyncio
import gc
import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import anyio
import pytest
from typer.testing import CliRunner

import underseal
from support.service import CHAT, Standard, chat, key_problem, meddling, message, prompts, serving
from support.tokens import add_account, challenges_in, header, prompt_with, token_for, until
from underseal._cli.main import app
from underseal._io.runtime import Blocking
from underseal._session import session
from underseal._state import token_source, wallet
from underseal._state.history import History
from underseal_core.choice import Choice
from underseal_core.errors import ConfigError, QuotaExhausted, Refusal
from underseal_core.protocol.gateway_config import TokenConfig
from underseal_core.protocol.service import Service
from underseal_core.tokens import headers
from underseal_net.storage.files import load_toml
from underseal_publisher.issuer.accounts import Accounts
from underseal_publisher.issuer.keys import folder
from underseal_sandbox import Sandbox


@pytest.fixture(scope="module")
def paid():
    with Sandbox(tokens=True, relay_rate=0) as sandbox:
        yield sandbox


def tokens(sandbox, *arguments):
    return CliRunner().invoke(app, ["tokens", "--service", str(sandbox.service), *arguments])


def test_a_filled_wallet_serves_prompts_without_the_issuer(paid, monkeypatch):
    assert tokens(paid).stdout == "Tokens in the wallet: 0\n"
    monkeypatch.setenv("UNDERSEAL_API_KEY", paid.api_key)
    assert tokens(paid, "--fill", "140").stdout == "Tokens in the wallet: 256\n"
    before = len(prompts(paid))
    paid.stop("issuer")
    try:
        with underseal.Client(paid.service) as client:
            assert [client.post(CHAT, json=chat()).status_code for _ in range(3)] == [200] * 3
    finally:
        paid.start("issuer")
    assert len(prompts(paid)) == before + 3
    assert tokens(paid).stdout == "Tokens in the wallet: 253\n"
    for seen in paid.parties["model"].received:
        assert "PrivateToken" not in repr(seen)
        assert paid.api_key not in repr(seen)


def test_a_request_that_the_table_refuses_costs_no_token(paid, monkeypatch):
    monkeypatch.setenv("UNDERSEAL_API_KEY", paid.api_key)
    before = tokens(paid, "--fill", "1").stdout
    with underseal.Client(paid.service) as client:
        assert client.post(CHAT, json=chat(temperature="hot")).status_code == 400
    assert tokens(paid).stdout == before


def test_the_wallet_is_shown_with_no_network(paid, monkeypatch):
    monkeypatch.setenv("UNDERSEAL_API_KEY", paid.api_key)
    tokens(paid, "--fill", "1")
    with meddling(paid) as relay:
        assert tokens(relay).stdout == "Tokens in the wallet: 128\n"
        assert not relay.posts


def left(sandbox, name):
    with Accounts(folder(sandbox.publisher)) as accounts:
        return next(one.left for one in accounts.list(int(time.time())) if one.name == name)


def refilling():
    return [thread for thread in threading.enumerate() if thread.name == "refill"]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_client_fills_its_wallet_when_it_is_made_and_stops_when_closed(paid, blocking):
    before = refilling()
    client = (underseal.Client if blocking else underseal.AsyncClient)(
        paid.service, api_key=paid.api_key
    )
    [thread] = set(refilling()) - set(before)
    until(lambda: tokens(paid).stdout == "Tokens in the wallet: 128\n")
    client.close() if blocking else asyncio.run(client.aclose())
    assert not thread.is_alive()


def test_the_stored_manifest_gives_the_keys_only_while_it_is_fresh(paid, monkeypatch):
    with meddling(paid) as relay:
        service = load_toml(relay.service, Service)
        assert session._token_keys(service, {}) == paid.publisher.manifest().tokens
        relay.posts.clear()
        assert session._token_keys(service, {})
        assert not relay.posts
        stale = replace(History(service.log).newest(), expires=0)
        monkeypatch.setattr(session, "History", lambda _: SimpleNamespace(newest=lambda: stale))
        assert session._token_keys(service, {})
        assert relay.posts


def test_a_client_that_is_dropped_stops_refilling(paid):
    before = refilling()
    client = underseal.Client(paid.service, api_key=paid.api_key)
    [thread] = set(refilling()) - set(before)
    del client
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


def test_an_issuer_that_calls_each_batch_the_last_gets_one_prompt_near_a_fetch(paid):
    key, answered = add_account(paid.publisher, "starved", 0), 0
    for quota in range(1, 5):
        with Accounts(folder(paid.publisher)) as accounts:
            accounts.set_quota("starved", quota)
        with underseal.Client(paid.service, api_key=key) as client, suppress(underseal.TokenError):
            answered += client.post(CHAT, json=chat()).status_code == 200
    assert (answered, left(paid, "starved")) == (1, 3)


def test_programs_with_no_lasting_state_can_waste_no_token(paid, monkeypatch, tmp_path):
    monkeypatch.setenv("UNDERSEAL_API_KEY", add_account(paid.publisher, "stateless", 500))
    for run in "ab":
        monkeypatch.setenv("UNDERSEAL_STATE_DIR", str(tmp_path / run))
        command = ["chat", "--service", str(paid.service), "--trust-issuer", "fig"]
        result = CliRunner().invoke(app, command)
        assert "fig" in result.stdout
        assert "Waiting: fetching a token from the token issuer" in result.stderr
    assert left(paid, "stateless") == 498


def test_an_app_is_told_of_each_wait_for_a_token(paid, monkeypatch):
    def rest(_):
        raise wallet.MustRest

    told, keys = [], paid.publisher.manifest().tokens
    options = {"api_key": add_account(paid.publisher, "told", 2), "on_wait": told.append}
    source = token_source.TokenSource.of(load_toml(paid.service, Service), options)
    assert source.supply(keys, fetch=False) == (0, None)
    assert source.take(keys) != source.take(keys)
    monkeypatch.setattr(wallet.Wallet, "take", rest)
    with pytest.raises(wallet.MustRest):
        source.take(keys)
    assert [why.split()[:2] for why in told] == [["fetching", "tokens"], ["the", "wallet"]]


def test_chat_says_why_it_waits_at_an_empty_wallet(paid, monkeypatch):
    monkeypatch.setattr("underseal._state.refill.Refill.begin", lambda _: None)  # It could win.
    variables = {"UNDERSEAL_API_KEY": add_account(paid.publisher, "waiting", 2)}
    result = CliRunner().invoke(app, ["chat", "--service", str(paid.service), "hi"], env=variables)
    assert result.exit_code == 0
    assert "Waiting: fetching tokens from the token issuer" in result.stderr


# Forks while its fetch is stuck, and exits without closing. The child then sends a prompt.
DAEMONIZE = """
import os, sys, threading, underseal
from underseal._state.issuer import Issuer

parent, stuck, issue = os.getpid(), threading.Event(), Issuer.issue
def hang(*arguments):
    if os.getpid() == parent:
        stuck.set()
        threading.Event().wait()
    return issue(*arguments)
Issuer.issue = hang

client = underseal.Client(sys.argv[1], api_key=sys.argv[2])
stuck.wait()
if not os.fork():
    with client:
        print(client.post(sys.argv[3], content=sys.argv[4]).status_code)
"""


def test_a_refill_keeps_no_process_alive_and_leaves_its_child_working(paid):
    arguments = paid.service, paid.api_key, CHAT, json.dumps(chat())
    assert subprocess.check_output([sys.executable, "-c", DAEMONIZE, *arguments]) == b"200\n"


def test_a_quota_that_ends_keeps_what_it_gave(paid, monkeypatch):
    monkeypatch.setenv("UNDERSEAL_API_KEY", add_account(paid.publisher, "small", 2))
    result = tokens(paid, "--fill", "10")
    assert (result.stdout, type(result.exception)) == ("Tokens in the wallet: 2\n", QuotaExhausted)
    with underseal.Client(paid.service) as client:
        assert [client.post(CHAT, json=chat()).status_code for _ in range(2)] == [200] * 2
        with pytest.raises(QuotaExhausted):
            client.post(CHAT, json=chat())


def test_a_resend_without_a_token_does_not_pass_for_a_prompt_that_never_ran(paid):
    async def run_and_deny(post, request):
        if not post.is_challenge:
            await relay.fetch(post)
            paid.parties[post.node].keys.replace()
            return key_problem()
        return None

    key = add_account(paid.publisher, "single", 1)
    with (
        meddling(paid, run_and_deny) as relay,
        underseal.Client(relay.service, api_key=key) as client,
        pytest.raises(underseal.RelayError),
    ):
        client.post(CHAT, json=chat())


def test_a_service_without_tokens_says_so(shared):
    error = tokens(shared).exception
    assert (type(error), "no token issuer" in str(error)) == (ConfigError, True)


def refusal(sandbox, request, node="node-1"):
    """The status and code of an answer for which the model was asked nothing."""
    before = len(prompts(sandbox))
    answer = Standard(sandbox, node).ask(request)
    assert len(prompts(sandbox)) == before
    return answer.status, answer.code


def test_the_model_gets_nothing_without_a_good_token(paid):
    token = token_for(paid.plan)
    raw = headers.token_in(token)
    forged = headers.authorization(raw[:-1] + bytes([raw[-1] ^ 1]))
    of_another_issuer = header(challenge=paid.publisher.manifest().tokens.challenge)
    assert refusal(paid, message(chat())) == (401, "token_required")
    for bad in (forged, of_another_issuer, f"Bearer {paid.api_key}"):
        assert refusal(paid, prompt_with(bad)) == (401, "token_invalid")

    before = len(prompts(paid))
    assert Standard(paid).ask(prompt_with(token)).status == 200
    assert len(prompts(paid)) == before + 1
    for node in paid.plan.nodes:
        assert refusal(paid, prompt_with(token), node) == (401, "token_spent")


def test_a_node_that_calls_good_tokens_invalid_loses_no_prompt(monkeypatch):
    async def retired(token):
        refused.append(token)
        raise Refusal(401, "token_invalid", "the token's key has been retired")

    refused = []
    with (
        Sandbox(nodes=2, tokens=True, relay_rate=0) as two,
        underseal.Client(two.service, api_key=two.api_key, trust_issuer=True) as client,
    ):
        monkeypatch.setattr(two.parties["node-1"].redeemer, "spend", retired)
        while not refused:
            assert client.post(CHAT, json=chat()).headers["underseal-node"] == "node-2"


def test_an_invalid_request_does_not_spend_its_token(paid):
    token, limits = token_for(paid.plan), TokenConfig()
    for document, path, wanted in (
        (chat(), "/v1/files", (404, "unknown_route")),
        (chat(model="another"), CHAT, (404, "model_not_found")),
        (chat(temperature="hot"), CHAT, (400, "invalid_field")),
        (chat("x" * limits.max_request_bytes), CHAT, (413, "too_much_work")),
    ):
        assert refusal(paid, message(document, path, fields=[("authorization", token)])) == wanted

    greedy = chat(max_tokens=limits.max_output_tokens + 1)
    assert Standard(paid).ask(message(greedy, fields=[("authorization", token)])).status == 200
    assert json.loads(prompts(paid)[-1])["max_tokens"] == limits.max_output_tokens


def test_a_standard_client_learns_the_challenge_from_the_refusal(paid):
    keys = paid.publisher.manifest().tokens
    offer = Standard(paid).ask(message(chat())).fields["www-authenticate"]
    assert challenges_in(offer) == [(keys.challenge, keys.keys[0].spki)]


@pytest.fixture
def silent_issuer(paid, monkeypatch):
    async def silent(request):
        asked.set()
        await asyncio.Future()

    monkeypatch.setattr("underseal._state.issuer._TIMEOUT", 1.5)  # Closing waits for a fetch.
    asked = threading.Event()
    paid.stop("issuer")
    try:
        with serving(paid, silent, paid.plan.listen("issuer")):
            yield asked
    finally:
        paid.start("issuer")


async def test_the_apps_timeout_covers_fetching_a_token(paid, silent_issuer):
    async with underseal.AsyncClient(paid.service, api_key=paid.api_key) as client:
        await client.verify()
        with pytest.raises(underseal.Timeout, match="no token"):
            await client.post(CHAT, json=chat(), timeout=0.3)


def test_so_does_the_blocking_clients(paid, silent_issuer):
    with underseal.Client(paid.service, api_key=paid.api_key) as client:
        client.verify()
        with pytest.raises(underseal.Timeout, match="no token"):
            client.post(CHAT, json=chat(), timeout=0.3)


async def test_waiting_for_tokens_takes_none_of_the_apps_threads(paid, silent_issuer):
    async with underseal.AsyncClient(paid.service, api_key=paid.api_key) as client:
        await client.verify()
        call = asyncio.ensure_future(client.post(CHAT, json=chat()))
        assert await asyncio.to_thread(silent_issuer.wait, 30)
        borrowed = anyio.to_thread.current_default_thread_limiter().borrowed_tokens
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
    assert borrowed == 0


def test_a_prompt_that_meets_a_rest_waits_if_it_has_the_time(paid, monkeypatch):
    def skip(seconds):
        later = token_source._now() + seconds
        monkeypatch.setattr(token_source, "_now", lambda: later)

    async def sleep(self, seconds):
        slept.append((seconds, len(prompts(paid))))
        skip(seconds)

    key, slept = add_account(paid.publisher, "monthly", 1), []
    with underseal.Client(paid.service, api_key=key) as client:
        client.post(CHAT, json=chat()).raise_for_status()
    with Accounts(folder(paid.publisher)) as accounts:
        accounts.set_quota("monthly", 2)
    skip(wallet.REST[1])
    monkeypatch.setattr(wallet, "_new_rest", lambda now: now + wallet.REST[1])
    monkeypatch.setattr(Blocking, "sleep", sleep)
    before = len(prompts(paid))
    with underseal.Client(paid.service, api_key=key) as client:
        with pytest.raises(underseal.TokenError, match="rests"):
            client.post(CHAT, json=chat(), timeout=wallet.REST[1])
        begin, purses = Choice.begin, []
        monkeypatch.setattr(Choice, "begin", lambda *given: purses.append(1) or begin(*given))
        client.post(CHAT, json=chat()).raise_for_status()
    assert (wallet.REST[1], before) in slept
    assert len(purses) == 1


@pytest.mark.parametrize("name", ["trust_issuer", "allow_simulated", "allow_shared_cache"])
def test_the_text_false_grants_nothing(paid, name):
    with pytest.raises(ConfigError, match=f"{name} must be True or False"):
        underseal.Client(paid.service, **{name: "false"})
