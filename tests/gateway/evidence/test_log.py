import asyncio
import gzip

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


async def test_tiles_are_checked_and_cached_within_a_bound(host, log, monkeypatch):
    monkeypatch.setattr(gateway_log, "CACHED_TILES", 2)
    large = log_of(1100)
    await publish(host, log, large.files() | {"tile/0/001": bytes(8192)})
    assert await status_of(log, "tile/0/001") == 503
    await publish(host, log, large.files())
    for number in (1, 1, 2, 1, 3, 1):
        assert await log.tile(f"tile/0/00{number}") == large.tiles[f"tile/0/00{number}"]
    assert await log.tile("tile/1/000.p/4") == large.tiles["tile/1/000.p/4"]
    assert await log.tile("tile/0/003.p/2") == large.tiles["tile/0/003"][:64]
    assert host.asked == ["checkpoint", "tile/0/001", "tile/0/002", "tile/0/003", "tile/0/001"]


async def test_a_node_that_lags_passes_on_later_tiles_without_keeping_them(host, log):
    for tile in (bytes(8192), log_of(300).tiles["tile/0/000"]):
        host.files = {"tile/0/000": tile}
        assert await log.tile("tile/0/000") == tile
    assert await status_of(log, "tile/0/001") == 404
    host.files = {"tile/0/000": 500}
    assert await status_of(log, "tile/0/000") == 503


async def test_tiles_that_may_not_exist_do_not_crowd_out_those_that_do(host, log, monkeypatch):
    async def fetch(tile):
        return b"found" if tile.number == 0 else await asyncio.Future()

    monkeypatch.setattr(log, "_fetch", fetch)
    guesses = [asyncio.create_task(log.tile(f"tile/0/{number}")) for number in range(100, 120)]
    await asyncio.sleep(0)
    assert await log.tile("tile/0/000.p/2") == b"found"
    assert not any(guess.done() for guess in guesses)
    for guess in guesses:
        guess.cancel()


@pytest.mark.parametrize("path", ["tile/0/000.p/2", "tile/0/100"], ids=["in the tree", "past it"])
async def test_few_requests_can_wait_for_the_log(log, monkeypatch, path):
    async def fetch(tile):
        await answering.wait()
        return b"found"

    answering = asyncio.Event()
    monkeypatch.setattr(log, "_fetch", fetch)
    most = gateway_log.MAX_TILE_WAITS
    waiting = [asyncio.create_task(log.tile(path)) for _ in range(most)]
    late = asyncio.create_task(status_of(log, path))
    await asyncio.sleep(0)
    assert late.done()
    assert late.result() == 503

    waiting[-1].cancel()  # A hang-up frees its place.
    await asyncio.sleep(0)
    waiting[-1] = asyncio.create_task(log.tile(path))
    await asyncio.sleep(0)
    answering.set()
    assert await asyncio.gather(*waiting) == [b"found"] * most
    assert await log.tile(path) == b"found"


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
