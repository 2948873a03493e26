import asyncio
import gzip
import zlib

import pytest
from aiohttp import web

from support.tlog import LOG, NOW, ORIGIN, TRUST, MemoryLog, entry, filler, hosting
from underseal_core.errors import ConfigError, FormatError, NetworkError, Refusal, TooLarge
from underseal_core.protocol import endorsement
from underseal_core.protocol.gateway_config import LogConfig
from underseal_core.tlog.keys import KeyType, Signer
from underseal_core.verify import log as head
from underseal_gateway.evidence import log as gateway_log
from underseal_gateway.evidence.log import Log
from underseal_net import server
from underseal_net.remote import log as remote_log


def log_of(size):
    return MemoryLog(filler(size))


@pytest.fixture
async def host():
    async with hosting(log_of(3).files()) as host:
        yield host


@pytest.fixture
async def log(host):
    log = Log(LogConfig(host.url + "/", LOG.verifier.vkey))
    await log.refresh()
    return log


async def publish(host, log, files):
    host.files, host.asked = files, []
    await log.refresh()


def verified(log):
    return head.verify(log.evidence, TRUST, NOW)


async def status_of(log, path):
    with pytest.raises(Refusal) as caught:
        await log.tile(path)
    return caught.value.status


@pytest.mark.parametrize("compressed", [False, True])
async def test_it_staples_what_clients_verify(host, log, compressed):
    host.gzip = compressed
    for size in (4, 255, 256, 257, 1024):
        await publish(host, log, log_of(size).files())
        assert verified(log).size == size
        assert log.manifest == verified(log).manifest
        assert log.manifest.nodes[0].name == f"n{size - 1}"


async def test_only_the_checkpoint_is_fetched_until_the_log_grows(host, log):
    evidence = log.evidence
    await publish(host, log, host.files)
    assert (host.asked, log.evidence is evidence) == (["checkpoint"], True)
    await publish(host, log, log_of(3).files({"a": NOW + 7, "b": NOW + 7}))
    assert (host.asked, verified(log).expires) == (["checkpoint"], NOW + 7 + TRUST.max_age)


async def test_witnesses_are_left_to_clients(host, log):
    await publish(host, log, log_of(4).files({}))
    assert log.manifest.nodes[0].name == "n3"


async def test_it_falls_back_to_full_tiles(host, log):
    await publish(host, log, log_of(300).files() | {"checkpoint": log_of(9).note().encode()})
    assert verified(log).size == 9


async def test_it_never_moves_backwards(host, log):
    await publish(host, log, log_of(2).files())
    assert verified(log).size == 3


@pytest.mark.parametrize(
    ("files", "error"),
    [
        ({"checkpoint": 500}, NetworkError),
        ({"checkpoint": 302}, NetworkError),
        ({"checkpoint": b"<html>"}, FormatError),
        ({"checkpoint": bytes(1 << 20)}, TooLarge),
        ({"tile/entries/000.p/4": 404}, NetworkError),
        ({"tile/0/000.p/4": bytes(128)}, FormatError),
        (MemoryLog(filler(4), Signer.generate(ORIGIN, KeyType.ED25519)).files(), FormatError),
        (MemoryLog([*filler(2), entry("fork")]).files(), FormatError),
        (MemoryLog([*filler(2), entry("fork"), entry()]).files(), FormatError),
        (MemoryLog([*filler(3), b"not a manifest"]).files(), FormatError),
        (MemoryLog([*filler(3), entry("x")]).files() | log_of(4).tiles, FormatError),
        (
            {
                "tile/entries/000.p/4": MemoryLog([*filler(3), entry()]).files()[
                    "tile/entries/000.p/4"
                ]
            },
            FormatError,
        ),
    ],
)
async def test_the_last_good_evidence_outlasts_a_bad_log(host, log, files, error):
    evidence, host.gzip = log.evidence, True
    with pytest.raises(error):
        await publish(host, log, log_of(4).files() | files)
    assert log.evidence is evidence
    await publish(host, log, log_of(4).files())
    assert verified(log).size == 4


