import asyncio
import sqlite3
import ssl
from contextlib import AsyncExitStack, closing

import pytest
import trustme

from support.compose import LOG_KEY
from support.holding import HoldingContract
from support.service import Standard
from support.tokens import (
    StoreContract,
    header,
    live,
    mint,
    outcome,
    prompt_with,
    redeem,
    token_for,
)
from underseal_core.errors import ConfigError, Refusal, StateError
from underseal_core.protocol.gateway_config import TokenConfig
from underseal_core.tokens import headers
from underseal_gateway.tokens.redeemer import Redeemer
from underseal_sandbox import Sandbox
from underseal_sandbox.processes import Processes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store" / "spent.sqlite"


@pytest.fixture
async def gateway(path):
    async with AsyncExitStack() as stack:

        async def start(log_key=LOG_KEY):
            redeemer = Redeemer(TokenConfig(sqlite=str(path)), None, log_key)
            stack.push_async_callback(redeemer.close)
            await redeemer.start()
            return redeemer

        yield start


def query(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def rows(path):
    return lambda: len(query(path, "SELECT * FROM spent"))


class TestSqlite(StoreContract, HoldingContract):
    pass


async def test_bad_tokens_are_refused_and_leave_no_row(gateway, rows):
    redeemer, token = await gateway(), mint()
    forged = headers.authorization(token[:-1] + bytes([token[-1] ^ 1]))
    for authorization, keys, status, code in (
        (None, live(0), 401, "token_required"),
        ("Bearer secret", live(0), 401, "token_invalid"),
        (forged, live(0), 401, "token_invalid"),
        (header(1), live(0), 401, "token_invalid"),
        (header(0), None, 503, "tokens_unavailable"),
    ):
        with pytest.raises(Refusal) as caught:
            await redeem(redeemer, authorization, keys)
        assert (caught.value.status, caught.value.code) == (status, code)
        assert "secret" not in caught.value.message
    assert rows() == 0
    assert await outcome(redeemer, headers.authorization(token), live(0)) == "honoured"


async def test_the_store_is_private_and_holds_no_time_order_or_nonce(gateway, path):
    redeemer, tokens = await gateway(), [mint() for _ in range(12)]
    for token in tokens:
        await redeem(redeemer, headers.authorization(token), live(0))
    spent = query(path, "SELECT * FROM spent")
    assert spent == sorted(spent)
    everything = [value for row in spent + query(path, "SELECT * FROM keys") for value in row]
    assert all(len(v) == 32 if isinstance(v, bytes) else v in (0, 1) for v in everything)
    with pytest.raises(sqlite3.OperationalError, match="rowid"):
        query(path, "SELECT rowid FROM spent")
    assert not any(token[2:34] in path.read_bytes() for token in tokens)
    assert [file for file in path.parent.iterdir() if file.stat().st_size] == [path]
    assert path.stat().st_mode & 0o077 == 0


async def test_a_failing_store_refuses_and_says_so_once(gateway, path, capsys):
    redeemer, token = await gateway(), header()
    query(path, "ALTER TABLE spent RENAME TO elsewhere")
    for _ in range(3):
        assert await outcome(redeemer, token, live(0)) == "tokens_unavailable"
    query(path, "ALTER TABLE elsewhere RENAME TO spent")
    assert await outcome(redeemer, token, live(0)) == "honoured"
    assert capsys.readouterr().err == "spent_store_failing\nspent_store_recovered\n"


async def test_a_busy_disk_holds_up_neither_the_loop_nor_those_who_stay(gateway, path):
    redeemer = await gateway()
    await redeem(redeemer, header(), live(0))
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        tasks = [asyncio.create_task(outcome(redeemer, header(), live(0))) for _ in range(3)]
        await asyncio.sleep(0.05)
        assert not any(task.done() for task in tasks)
        tasks[0].cancel()
    assert await asyncio.gather(*tasks[1:]) == ["honoured"] * 2


def test_a_token_stays_spent_after_kill_9_of_a_gateway():
    with Sandbox(nodes=1, tokens=True) as sandbox:
        first, second = token_for(sandbox.plan), token_for(sandbox.plan)
        gateway, processes = Standard(sandbox), Processes(sandbox.plan)
        sandbox.stop("node-1")
        try:
            processes.start("node-1")
            assert gateway.ask(prompt_with(first)).status == 200
        finally:
            processes.kill("node-1")
        sandbox.start("node-1")
        assert gateway.ask(prompt_with(first)).code == "token_spent"
        assert gateway.ask(prompt_with(second)).status == 200


async def test_a_damaged_or_newer_store_is_not_replaced(gateway, path):
    await (await gateway()).close()
    query(path, "PRAGMA user_version = 2")
    with pytest.raises(StateError, match="has format 2"):
        await gateway()
    path.write_bytes(b"rubbish" * 100)
    with pytest.raises(StateError, match="not a database"):
        await gateway()
    assert path.read_bytes() == b"rubbish" * 100


@pytest.mark.parametrize(
    ("sqlite", "address"),
    [
        (None, None),
        (None, ""),
        ("spent.sqlite", "valkey://store.example"),
        (None, "store.example:6379"),
        (None, "unix:///run/valkey.sock"),
        (None, "file:///run/user-config"),
        (None, "valkey:///run/valkey.sock"),
        (None, "valkey://%2Frun%2Fvalkey.sock"),
        (None, "valkeys://:hunter2@a%0d%0aGET%20.example"),
        (None, "valkeys://:hunter2@a b.example"),
        (None, "valkey://:hunter2@store.example/0#x"),
        (None, "valkey://:hunter2@store.example:99999"),
        (None, "valkey://:hunter2@store.example:port"),
        (None, "valkey://:hunter2@store.example/zero"),
        (None, "valkeys://:hunter2@store.example?ssl_cert_reqs=none"),
    ],
)
def test_the_store_must_be_named_once_and_plainly(sqlite, address):
    with pytest.raises(ConfigError, match="UNDERSEAL_SPENT_STORE") as caught:
        Redeemer(TokenConfig(sqlite=sqlite), address, LOG_KEY)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["valkeys", "rediss"])
