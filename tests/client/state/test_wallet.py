import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from support.tokens import CHALLENGE, EPOCH, key, live, mint, sign, token_source, until
from underseal._state import token_source as source_module
from underseal._state.issuer import BadApiKey
from underseal._state.token_source import BATCH, ShortBatch
from underseal._state.wallet import REST, Wallet
from underseal_core.errors import ConfigError, QuotaExhausted, StateError, TokenError
from underseal_core.protocol.token_keys import MIN_LIFETIME, TokenKey, TokenKeys
from underseal_core.schema import digest, to_json
from underseal_core.tokens import batch, headers, type2


class Issuer(ThreadingHTTPServer):
    """Records what an issuer sees, and answers as `self.answer` says."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen = []
        self.quota = 10_000
        # Made now: a request has a deadline, and threads would each make a key of their own.
        self.named = {key(serial).id[-1]: key(serial) for serial in range(3)}
        self.answer = self.honestly

    def honestly(self, requests):
        granted = min(self.quota, len(requests))
        self.quota -= granted
        if not granted:
            return 429, b'{"code":"quota_exhausted"}'
        signatures = [sign(self.named[one[2]], one) for one in requests[:granted]]
        signatures += [None] * (len(requests) - granted)
        return 200 if all(signatures) else 206, batch.encode_response(signatures)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        requests = batch.decode_request(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, dict(self.headers), requests))
        if answer := self.server.answer(requests):
            self.send_response(answer[0])
            self.send_header("location", "/elsewhere")
            self.send_header("set-cookie", "mark=1")
            self.end_headers()
            self.wfile.write(answer[1])

    def log_message(self, *_):
        pass


@pytest.fixture
def issuer():
    with Issuer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def new_source(issuer, tmp_path):
    return lambda api_key="secret": token_source(issuer.url, api_key, tmp_path / "tokens")


@pytest.fixture
def after_a_rest(monkeypatch):
    def wait():
        later = source_module._now() + REST[1]
        monkeypatch.setattr(source_module, "_now", lambda: later)

    return wait


def signer_of(authorization, keys):
    return type2.verify(headers.token_in(authorization), keys)[0].serial


def test_the_issuer_sees_one_fixed_batch_and_nothing_of_the_device(issuer, new_source):
    source = new_source(" secret\r\n")
    assert signer_of(source.take(live(0)), live(0)) == 0
    source.fill(live(0), BATCH)
    assert len(issuer.seen) == 2
    for path, fields, requests in issuer.seen:
        assert (path, len(requests)) == ("/token-request", BATCH)
        assert fields["authorization"] == "Bearer secret"
        assert {name.lower() for name in fields} == {
            *("host", "authorization", "content-type", "content-length"),
            *("accept", "accept-encoding"),
        }


def test_a_filled_wallet_needs_no_request_and_no_api_key(issuer, new_source, tmp_path):
    new_source().fill(live(0), 1)
    source = new_source(None)
    assert len({source.take(live(0)) for _ in range(BATCH)}) == BATCH
    assert len(issuer.seen) == 1
    with pytest.raises(TokenError, match="UNDERSEAL_API_KEY"):
        source.take(live(0))
    for path in (tmp_path / "tokens", *(tmp_path / "tokens").iterdir()):
        assert path.stat().st_mode & 0o077 == 0
        assert path.is_dir() or b"secret" not in path.read_bytes()


def test_a_slow_fetch_holds_up_no_prompt(issuer, new_source):
    source, release = new_source(), threading.Event()
    source.fill(live(0), 1)
    issuer.answer = lambda requests: release.wait() and issuer.honestly(requests)
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(source.fill, live(0), 2 * BATCH)
            until(lambda: len(issuer.seen) == 2)
            assert source.take(live(0))
        finally:
            release.set()


def test_all_of_a_small_quota_is_spent_and_the_next_rests_first(issuer, new_source, after_a_rest):
    issuer.quota = 5
    assert len({new_source().take(live(0)) for _ in range(5)}) == 5
    with pytest.raises(QuotaExhausted, match="quota"):
        new_source().take(live(0))
    after_a_rest()
    issuer.quota = 5
    for _ in range(3):
        with pytest.raises(TokenError, match=r"rests for up to \d+ min"):
            new_source().take(live(0))
    after_a_rest()
    assert len({new_source().take(live(0)) for _ in range(5)}) == 5
    assert len(issuer.seen) == 4


@pytest.mark.parametrize("then", [None, (500, b""), (429, b"slow down")])
def test_a_short_batch_that_is_not_the_last_names_the_issuer(issuer, new_source, then):
    def stingily(requests):
        issuer.quota = 1
        return then if then and len(issuer.seen) > 1 else issuer.honestly(requests)

    issuer.answer = stingily
    with pytest.raises(ShortBatch, match=f"127.0.0.1:{issuer.server_port} signed only 1 of 128"):
        new_source().take(live(0))
    assert new_source().balance() == (1 if then else 2)


def test_a_fill_ends_when_the_issuer_says_that_the_quota_has(issuer, new_source):
    def dripping(requests):
        issuer.quota = len(issuer.seen) % 2
        return issuer.honestly(requests)

    issuer.answer = dripping
    with pytest.raises(QuotaExhausted):
        new_source().fill(live(0), 5)
    assert (len(issuer.seen), new_source().balance()) == (2, 1)


def test_batches_share_a_rest_that_has_a_minute_to_run(tmp_path, monkeypatch):
    rests, now = iter([200, 61, 62, 300]), 10**9
    monkeypatch.setattr("underseal._state.wallet._new_rest", lambda at: at + next(rests))
    wallet = Wallet(tmp_path, live(0), lambda: now)
    for wait in (0, 1, 139, 1):
        now += wait
        wallet.finish(wallet.keys.keys[0], [bytes(type2.TOKEN_SIZE)])
    ends = [one.until - 10**9 for one in wallet._read().resting(wallet.keys.keys)]
    assert ends == [200, 200, 200, 141 + 300]


def test_a_clock_that_is_set_back_does_not_stretch_a_rest(issuer, new_source, monkeypatch):
    issuer.quota = 1
    new_source().take(live(0))
    issuer.quota = 1
    new_source().fill(live(0), 1)
    monkeypatch.setattr(source_module, "_now", lambda: int(time.time()) - 3600)
    assert new_source().take(live(0))


def test_with_no_wallet_each_prompt_fetches_just_its_own_token(issuer):
    issuer.quota, source = 3, token_source(issuer.url, "secret", None)
    assert {signer_of(source.take(live(0)), live(0)) for _ in range(3)} == {0}
    with pytest.raises(QuotaExhausted):
        source.take(live(0))


def test_a_wallet_of_version_1_opens_whole(issuer, new_source, tmp_path):
    held, pending = [mint(), mint()], [type2.begin(key(0), CHALLENGE) for _ in range(32)]
    account = sha256(f"{issuer.url}/token-request secret".encode()).digest()
    purse = {"key": key(0), "tokens": b"".join(held), "pending": pending, "account": account}
    body = to_json({"version": 1, "keys": live(0), "since": EPOCH, "purses": [purse]})
    (tmp_path / "tokens").mkdir()
    (tmp_path / "tokens/wallet.json").write_bytes(b"%s\n%s\n" % (body, digest(body).encode()))
    source = new_source()
    assert [headers.token_in(source.take(live(0))) for _ in held] == held
    assert headers.token_in(source.take(live(0))).startswith(pending[0].input)
    assert source.balance() == 31 + BATCH


def test_a_lost_answer_is_asked_for_again_as_it_was(issuer, new_source):
    issuer.answer = lambda _: None
    with pytest.raises(TokenError, match="did not answer"):
        new_source().take(live(0))
    issuer.answer = issuer.honestly
    new_source().fill(live(0), BATCH + 1)
    lost, repeated, following = (requests for *_, requests in issuer.seen)
    assert lost == repeated
    assert not set(lost) & set(following)


def test_an_unanswered_batch_is_shown_to_no_other_account(issuer, new_source):
    issuer.answer = lambda _: (500, b"")
    for api_key in ("one", None, "one", "two"):
        with pytest.raises(TokenError):
            new_source(api_key).take(live(0))
    first, repeated, other = (requests for *_, requests in issuer.seen)
    assert first == repeated
    assert not set(first) & set(other)


def test_tokens_outlive_a_change_of_the_issuers_address(new_source, tmp_path):
    new_source().fill(live(0), 1)
    source = token_source("https://moved.invalid", None, tmp_path / "tokens")
    assert signer_of(source.take(live(0)), live(0)) == 0


@pytest.mark.parametrize("start", [b"", b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_an_answer_that_never_ends_is_given_up(issuer, new_source, monkeypatch, start):
    def drip(handler):
        with suppress(OSError):
            handler.wfile.write(start)
            while True:
                handler.wfile.write(b"x" if start else b"HTTP/1.1 102 Processing\r\n\r\n")
                time.sleep(0.02)

    monkeypatch.setattr("underseal._state.issuer._TIMEOUT", 0.2)
    monkeypatch.setattr(Handler, "do_POST", drip)
    with pytest.raises(TokenError, match=r"within 0\.2 seconds"):
        new_source().take(live(0))


def test_connecting_counts_towards_the_limit(issuer, new_source, monkeypatch):
    def slowly(*arguments):
        clock.monotonic = lambda: 3600
        return connect(*arguments)

    clock, connect = SimpleNamespace(monotonic=lambda: 0), socket.socket.connect
    monkeypatch.setattr("underseal._state.issuer._TIMEOUT", 3600)
    monkeypatch.setattr("underseal._state.issuer.time", clock)
    monkeypatch.setattr("underseal._io.sockets.time", clock)
    monkeypatch.setattr(socket.socket, "connect", slowly)
    monkeypatch.setattr(Handler, "handle", lambda handler: handler.rfile.read())  # Never answers.
    with pytest.raises(TokenError, match="within 3600 seconds"):
        new_source().take(live(0))


def under_a_key_of_its_own(requests):
    return 200, batch.encode_response([sign(key(1), r[:3] + b"\0" + r[4:]) for r in requests])


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (lambda _: (307, b""), "status 307"),
        (lambda _: (401, b""), "does not accept this API key"),
        (lambda _: (429, b"slow down"), "status 429"),
        (lambda _: (200, b"<html>"), "unusable"),
        (lambda _: (200, bytes(batch.MAX_SIZE + 1)), "too long"),
        (lambda requests: (206, batch.encode_response([None] * len(requests))), "refused every"),
        (under_a_key_of_its_own, "signature is wrong"),
    ],
)
def test_bad_answers_leave_the_wallet_empty(issuer, new_source, answer, why):
    issuer.answer, source = answer, new_source()
    with pytest.raises(TokenError, match=why) as caught:
        source.take(live(0))
    assert type(caught.value) is (BadApiKey if "API key" in why else TokenError)
    assert f":{issuer.server_port}" in str(caught.value)
    assert (len(issuer.seen), source.balance()) == (1, 0)


@pytest.mark.parametrize("api_key", ["sec ret", "secret\nx: y", "sécret"])
def test_a_mangled_api_key_is_neither_sent_nor_shown(issuer, new_source, api_key):
    with pytest.raises(TokenError, match="character") as caught:
        new_source(api_key).take(live(0))
    assert "ret" not in str(caught.value)
    assert not issuer.seen


def test_unlawful_keys_are_never_asked_for(issuer, new_source):
    hasty = TokenKey(key(1).spki, key(0).not_before + 60, 1)
    for keys in ((hasty, key(0)), (TokenKey(b"not a key", 0),)):
        with pytest.raises(TokenError):
            new_source().take(TokenKeys(CHALLENGE, keys))
    assert not issuer.seen


@pytest.mark.parametrize(
    ("weeks", "later", "why"),
    [
        (1.1, lambda: live(1), "retired before"),
        (0, lambda: TokenKeys(CHALLENGE, (replace(key(1), not_before=EPOCH),)), "within 7 days"),
        (0.5, lambda: live(0, challenge=type2.encode_challenge(b"you.example")), "challenge"),
        (9, lambda: live(2, 1), "dated before"),
    ],
)
def test_keys_that_do_not_follow_the_wallets_are_refused(
    issuer, new_source, monkeypatch, weeks, later, why
):
    """Each manifest is lawful alone. Such changes would sort users by when they fetched."""
    monkeypatch.setattr(source_module, "_now", lambda: EPOCH + int(weeks * MIN_LIFETIME))
    new_source().fill(live(0), 1)
    with pytest.raises(TokenError, match=why):
        new_source().take(later())
    assert (len(issuer.seen), new_source().balance()) == (1, BATCH)


def test_a_device_may_miss_rotations(new_source, monkeypatch):
    for keys in (live(0), live(2, 1)):
        monkeypatch.setattr(source_module, "_now", lambda keys=keys: keys.keys[0].not_before)
        new_source().fill(keys, 1)
        monkeypatch.setattr(source_module, "_now", lambda k=keys: k.keys[0].not_before + REST[1])
        assert signer_of(new_source().take(keys), keys) == keys.keys[0].serial


def test_through_a_rotation_only_tokens_that_every_node_takes_are_spent(
    issuer, new_source, monkeypatch, tmp_path
):
    source, keys, start = new_source(), live(1, 0), key(1).not_before

    def at(now):
        monkeypatch.setattr(source_module, "_now", lambda: now)

    at(start - 1)  # Some nodes may not have heard of the new key.
    assert signer_of(source.take(keys), keys) == 0
    at(start)
    source.fill(keys, BATCH)
    assert [requests[0][2] for *_, requests in issuer.seen] == [key(0).id[-1], key(1).id[-1]]
    assert signer_of(source.take(keys), keys) == 0
    # A process with an older manifest leaves the newer tokens alone.
    assert signer_of(source.take(live(0)), keys) == 0
    at(start + MIN_LIFETIME)  # Some nodes may have retired the old key.
    assert source.balance() == BATCH
    assert {signer_of(source.take(keys), keys) for _ in range(BATCH)} == {1}

    issuer.quota = 0
    with pytest.raises(QuotaExhausted):  # Or the issuer could choose who stays on the old key.
        source.take(keys)
    at(start + MIN_LIFETIME + REST[1])
    with pytest.raises(QuotaExhausted):
        source.take(live(2, 1))
    assert to_json(key(0)) not in (tmp_path / "tokens" / "wallet.json").read_bytes()


def test_threads_share_one_fetch_and_no_token(issuer, new_source):
    sources = [new_source(), new_source()]
    with ThreadPoolExecutor(8) as threads:
        taken = set(threads.map(lambda source: source.take(live(0)), sources * (BATCH // 2)))
    assert (len(taken), len(issuer.seen)) == (BATCH, 1)


def test_threads_that_wait_for_one_fetch_share_its_failure(issuer, new_source, monkeypatch):
    source, waiting = new_source(), []

    def monotonic():  # A thread reads the clock just before it queues for the fetch.
        now = time.monotonic()
        waiting.append(threading.get_ident())
        return now

    monkeypatch.setattr(source_module, "time", SimpleNamespace(time=time.time, monotonic=monotonic))
    issuer.answer = lambda _: until(lambda: len(set(waiting)) == 4) or (500, b"")
    with ThreadPoolExecutor(4) as threads:
        takes = [threads.submit(source.take, live(0)) for _ in range(4)]
    assert ["status 500" in str(take.exception()) for take in takes] == [True] * 4
    assert len(issuer.seen) == 1


# Forks while a thread is taking tokens; all three then take until none is left or they are killed.
TAKE = """
import os, pathlib, sys, threading
from underseal._state.issuer import Issuer
from underseal._state.token_source import TokenSource
from underseal_core.errors import TokenError
from underseal_core.schema import from_json
from underseal_core.protocol.token_keys import TokenKeys

