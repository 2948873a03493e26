"""The files in compose/, as far as Python alone can check them."""

import re
import runpy

import pytest

from support.compose import COMMIT, REGISTRY, dstack_row, filled
from support.data import ROOT
from underseal_core.errors import ConfigError
from underseal_core.node_file.check import plan_of
from underseal_core.node_file.release import release_of

TEMPLATES = sorted((ROOT / "compose" / "node").iterdir())


def test_the_templates_are_what_the_generator_writes():
    templates = runpy.run_path(str(ROOT / "compose" / "templates.py"))["templates"]
    on_disk = {path.stem: path.read_bytes() for path in TEMPLATES}
    assert on_disk == dict(templates()), "run: python compose/templates.py"


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_is_released_once_its_blanks_are_filled(path):
    assert not re.search("[0-9a-f]{32}", path.read_text())
    with pytest.raises(ConfigError, match="needs its digest"):
        plan_of(path.read_bytes(), path.name)
    release = release_of(
        filled(path),
        path.name,
        [*REGISTRY, dstack_row()],
        name="a",
        source_commit=COMMIT,
        expires=1,
    )
    assert (release.workload == "dstack") == (path.suffix == ".json")
    assert release.gpu == ("gpu" in path.stem)
    assert release.models[0].shared_cache == ("ollama" in path.stem)
    assert (release.models[0].backend is not None) == ("remote" in path.stem)
