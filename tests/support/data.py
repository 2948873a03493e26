"""Public vectors and real evidence, which are kept outside the repository."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT.parent / "shared" / "data"


def data_path(name):
    if not DATA.is_dir():
        pytest.skip("the public vectors are not in ../shared/data", allow_module_level=True)
    return DATA / name


def data_bytes(name):
    return data_path(name).read_bytes()


def data_json(name):
    return json.loads(data_bytes(name))