url, directory, keys = sys.argv[1:]
keys = from_json(keys.encode(), TokenKeys, "keys")
source = TokenSource(Issuer(url, None, None), pathlib.Path(directory))

def take():
    os.write(1, source.take(keys).encode() + b"\\n")

def drain():
    try:
        while True:
            take()
    except TokenError:
        pass

take()
threading.Thread(target=drain).start()
take()
child = os.fork()
drain()
os.waitpid(child, 0) if child else os._exit(0)
"""


def test_no_token_is_handed_out_twice_across_forks_and_kills(issuer, new_source, tmp_path):
    total, taken = BATCH, []
    new_source().fill(live(0), total)
    command = [sys.executable, "-c", TAKE, issuer.url, tmp_path / "tokens", to_json(live(0))]
    for killed in (True, True, False):
        with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
            try:
                taken += islice(process.stdout, 12 if killed else None)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
            taken += process.stdout.readlines()
    assert len(set(taken)) == len(taken)
    assert total - 2 * 3 <= len(taken) <= total  # A kill costs each taker at most one token.


def test_a_damaged_wallet_is_named_and_kept(new_source, tmp_path):
    source = new_source()
    source.fill(live(0), 1)
    [path] = (tmp_path / "tokens").glob("*.json")
    path.write_bytes(damaged := path.read_bytes()[:-99])
    with pytest.raises(StateError, match="Delete it"):
        source.take(live(0))
    assert path.read_bytes() == damaged


def test_no_token_is_taken_for_a_call_whose_time_has_run_out(new_source):
    source = new_source()
    source.fill(live(0), 1)
    before = source.balance()
    with pytest.raises(TimeoutError):
        source.take(live(0), deadline=0)
    assert source.balance() == before


def test_a_wallet_has_a_limit(new_source):
    with pytest.raises(ConfigError, match="at most 1,024"):
        new_source().fill(live(0), 1025)
