"""The log's formats: notes, checkpoints, proofs, keys, policies, tiles and witness requests."""

import tempfile
from functools import cache
from pathlib import Path

from fuzz.harness import Target, join, no_error, public, split
from support.tlog import LOG, NOW, TRUST, WITNESSES, MemoryLog, filler
from underseal_core.protocol.evidence import LogEvidence
from underseal_core.protocol.service import LogTrust
from underseal_core.tlog import checkpoint, keys, note, proof, text, tiles
from underseal_core.tlog.tree import Tree
from underseal_core.verify import log as head
from underseal_core.verify import witnesses
from underseal_publisher.witness.witness import Witness

target = Target()

SMALL, GROWN = MemoryLog(filler(3)), MemoryLog(filler(5))
SIGNED, STAPLED = GROWN.note(), GROWN.stapled()


@target.parser(
    lambda: [SIGNED.encode(), GROWN.note({"a": NOW}).encode(), *public("tlog/notes/*.checkpoint")]
)
def signed_checkpoint(data):
    signed = note.parse(data)
    assert signed.encode() == data
    assert signed.text.startswith(checkpoint.parse(signed).encode())
    witnesses.policy_of(TRUST).cosignatures(signed)
    witnesses.policy_of(TRUST).open_checkpoint(signed)
    assert signed.text == SIGNED.text


@target.parser(lambda: [STAPLED.proof, STAPLED.proof.replace(b"index", b"extra AA==\nindex")])
def inclusion(data):
    parsed = proof.parse(data)
    with no_error():
        assert proof.parse(parsed.encode()) == parsed
    found = head.verify(
        LogEvidence(STAPLED.manifest, data, STAPLED.tiles, STAPLED.roster), TRUST, NOW
    )
    assert found.root == GROWN.root


@target.parser(lambda: [key.verifier.vkey.encode() for key in (LOG, *WITNESSES.values())])
def public_key(data):
    keys.Verifier.parse(data.decode(errors="surrogateescape")).verify(SIGNED)


@target.parser(lambda: [key.private_key().encode() for key in (LOG, *WITNESSES.values())])
def private_key(data):
    keys.Signer.parse(data.decode(errors="surrogateescape"))


def policies():
    yield TRUST.policy.encode()
    parties = f"log {LOG.verifier.vkey} https://l\nwitness a {WITNESSES['a'].verifier.vkey}\n"
    yield f"# Comment.\n{parties}group g any a\ngroup h all g\nquorum h\n".encode()


@target.parser(policies)
def policy(data):
    witnesses.quorum(SIGNED, LogTrust(data.decode(errors="surrogateescape")), NOW)


@target.parser(lambda: [b"tile/0/x001/234.p/5", b"tile/entries/000"])
def tile_path(data):
    assert tiles.Tile.parse(data.decode("latin-1")).path.encode() == data


@target.parser(
    lambda: [join(STAPLED.tiles["tile/0/000.p/5"], GROWN.files()["tile/entries/000.p/5"])]
)
def tile_and_bundle(data):
    tile, bundle = split(data, 2)
    assert Tree(5, GROWN.root, lambda _: tile).entries(0, bundle) == GROWN.entries


def witness_request(old_size, log):
    tree = Tree.of(log.size, log.root, log.tiles)
    path = tree.consistency_proof(old_size) if old_size else ()
    return text.encode_numbered_path("old", old_size, path, log.note({}).encode())


@cache
def witness():
    directory = tempfile.TemporaryDirectory()
    made = Witness.with_key(Path(directory.name), WITNESSES["a"])
    made.add_log(LOG.verifier.vkey)
    assert made.add_checkpoint(witness_request(0, SMALL), NOW)[0] == 200
    return made, directory


def fork():
    """It never extends what the witness has seen, so the witness's state stays the same."""
    return MemoryLog(filler(6)[1:])


@target.parser(lambda: [witness_request(0, SMALL), witness_request(3, fork())])
def add_checkpoint(data):
    status, _ = witness()[0].add_checkpoint(data, NOW)
    if status == 200:
        signed = note.parse(text.parse_numbered_path(data, "old")[2])
        assert checkpoint.parse(signed).root == SMALL.root
