import pytest

import underseal
from support.compose import node_compose
from support.service import CHAT, chat
from underseal_core.errors import ConfigError
from underseal_core.node_file.check import plan_of
from underseal_core.node_file.release import recompute
from underseal_core.node_file.secretvm.backend import check_backend
from underseal_core.protocol.gateway_config import TokenConfig
from underseal_net.monitor.registries import read_registries
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox import Sandbox, prepare
from underseal_sandbox.plan import SandboxOptions, Workload


@pytest.mark.parametrize(
    "options",
    [
        SandboxOptions(),
        SandboxOptions(workload=Workload.DSTACK),
        SandboxOptions(platform="snp", remote_backend=True),
    ],
)
def test_the_sandboxs_release_follows_from_its_file_and_its_registry(tmp_path, options):
    with prepare.prepared(tmp_path, options) as plan:
        (release,) = Publisher(plan.path("publisher")).manifest().releases
        compose = plan.published
        recompute(compose, "node", read_registries(plan.path("registry")), release)
        if options.remote:
            check_backend(prepare.backend_compose(plan), "backend", plan_of(compose, "node"))


@pytest.mark.parametrize("provider", ["configfs-tsm", "dstack"])
def test_an_operators_file_boots_with_its_models_and_limits(tmp_path, provider):
    tokens = TokenConfig(max_request_bytes=2000) if provider == "dstack" else None
    (path := tmp_path / "node").write_bytes(node_compose("mine", "vllm", provider, tokens=tokens))
    with (
        Sandbox(node_file=path) as sandbox,
        underseal.Client(sandbox.service, api_key=sandbox.api_key, trust_issuer=True) as client,
    ):
        (release,) = client.manifest().releases
        assert (release.gpu, release.workload == "dstack") == (False, provider == "dstack")
        assert release.containers[0] == plan_of(path.read_bytes(), "node").gateway_image
        assert client.post(CHAT, json=chat() | {"model": "mine"}).status_code == 200
        long = client.post(CHAT, json=chat("x" * 3000) | {"model": "mine"})
        assert long.status_code == (413 if tokens else 200)


def test_a_file_that_release_would_refuse_is_not_rehearsed(tmp_path):
    (path := tmp_path / "node").write_bytes(node_compose().replace(b"true", b"false", 1))
    with pytest.raises(ConfigError, match="read_only"):
        Sandbox(node_file=path)