async def test_a_silent_log_times_out(monkeypatch):
    monkeypatch.setattr(remote_log, "TIMEOUT", 0.05)
    async with server.serve(lambda _: asyncio.Future(), "127.0.0.1:0") as silent:
        with pytest.raises(NetworkError, match="in time"):
            await Log(LogConfig(silent.url, LOG.verifier.vkey)).refresh()


@pytest.mark.parametrize("coding", ["gzip, gzip", "br", "zstd"])
async def test_only_one_layer_of_gzip_is_unpacked(coding):
    async def answer(request):
        body = gzip.compress(gzip.compress(bytes(1 << 20)))
        return web.Response(body=body, headers={"Content-Encoding": coding})

    async with server.serve(answer, "127.0.0.1:0") as listener:
        with pytest.raises(NetworkError, match="other than gzip"):
            await Log(LogConfig(listener.url, LOG.verifier.vkey)).refresh()


async def test_proxy_settings_are_ignored(host, log, monkeypatch):
    async with hosting({}) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        await publish(host, log, log_of(4).files())
    assert (proxy.asked, verified(log).size) == ([], 4)


async def test_maintain_reports_changes_of_state_once(host, log, capsys):
    async def polled():
        host.asked = []
        while host.asked.count("checkpoint") < 3:
            await asyncio.sleep(0.005)

    maintaining = asyncio.create_task(log.maintain(interval=0.001))
    for files in ({}, {"checkpoint": b"?"}, log_of(5).files()):
        host.files = files
        await polled()
    maintaining.cancel()
    await asyncio.wait([maintaining])
    assert verified(log).size == 5
    assert capsys.readouterr().err.split() == ["log_unreachable", "log_invalid", "log_recovered"]


@pytest.mark.parametrize("sizes", [[1100], [255, 256, 511, 1100]])
async def test_the_log_is_never_asked_for_a_clients_tile(host, log, sizes):
    for size in sizes:
        grown = log_of(size)
        await publish(host, log, grown.files())
    started_late = Log(LogConfig(host.url, LOG.verifier.vkey))
    await started_late.refresh()
    host.files, host.asked = {}, []
    for each in (log, started_late):
        for path, tile in grown.tiles.items():
            assert await each.tile(path) == tile
        assert await each.tile("tile/0/003.p/2") == grown.tiles["tile/0/003"][:64]
    assert host.asked == []


@pytest.mark.parametrize(("tile", "error"), [(bytes(8192), FormatError), (503, NetworkError)])
async def test_a_log_that_keeps_back_an_old_tile_is_not_followed(host, log, tile, error):
    with pytest.raises(error):
        await publish(host, log, log_of(1100).files() | {"tile/0/001": tile})
    assert verified(log).size == 3


async def test_a_log_that_is_too_large_is_refused_unread(host, log, monkeypatch):
    monkeypatch.setattr(gateway_log, "MAX_SIZE_FOLLOWED", 4)
    await publish(host, log, log_of(4).files())
    with pytest.raises(FormatError, match="over 4 entries"):
        await publish(host, log, log_of(5).files())
    assert host.asked == ["checkpoint"]


async def test_a_node_that_lags_catches_up_once_for_all_who_ask(host, log, monkeypatch):
    monkeypatch.setattr(gateway_log, "SHORTEST_INTERVAL", 0.001)
    monkeypatch.setattr(gateway_log, "CATCH_UP_WAIT", 100)
    host.files, host.asked = log_of(300).files(), []
    maintaining = asyncio.create_task(log.maintain(interval=1000))
    asking = [log.tile("tile/0/000") for _ in range(50)]
    *found, missing = await asyncio.gather(*asking, status_of(log, "tile/0/007"))
    maintaining.cancel()
    assert (found, missing) == ([host.files["tile/0/000"]] * 50, 404)
    assert host.asked.count("checkpoint") == 1
    assert "tile/0/007" not in host.asked


