"""A log in memory that signs whatever it is told to, and a web server for its files."""

import gzip
from contextlib import asynccontextmanager
from functools import cache
from types import SimpleNamespace

from aiohttp import web

from support.compose import digest, tdx_image
from underseal_core import schema
from underseal_core.protocol.evidence import LogEvidence
from underseal_core.protocol.manifest import Manifest, Node, Release
from underseal_core.protocol.service import LogTrust
from underseal_core.tlog import merkle, tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.keys import KeyType, Signer
from underseal_core.tlog.note import Note
from underseal_core.tlog.proof import Proof
from underseal_core.tlog.tiles import Tile
from underseal_core.verify import log
from underseal_net import server

NOW = 1_800_000_000
ORIGIN = "log.test/releases"
LOG = Signer(ORIGIN, KeyType.ED25519, bytes([1]) * 32)
WITNESSES = {
    "a": Signer("a.test", KeyType.ED25519_COSIGNATURE, bytes([2]) * 32),
    "b": Signer("b.test", KeyType.MLDSA44_COSIGNATURE, bytes([3]) * 32),
    "c": Signer("c.test", KeyType.MLDSA44_COSIGNATURE, bytes([4]) * 32),
}
TRUST = LogTrust(
    f"log {LOG.verifier.vkey}\n"
    + "".join(f"witness {name} {key.verifier.vkey}\n" for name, key in WITNESSES.items())
    + "group most 2 a b c\nquorum most\n"
)
ROSTERS = {}  # By entry.


def release(name):
    """A release whose compose file is its name."""
    return Release(name, digest(name), (tdx_image(),), (), "0" * 40, (), False, NOW)


def entry(*names, node="n"):
    return encoded(Manifest(2, tuple(map(release, names)), (Node(node, "0" * 32),)))


def encoded(manifest):
    """Returns its entry. Every `MemoryLog` then has its roster."""
    data, roster = manifest.encode()
    ROSTERS[data] = roster
    return data


@cache
def filler(count):
    return tuple(entry(node=f"n{index}") for index in range(count))


class MemoryLog:
    """Its tiles come from their definition, not from the code that appends to a real log."""

    def __init__(self, entries, key=LOG):
        self.entries = list(entries)
        self.size = len(self.entries)
        self.key = key
        self.leaves = list(map(merkle.leaf_hash, self.entries))
        self.root = merkle.root(self.leaves)
        self.tiles = {}
        row, level = self.leaves, 0
        while row:
            parts = [row[start : start + 256] for start in range(0, len(row), 256)]
            for number, part in enumerate(parts):
                self.tiles[Tile(level, number, len(part)).path] = b"".join(part)
            row, level = [merkle.root(part) for part in parts if len(part) == 256], level + 1

    def note(self, times=None):
        unsigned = Note(Checkpoint(ORIGIN, self.size, self.root).encode(), ())
        times = dict.fromkeys(WITNESSES, NOW) if times is None else times
        lines = [WITNESSES[name].sign(unsigned, time) for name, time in times.items()]
        return unsigned.signed([self.key.sign(unsigned), *lines])

    def stapled(self, times=None, index=-1):
        index %= self.size
        path = merkle.inclusion_proof(index, self.size, lambda a, b: merkle.root(self.leaves[a:b]))
        edge = {tile.path: self.tiles[tile.path] for tile in tiles.edge(self.size)}
        data, proof = self.entries[index], Proof(index, path, self.note(times))
        return LogEvidence(data, proof.encode(), edge, ROSTERS.get(data))

    def head(self):
        return log.verify(self.stapled(), TRUST, NOW)

    def files(self, times=None):
        bundles = {}
        for start in range(0, self.size, 256):
            part = self.entries[start : start + 256]
            path = Tile(tiles.ENTRIES, start // 256, len(part)).path
            bundles[path] = b"".join(len(one).to_bytes(2) + one for one in part)
        named = filter(None, map(ROSTERS.get, self.entries))
        rosters = {f"roster/{schema.digest(roster)}": roster for roster in named}
        return {"checkpoint": self.note(times).encode(), **self.tiles, **bundles, **rosters}


@asynccontextmanager
async def hosting(files):
    """Serves `.files`, where a number is a status, and notes each path in `.asked`."""
    host = SimpleNamespace(files=dict(files), asked=[], gzip=False)

    async def handle(request):
        host.asked.append(request.path[1:])
        body = host.files.get(request.path[1:], 404)
        if isinstance(body, int):
            return web.Response(status=body)
        if host.gzip:
            return web.Response(body=gzip.compress(body), headers={"Content-Encoding": "gzip"})
        return web.Response(body=body)

    async with server.serve(handle, "127.0.0.1:0") as listener:
        host.url = listener.url
        yield host
