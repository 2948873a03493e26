"""The spent store on a real Valkey server."""

import asyncio
import shutil
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import pytest
import valkey

from support.compose import LOG_KEY
from support.data import ROOT
from support.holding import HoldingContract
from support.service import Standard, prompts
from support.stored import stored_tokens
from support.tokens import StoreContract, header, live, outcome, prompt_with, redeem, token_for
from underseal_core.errors import ConfigError, StateError
from underseal_core.protocol.gateway_config import TokenConfig
from underseal_gateway.tokens.redeemer import Redeemer
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox import Sandbox

PASSWORD = "hunter2"


class Server:
    """Runs with the settings that docs/tokens.md asks for."""

    def __init__(self, directory, port):
        self.port = port
        self.address = f"valkey://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = valkey.Valkey.from_url(self.address)
        self.directory = directory
        self.start()

    def start(self):
        settings = f"--bind 127.0.0.1 --port {self.port} --requirepass {PASSWORD}"
        settings += " --appendonly yes --appendfsync always --maxmemory-policy noeviction"
        self.process = subprocess.Popen(
            [ROOT / ".cache/valkey/bin/valkey-server", *settings.split()],
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
        )
        while True:
            assert self.process.poll() is None
            try:
                return self.client.ping()
            except valkey.ConnectionError:
                time.sleep(0.02)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def sets(self):
        return [name for name in self.client.keys() if self.client.type(name) == b"zset"]  # noqa: SIM118


@pytest.fixture
def server(tmp_path, port, monkeypatch):
    # It syncs each write to a disk that may be busy.
    monkeypatch.setattr("underseal_gateway.tokens.valkey_store._TIMEOUT", 60)
    server = Server(tmp_path, port)
    yield server
    server.client.close()
    server.kill()


@pytest.fixture
async def gateway(server):
    async with AsyncExitStack() as stack:

        async def start(address=server.address, log_key=LOG_KEY):
            redeemer = Redeemer(TokenConfig(), address, log_key)
            stack.push_async_callback(redeemer.close)
            await redeemer.start()
            return redeemer

        yield start


@pytest.fixture
def rows(server):
    return lambda: sum(map(server.client.zcard, server.sets()))


class TestValkey(StoreContract, HoldingContract):
    pass


def test_one_token_sent_100_times_to_two_real_gateways(server, rows, monkeypatch):
    monkeypatch.setattr(
        "underseal_gateway.node.Redeemer",
        lambda _, __, log_key: Redeemer(TokenConfig(), server.address, log_key),
    )
    with Sandbox(nodes=2, tokens=True) as sandbox:
        token = token_for(sandbox.plan)
        # A client each: a shared pool closes spare connections under the threads that take them.
        gateways = [Standard(sandbox, name) for name in sandbox.plan.nodes * 50]
        sealed = [(each, *each.seal(prompt_with(token))) for each in gateways]
        together = threading.Barrier(len(sealed))

        def send(gateway, request, opener):
            together.wait()
            answer = gateway.open(gateway.post(request), opener)
            return answer.status, answer.code

        with ThreadPoolExecutor(len(sealed)) as threads:
            results = Counter(threads.map(lambda each: send(*each), sealed))
        assert results == {(200, None): 1, (401, "token_spent"): 99}
        assert (len(prompts(sandbox)), rows()) == (1, 1)


async def test_it_holds_no_time_and_no_order(gateway, server):
    redeemer = await gateway()
    for _ in range(12):
        await redeem(redeemer, header(), live(0))
    [name] = server.sets()
    members = server.client.zrange(name, 0, -1, withscores=True)
    assert members == sorted((digest, 0) for digest, _ in members)
    assert [server.client.ttl(each) for each in server.client.scan_iter()] == [-1, -1]


async def test_it_fails_closed_and_a_token_stays_spent_after_the_server_is_killed(gateway, server):
    redeemer, spent, fresh = await gateway(), header(), header()
    await redeem(redeemer, spent, live(0))
    server.kill()
    assert await outcome(redeemer, fresh, live(0)) == "tokens_unavailable"
    server.start()
    assert await outcome(redeemer, spent, live(0)) == "token_spent"
    assert await outcome(redeemer, fresh, live(0)) == "honoured"


async def test_an_idle_connection_that_the_server_closed_costs_no_token(gateway, server):
    redeemer = await gateway()
    server.client.client_kill_filter(_type="normal", skipme=True)
    await asyncio.sleep(0.2)
    assert await outcome(redeemer, header(), live(0)) == "honoured"


async def test_a_full_server_refuses(gateway, server):
    redeemer = await gateway()
    server.client.config_set("maxmemory", 1)
    assert await outcome(redeemer, header(), live(0)) == "tokens_unavailable"


async def test_a_full_server_still_drops_a_retired_keys_rows(gateway, server, rows):
    redeemer, spent = await gateway(), header(0)
    await redeem(redeemer, spent, live(0))
    server.client.config_set("maxmemory", 1)
    assert await outcome(await gateway(), header(2), live(2, 1)) == "tokens_unavailable"
    assert rows() == 0
    server.client.config_set("maxmemory", 0)
    assert await outcome(redeemer, spent, live(0)) == "token_invalid"


async def test_a_lost_answer_is_not_retried_into_a_wrong_one(gateway, server, rows):
    losses = []

    async def link(reader, writer):
        upstream_reader, upstream = await asyncio.open_connection("127.0.0.1", server.port)
        while command := await reader.read(1 << 16):
            upstream.write(command)
            answer = await upstream_reader.read(1 << 16)
            if b"ZADD" in command and not losses:
                losses.append(answer)
                break
            writer.write(answer)
        writer.close()
        upstream.close()

    async with await asyncio.start_server(link, "127.0.0.1", 0) as proxy:
        port = proxy.sockets[0].getsockname()[1]
        redeemer = await gateway(f"valkey://:{PASSWORD}@127.0.0.1:{port}")
        assert await outcome(redeemer, header(), live(0)) == "tokens_unavailable"
        assert (losses, rows()) == ([b":1\r\n"], 1)
        await redeemer.close()


async def test_a_server_that_would_forget_is_refused_at_start(gateway, server):
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(ConfigError, match="noeviction"):
        await gateway()


async def test_a_wrong_password_stops_the_start_and_is_not_shown(gateway, server):
    with pytest.raises(StateError, match="Authentication") as caught:
        await gateway(server.address.replace(PASSWORD, "letmein"))
    assert "letmein" not in str(caught.value)


async def test_a_user_with_an_awkward_password_reaches_the_named_database(gateway, server):
    server.client.execute_command("ACL", "SETUSER", "node", "on", ">a b/@", "~*", "+@all")
    redeemer = await gateway(f"valkey://node:a%20b%2F%40@127.0.0.1:{server.port}/3")
    await redeem(redeemer, header(), live(0))
    assert list(server.client.info("keyspace")) == ["db3"]


async def test_a_token_that_10234b1_spent_stays_spent(tmp_path, port):
    stored = shutil.copytree(ROOT / "tests/stored/10234b1", tmp_path / "stored")
    server, (live, held) = Server(stored / "valkey", port), stored_tokens(stored)
    gateway = Redeemer(TokenConfig(), server.address, Publisher(stored / "publisher").vkey)
    try:
        await gateway.start()
        outcomes = [await outcome(gateway, token, live) for token in held]
    finally:
        await gateway.close()
        server.client.close()
        server.kill()
    assert sorted(outcomes) == ["honoured", "token_spent"]
