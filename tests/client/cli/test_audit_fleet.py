"""When the audit says that a relay can choose a user's machine."""

from types import SimpleNamespace

import pytest

from underseal._cli.audit.of_nodes import of_fleet
from underseal_core.protocol.manifest import Node


@pytest.mark.parametrize(
    ("rare", "min_nodes", "named"),
    [(1, 1, True), (2, 1, True), (2, 2, False), (3, 1, False), (0, 1, False)],
)
def test_machines_are_counted_for_each_model(rare, min_nodes, named):
    nodes = [Node(f"n{n}", f"{n:032x}", () if n < rare else ("common",)) for n in range(12)]
    release = SimpleNamespace(models=[SimpleNamespace(name=name) for name in ("common", "rare")])
    manifest = SimpleNamespace(nodes=nodes, releases=[release])
    (finding,) = of_fleet(manifest, SimpleNamespace(min_nodes=min_nodes))
    assert ("so few machines serve rare that the relay can choose" in finding.detail) == named
    assert "common" not in finding.detail
