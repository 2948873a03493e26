from pathlib import Path
from shlex import join

import pytest

from apps.user import APPS


@pytest.mark.parametrize("version", ["1.109.1", "2.20.0"])
def test_the_factories_answer_and_raise_our_errors(user, shared, version):
    python = APPS / f"openai-{version}/bin/python"
    command = [python, Path(__file__).with_name("older_openai.py"), shared.service]
    assert user.type(join(map(str, command))).split() == [version, "model", "model"]
