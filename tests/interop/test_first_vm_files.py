"""Docker Compose reads each file of `first-vm` as we mean it."""

import json

import pytest

from interop.test_compose_files import config_of
from underseal_gateway.commands.first_vm import steps

IMAGE = f"registry.example/gateway@sha256:{'a' * 64}"


@pytest.mark.parametrize("platform", steps.PLATFORMS)
def test_compose_reads_each_file(platform, tmp_path):
    hosting = steps.PLATFORMS[platform]
    for step in hosting.steps:
        file = steps.file_for(hosting, step, IMAGE, unconfined=True)
        if hosting.is_dstack:
            file = json.loads(file)["docker_compose_file"].encode()
        probe = config_of(file, tmp_path)["services"]["probe"]
        assert probe["command"][:3] == ["probe", "--step", steps.deployed_at(step)]
        assert (probe["ports"][0]["published"], probe["volumes"][0]["source"]) == ("8000", "marks")
