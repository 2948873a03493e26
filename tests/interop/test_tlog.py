"""Other implementations read our log and cosign it."""

import asyncio
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.compose import REGISTRY
from support.data import ROOT
from support.publishing import create, grow, remote_witness, size_in_force
from support.tlog import ORIGIN
from underseal_core.protocol.gateway_config import LogConfig
from underseal_core.verify import log as head
from underseal_core.verify.witnesses import policy_of
from underseal_gateway.evidence.log import Log
from underseal_net.monitor.monitor import Monitor
from underseal_publisher.log.server import serving

TOOLS = ROOT / ".cache/tlog"
SUMDB = [TOOLS / "sumdb-check"]
SCALES = [TOOLS / "python/bin/python", Path(__file__).parent / "tlog/scales_check.py"]
SIZE = 300


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A log with full tiles and both kinds of cosignature, and some of its earlier checkpoints."""
    folder = tmp_path_factory.mktemp("tlog")

    async def build():
        async with remote_witness(folder, "witness.test") as (witness, address):
            publisher = await asyncio.to_thread(
                create, folder / "p", witnesses=[address], built_in=1
            )
            witness.add_log(publisher.vkey)
            for start, end in ((2, 7), (8, 256), (257, SIZE)):
                await asyncio.to_thread(grow, publisher, range(start, end + 1))
                shutil.copy(publisher.log_directory / "checkpoint", folder / f"checkpoint.{end}")
        return publisher

    return asyncio.run(build()), sorted(folder.glob("checkpoint.*"))


def test_go_sumdb_verifies_our_log(built):
    publisher, earlier = built
    assert int(run(*SUMDB, publisher.log_directory, publisher.vkey, *earlier)) == SIZE


def test_tlog_scales_verifies_our_log_and_cosignatures(built):
    publisher, _ = built
    witnesses = [party.key for party in policy_of(publisher.service().log).witnesses.values()]
    assert [key.kind for key in witnesses] == [0x04, 0x06]
    vkeys = [publisher.vkey, *(key.vkey for key in witnesses)]
    assert int(run(*SCALES, publisher.log_directory, *vkeys)) == SIZE


@pytest.mark.parametrize("peer", [SUMDB, SCALES], ids=["sumdb", "scales"])
@pytest.mark.parametrize(
    ("path", "old", "new"),
    [("tile/entries/000", b'"roster"', b'"rotser"'), ("checkpoint", b"releases\n", b"released\n")],
)
def test_both_would_notice_a_change(built, tmp_path, peer, path, old, new):
    publisher, _ = built
    folder = shutil.copytree(publisher.log_directory, tmp_path / "log")
    (folder / path).write_bytes((folder / path).read_bytes().replace(old, new))
    with pytest.raises(subprocess.CalledProcessError):
        run(*peer, folder, publisher.vkey)


@contextmanager
def listening(command, port):
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield
        finally:
            process.terminate()


async def test_aics_witness_cosigns_our_log(tmp_path, port):
    def aics(command, *options):
        return [TOOLS / "python/bin/aics-witness", command, "-c", tmp_path / "aics.json", *options]

    listen = f"127.0.0.1:{port}"
    words = run(*aics("init", "--name", "aics.test/1", "--listen", listen)).split()
    vkey = next(word for word in words if word.startswith("aics.test/1+"))
    publisher = create(tmp_path / "p", witnesses=[(vkey, f"http://{listen}")])
    run(*aics("add-log", "--origin", ORIGIN, "--vkey", publisher.vkey))
    trust, said = publisher.service().log, []

    with listening(aics("serve", "--listen", listen), port):
        # The first request gets a 409, since the witness has missed the log's first checkpoint.
        for sizes in (range(2, 4), range(4, 12), ()):
            grow(publisher, sizes)
        assert size_in_force(publisher) == 11
        async with serving(publisher.log_directory, "127.0.0.1:0") as listener:
            log = Log(LogConfig(listener.url, publisher.vkey))
            await log.refresh()
            await Monitor(trust, listener.url, REGISTRY, tmp_path, said.append).check(time.time)
    summary = head.verify(log.evidence, trust, int(time.time())).summary
    assert summary.endswith("cosigned by aics.test/1")
    assert [line for line in said if not line.startswith("entry")] == [
        "ok: 11 entries on one history, cosigned by aics.test/1"
    ]