@pytest.mark.parametrize(("name", "told"), [("127.0.0.1", True), ("other.example", False)])
async def test_only_the_named_store_gets_the_password(tmp_path, monkeypatch, scheme, name, told):
    async def listen(reader, writer):
        await reader.readuntil(b"PING")
        writer.write(b"-NOAUTH Authentication required.\r\n")
        heard.append(await reader.readuntil(b"hunter2"))
        writer.close()

    heard, authority, tls = [], trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setattr("underseal_gateway.tokens.valkey_store._TIMEOUT", 60)
    async with await asyncio.start_server(listen, "127.0.0.1", 0, ssl=tls) as store:
        port = store.sockets[0].getsockname()[1]
        redeemer = Redeemer(TokenConfig(), f"{scheme}://:hunter2@127.0.0.1:{port}", LOG_KEY)
        with pytest.raises(StateError):
            await redeemer.start()
        await redeemer.close()
    assert bool(heard) == told


@pytest.mark.parametrize("answer", [b"HTTP/1.1 400 Bad Request\r\n\r\n", b""])
async def test_a_server_that_is_no_store_gets_no_byte_of_the_address(monkeypatch, answer):
    async def listen(reader, writer):
        first = await reader.readuntil(b"\r\n")
        writer.write(answer)
        heard.put_nowait(first + await reader.read())
        writer.close()

    heard = asyncio.Queue()
    monkeypatch.setattr("underseal_gateway.tokens.valkey_store._TIMEOUT", 60 if answer else 0.3)
    async with await asyncio.start_server(listen, "127.0.0.1", 0) as model:
        port = model.sockets[0].getsockname()[1]
        request = "%0D%0APOST%20%2Fslots%20HTTP%2F1.1%0D%0A%0D%0A"
        redeemer = Redeemer(TokenConfig(), f"valkey://me:{request}@127.0.0.1:{port}/7", LOG_KEY)
        for _ in range(2):  # Each connection is greeted anew.
            with pytest.raises(StateError):
                await redeemer.start()
            assert await heard.get() == b"*1\r\n$4\r\nPING\r\n"
        await redeemer.close()