async def test_it_catches_up_for_a_roster_too(host, log, monkeypatch):
    monkeypatch.setattr(gateway_log, "SHORTEST_INTERVAL", 0.001)
    monkeypatch.setattr(gateway_log, "CATCH_UP_WAIT", 100)
    host.files = log_of(4).files()
    (path,) = (p for p in host.files.keys() - log_of(3).files() if p.startswith("roster/"))
    maintaining = asyncio.create_task(log.maintain(interval=1000))
    assert zlib.decompress(await log.file(path)) == host.files[path]
    maintaining.cancel()


async def test_a_client_can_hurry_neither_the_log_much_nor_wait_long(host, log, monkeypatch):
    monkeypatch.setattr(gateway_log, "SHORTEST_INTERVAL", 100)
    monkeypatch.setattr(gateway_log, "CATCH_UP_WAIT", 0.05)
    host.asked = []
    maintaining = asyncio.create_task(log.maintain(interval=1000))
    assert (await status_of(log, "tile/0/000"), host.asked) == (404, [])
    maintaining.cancel()


@pytest.mark.parametrize("path", ["checkpoint", "tile/entries/000.p/3", "tile/0/../../x", ""])
async def test_nothing_but_hash_tiles_is_passed_on(host, log, path):
    host.asked = []
    assert (await status_of(log, path), host.asked) == (404, [])


def test_a_bad_key_is_a_configuration_error():
    with pytest.raises(ConfigError, match=r"log\.key"):
        Log(LogConfig("https://log.test", "nonsense"))


def endorsed(size, serial, times=None, key=LOG):
    log = log_of(size)
    return log.files(times) | {"endorsement": endorsement.sign(key, serial, log.note(times))}


@pytest.fixture
async def mirrored(host):
    async with hosting({}) as one, hosting({}) as two:
        yield Log(LogConfig(host.url, LOG.verifier.vkey, (one.url, two.url))), one, two


async def test_it_starts_from_the_newest_mirror_while_the_log_is_down(host, mirrored):
    log, stale, fresh = mirrored
    host.files = {"endorsement": 502}
    with pytest.raises(NetworkError, match=f"{host.url}/endorsement answered 502"):
        await log.refresh()
    stale.files, fresh.files = endorsed(3, 1), endorsed(300, 2)
    await log.refresh()
    assert verified(log).size == 300
    assert await log.tile("tile/0/000") == fresh.files["tile/0/000"]


@pytest.mark.parametrize(
    "offer",
    [
        lambda: endorsed(3, 9),
        lambda: endorsed(4, 4, {"a": NOW - 9, "b": NOW - 9}),
        lambda: endorsed(4, 9, {}, Signer.generate(ORIGIN, KeyType.ED25519)),
        lambda: endorsed(5, 9) | {"endorsement": log_of(5).note({}).encode()},
        lambda: endorsed(5, 9) | {"tile/0/000.p/5": bytes(160)},
    ],
    ids=["fewer entries", "older cosignatures", "none", "not endorsed", "wrong tile"],
)
async def test_a_mirror_can_neither_roll_it_back_nor_spoil_its_proof(host, mirrored, offer):
    log, mirror, _ = mirrored
    mirror.files = offer()
    await publish(host, log, endorsed(4, 5))
    evidence = log.evidence
    assert (verified(log).size, verified(log).expires) == (4, NOW + TRUST.max_age)
    with pytest.raises(NetworkError):
        await publish(host, log, {})
    assert log.evidence is evidence


async def test_fresher_cosignatures_come_from_any_address(host, mirrored):
    log, mirror, _ = mirrored
    await publish(host, log, endorsed(4, 5))
    mirror.files = endorsed(4, 6, {"a": NOW + 7, "b": NOW + 7})
    await log.refresh()
    assert verified(log).expires == NOW + 7 + TRUST.max_age


async def test_a_silent_mirror_holds_nothing_up(host, monkeypatch):
    monkeypatch.setattr(remote_log, "TIMEOUT", 1000)
    monkeypatch.setattr("underseal_gateway.evidence.log.MIRROR_WAIT", 0.01)
    async with server.serve(lambda _: asyncio.Future(), "127.0.0.1:0") as silent:
        log = Log(LogConfig(host.url, LOG.verifier.vkey, (silent.url,)))
        await publish(host, log, endorsed(4, 1))
    assert verified(log).size == 4
