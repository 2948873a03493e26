"""What the audit says of a fleet and a release, beyond their evidence."""

from types import SimpleNamespace

import pytest

from underseal._cli.audit.of_log import of_release
from underseal._cli.audit.of_nodes import of_fleet
from underseal_core.protocol.manifest import Model, Node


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


def test_a_releases_own_fields_are_on_trust():
    model = Model("m", "0" * 64, "vllm", extra_fields=("user_id",))
    release = SimpleNamespace(
        name="r", compose_sha256="", source_commit="", containers=("image",), models=[model]
    )
    *_, last = of_release(release, registry=True, shared_cache=False, rebuild=None)
    assert (last.verdict, "user_id" in last.detail) == ("assumed", True)
