"""The `underseal_sandbox` fixture: a running service, with the client's state kept apart."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from underseal_sandbox import Sandbox


@pytest.fixture
def underseal_sandbox(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator["Sandbox"]:
    from underseal_sandbox import Sandbox

    monkeypatch.setenv("UNDERSEAL_STATE_DIR", str(tmp_path_factory.mktemp("underseal")))
    with Sandbox() as sandbox:
        yield sandbox
