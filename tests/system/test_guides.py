"""The guides, the README and the sandbox's page work as they are written."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.containers import in_namespaces
from support.data import ROOT
from support.pages import blocks
from support.recipes import SECTION

# Every other block must run. Each key is how a block starts.
CANNOT_RUN = {
    "pip install": "needs the network; test_install.py installs each extra",
    "make demo": "CI runs these targets itself",
    "const ai = new OpenAI": "needs Node.js; make typescript runs it, in example/script.mjs",
    "make images": "needs a registry to push to; test_images.py builds the images",
    "SERVER_IMAGE=": "needs a registry",
    "mkdir weights": "needs dstack's tool; test_guest_dstack.py runs the lines before it",
    "dstack-mr": "needs dstack's tools",
    "vmm-cli.py": "needs a dstack host",
    "caddy": "needs a public name and a certificate authority",
    "certbot": "needs a public name and a certificate authority",
    "(umask 077; tar": "the test of the second day runs it",
    "tar -": "the test of the second day runs it",
    "cd compose/publisher": "needs Docker, so test_guest_publisher.py runs it",
    "cd compose/relay": "needs Docker, so test_guest_secretvm.py runs it",
    "cd compose/kubernetes": "needs a cluster",
    '{"relay"': "is output, not a command",
}


@pytest.mark.parametrize("start", CANNOT_RUN)
def test_each_excuse_is_still_needed(start):
    assert any(block.text.startswith(start) for block in blocks())


def follow(script, folder):
    subprocess.run(
        in_namespaces(sys.executable, Path(__file__).with_name(script), folder),
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        check=True,
        timeout=500,
    )


@pytest.mark.timeout(600)
def test_the_second_day_loses_no_prompt(tmp_path):
    follow("second_day.py", tmp_path)


@pytest.mark.timeout(600)
def test_the_released_service_takes_the_upgrade_and_its_programs_still_run(tmp_path):
    follow("upgrading.py", tmp_path)


@pytest.mark.timeout(600)
def test_every_other_block_runs(tmp_path):
    follow("following_guides.py", tmp_path)
    ran = json.loads((tmp_path / "ran.json").read_text())
    left = [block for block in blocks() if [block.page, block.number] not in ran]
    left = [block for block in left if block.text not in SECTION]  # `make apps` runs those.
    assert [str(block) for block in left if not block.text.startswith(tuple(CANNOT_RUN))] == []
