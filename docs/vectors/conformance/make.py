"""Writes evidence-forged.json.gz and evidence-real.json, or with --check says if they are stale.

Run it with tests/ on PYTHONPATH. Each verdict is the one that its case states, and Python must
agree. What a passing case yields is Python's word.
"""

import gzip
import json
import sys
from os.path import commonprefix
from pathlib import Path

import real
from cases import GROUPS
from forge import forge

from support.conformance import verdict
from support.data import DATA
from support.vectors import edited

FOLDER = Path(__file__).parents[1]
wrong = []


def pieces(old, new, shortest=24):
    """Spells `new` as texts and as ranges of `old`, which keeps a case small."""
    starts = {old[at : at + shortest]: at for at in reversed(range(len(old)))}
    found, done, at = [], 0, 0
    while at < len(new):
        if (start := starts.get(new[at : at + shortest])) is None:
            at += 1
            continue
        size = len(commonprefix([old[start:], new[at : at + len(old)]]))  # noqa: RUF071
        found += [new[done:at], [start, start + size]]
        done = at = at + size
    return [piece for piece in (*found, new[done:]) if piece]


def edits(old, new, path=()):
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() <= new.keys():
        return [each for key in new for each in edits(old.get(key, ...), new[key], (*path, key))]
    if repr(old) == repr(new):
        return []
    if isinstance(old, str) and isinstance(new, str) and len(new) > 200:
        return [{"path": path, "join": pieces(old, new)}]
    return [{"path": path, "set": new}]


def judged(group, usual, case):
    name, check = f"{group}: {case['name']}", case["check"]
    found, expected = verdict(edited(usual, case["edits"]))
    if found != check:
        wrong.append(f"{name}: Python says {found}, not {check}: {expected}")
    return case | {"name": name} | ({} if check else {"expected": expected})


def forged():
    for kind, groups in GROUPS.items():
        usual, cases = forge(kind), [("as it is", None, {}), *(c for g in groups for c in g())]
        made = [
            {"name": name, "check": check, "edits": edits(usual, forge(kind, **changes))}
            for name, check, changes in cases
        ]
        yield {"input": usual, "cases": [judged(kind, usual, case) for case in made]}


def recorded():
    for vendor, make in real.SUITES.items():
        usual, cases = make()
        yield {"input": usual, "cases": [judged(vendor, usual, case) for case in cases]}


def write(name, suites):
    path, packed = FOLDER / name, name.endswith(".gz")
    text = json.dumps(list(suites), indent=None if packed else 1).encode() + b"\n"
    old = path.read_bytes() if path.exists() else b""
    if text == (gzip.decompress(old) if packed else old):
        return
    if "--check" in sys.argv:
        wrong.append(f"{name} is stale; run {sys.argv[0]}")
    else:
        path.write_bytes(gzip.compress(text, mtime=0) if packed else text)


write("evidence-forged.json.gz", forged())
if DATA.is_dir():
    write("evidence-real.json", recorded())
sys.exit("\n".join(wrong) or 0)
