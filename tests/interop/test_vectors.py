"""The published vectors are what their scripts make today. Making them is slow."""

import json
import os
import runpy
import subprocess
import sys

from support.conformance import verdict
from support.data import ROOT
from support.vectors import vector
from underseal_core import schema

DOCS = ROOT / "docs"
EVIDENCE = ["evidence-tdx", "evidence-snp", "evidence-dstack"]


def test_the_script_still_makes_the_vectors():
    made = runpy.run_path(str(DOCS / "vectors" / "make.py"))["vectors"]()
    made = json.loads(schema.to_json(made))
    assert made.keys() == {path.stem for path in DOCS.glob("vectors/*.json")} - {"evidence-real"}
    # The others hold random keys or the shaper's pacing.
    for name in ("binding", "size-classes", "request-table", "requests", "twins"):
        assert made[name] == vector(name)
    for name in EVIDENCE:
        assert verdict(made[name]["input"])[0] is None
        assert [c["name"] for c in made[name]["cases"]] == [
            c["name"] for c in vector(name)["cases"]
        ]


def test_the_forged_and_real_cases_are_not_stale():
    command = [sys.executable, DOCS / "vectors/conformance/make.py", "--check"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}, check=True)
