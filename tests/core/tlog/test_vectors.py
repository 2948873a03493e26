from base64 import b64decode

import pytest

from support.data import data_bytes, data_json
from underseal_core.errors import FormatError
from underseal_core.tlog import checkpoint, merkle, note, policy, proof, tiles
from underseal_core.tlog.keys import Verifier
from underseal_core.tlog.tree import Tree

NOTES = {case["file"]: case for case in data_json("tlog/notes/expected.json")}
TESSERA = "example.com/log/testdata+33d7b496+AeHTu4Q3hEIMHNqc6fASMsq3rKNx280NI+oO5xCFkkSx"
ARMORY = "armory-drive+5a95a41b+Abfbe1W4+bZB//VfIXxds+SWldvUKRFxKHIy2fyg5nBO"


def signed(name):
    return note.parse(data_bytes(f"tlog/{name}"))


def path_of(case):
    return [b64decode(item) for item in case["proof"] or ()]


def test_roots():
    vectors = data_json("tlog/merkle-roots.json")
    leaves = [merkle.leaf_hash(bytes.fromhex(entry)) for entry in vectors["entries_hex"]]
    assert [merkle.root(leaves[:n]).hex() for n in range(9)] == vectors["root_hex_by_size"]


def test_inclusion():
    def holds(case):
        leaf, index, size = b64decode(case["leafHash"]), case["leafIdx"], case["treeSize"]
        try:
            root = merkle.root_from_inclusion(leaf, index, size, path_of(case))
        except FormatError:
            return False
        return root == b64decode(case["root"])

    cases = data_json("tlog/merkle-inclusion.json")
    assert len(cases) == 98
    assert [case["id"] for case in cases if holds(case) == case["wantErr"]] == []


def test_consistency():
    def holds(case):
        old, new = b64decode(case["root1"]), b64decode(case["root2"])
        try:
            merkle.verify_consistency(case["size1"], old, case["size2"], new, path_of(case))
        except FormatError:
            return False
        return True

    cases = data_json("tlog/merkle-consistency.json")
    assert len(cases) == 98
    # That case's roots are 12 bytes long, and we insist on 32.
    assert [case["id"] for case in cases if holds(case) == case["wantErr"]] == [
        "additional/sizes-are-equal-one-and-proof-is-empty"
    ]


@pytest.mark.parametrize("name", NOTES)
def test_notes(name):
    case, opened = NOTES[name], signed(f"notes/{name}")
    assert opened.encode() == data_bytes(f"tlog/notes/{name}")
    keys = [key for key in map(Verifier.parse, case["vkeys"]) if key.line(opened)]
    found = {f"{key.name}+{key.key_id.hex()}": (key.kind, key.verify(opened)) for key in keys}
    assert found == {v["key"]: (v["type"], v.get("timestamp", 0)) for v in case["verified"]}
    lines = {f"{line.name}+{line.key_id.hex()}" for line in opened.signatures}
    assert lines - found.keys() == set(case["ignored"])

    text = opened.text.split(b"\n")
    text[1 if name.endswith(".checkpoint") else 0] += b"0"
    for key in keys:
        with pytest.raises(FormatError, match="not valid"):
            key.verify(opened._replace(text=b"\n".join(text)))


def test_a_quorum_does_not_make_up_for_the_logs_signature():
    rules = policy.parse(data_bytes("tlog/sigsum-production.policy").decode())
    opened = signed("notes/seasalp.checkpoint")
    assert (len(rules.logs), len(rules.witnesses)) == (2, 3)
    assert rules.quorum_time(rules.cosignatures(opened)) > 0
    with pytest.raises(FormatError, match="not signed by a log"):
        rules.open_checkpoint(opened)


def test_armory():
    entries = [data_bytes(f"tlog/armory/entry-{n}.note") for n in range(2)]
    for entry in entries:
        Verifier.parse(ARMORY).verify(note.parse(entry))
    data = data_bytes("tlog/armory/entry-1.tlog-proof")
    index, path, opened = parsed = proof.parse(data)
    assert parsed.encode() == data
    Verifier.parse(NOTES["armory.checkpoint"]["vkeys"][0]).verify(opened)
    _, size, root = checkpoint.parse(opened)
    assert merkle.root(list(map(merkle.leaf_hash, entries))) == root
    assert merkle.root_from_inclusion(merkle.leaf_hash(entries[1]), index, size, path) == root


def test_tessera():
    def read(tile):
        return data_bytes(f"tlog/tessera-log/{tile.path}")

    key = Verifier.parse(TESSERA)
    heads = [key.open_checkpoint(signed(f"tessera-log/checkpoint.{n}")) for n in range(16)]
    assert key.open_checkpoint(signed("tessera-log/checkpoint")) == heads[15]
    assert heads[0].root == merkle.EMPTY_ROOT
    for _, size, root in heads[1:]:
        tree = Tree(size, root, read)
        entries = tree.entries(0, read(tiles.last_bundle(size)))
        assert len(entries) == size
        for tile, data in tiles.append(size - 1, entries[-1], read).items():
            assert data == read(tile)
        for index, entry in enumerate(entries):
            path = tree.inclusion_proof(index)
            assert merkle.root_from_inclusion(merkle.leaf_hash(entry), index, size, path) == root
        for old in heads[1 : size + 1]:
            path = tree.consistency_proof(old.size)
            merkle.verify_consistency(old.size, old.root, size, root, path)
