"""From a compose file and a registry to a release, and back."""

import hashlib
from pathlib import Path

import pytest
from msgspec.structs import replace

from support.compose import (
    COMMIT,
    GATEWAY_IMAGE,
    REGISTRY,
    SERVER_IMAGE,
    digest,
    filled,
    node_compose,
    snp_image,
    tdx_image,
)
from support.data import ROOT, data_bytes
from underseal_core.attestation.types import Policy, SnpTcb
from underseal_core.errors import ConfigError
from underseal_core.node_file.check import plan_of
from underseal_core.node_file.common.settings import require_policy
from underseal_core.node_file.release import recompute, release_of
from underseal_core.protocol.gateway_config import ModelConfig
from underseal_core.protocol.manifest import Backend, Model, Release
from underseal_core.workload.secretvm import registry as registries

NODE = node_compose()
FIRST_LAYOUT = Path(__file__).with_name("first_layout")


def release(compose=NODE, registry=REGISTRY, **options):
    options = {"name": "one", "source_commit": COMMIT, "expires": 2000} | options
    return release_of(compose, "node.yaml", registry, **options)


def with_backend(image, url="https://backend.example:21434"):
    backend = Backend(digest("backend"), (image,))
    model = ModelConfig("far", url, digest("far"), "vllm", ("TEE",), (), backend)
    return node_compose(more=[model])


def test_a_release_says_what_the_file_runs():
    compose = node_compose(server="ollama", gpu=True)
    assert release(compose) == Release(
        name="one",
        compose_sha256=hashlib.sha256(compose).hexdigest(),
        images=(tdx_image(),),
        containers=(GATEWAY_IMAGE, SERVER_IMAGE),
        source_commit=COMMIT,
        models=(Model("smol:135m", digest("weights"), "ollama", shared_cache=True),),
        gpu=True,
        expires=2000,
    )


@pytest.mark.parametrize(
    ("saved", "change"),
    [
        (b"\xef\xbb\xbf" + NODE, "1: .* byte order mark"),
        (NODE.replace(b"\n", b"\r\n"), "1: .* not CRLF"),
        (b"# Ours.\n" + NODE, "1: .* drops comments"),
        (NODE + b"\n", "blank lines"),
        (NODE.rstrip(), "ends the last line"),
        (NODE.replace(b"restart: no", b"restart: 'no'"), "becomes `    restart: no`"),
        (NODE.replace(b"outside: {}", b"outside:"), "becomes `      outside: null`"),
        (NODE.replace(b"#_Keep_this_long", b"# Keep this long"), "CONFIG: .* folds lines"),
    ],
    ids=range(8),
)
def test_a_file_that_the_platform_would_rewrite_is_not_released(saved, change):
    with pytest.raises(ConfigError, match=change) as caught:
        release(saved)
    assert "SecretVM would rewrite" in str(caught.value)


@pytest.mark.parametrize("path", sorted(FIRST_LAYOUT.iterdir()), ids=lambda path: path.stem)
def test_a_file_of_the_first_layout_is_monitored_but_no_longer_released(path):
    old = b"\xef\xbb\xbf" + filled(path).replace(b"\n", b"\r\n")
    same = release(filled(ROOT / "compose" / "node" / path.name))
    logged = replace(same, compose_sha256=hashlib.sha256(old).hexdigest())
    recompute(old, "old.yaml", REGISTRY, logged)
    with pytest.raises(ConfigError, match="read_only: must be true"):
        recompute(old.replace(b"read_only: true", b"read_only: false"), "old", REGISTRY, logged)
    with pytest.raises(ConfigError, match="earlier version's layout"):
        release(old)


@pytest.mark.parametrize(
    ("policy", "looser"),
    [
        (Policy(("UpToDate", "OutOfDate")), "in OutOfDate"),
        (Policy(snp_floor={"Genoa": SnpTcb(9, 9, 9, 4)}), "in snp_floor.Genoa"),
        (Policy(snp_floor={"Milan": SnpTcb(9, 9, 9, 9)}), "in snp_floor.Milan"),
    ],
)
def test_a_gateway_asks_as_much_of_its_backends_as_clients_ask_of_it(policy, looser):
    clients = Policy(snp_floor={"Genoa": SnpTcb(5, 5, 5, 5)})
    config = plan_of(with_backend(tdx_image()), "node.yaml").config
    for enough in (clients, Policy(), Policy(snp_floor={"Genoa": SnpTcb(5, 6, 5, 5)})):
        require_policy(replace(config, policy=enough), clients, "node.yaml")
    with pytest.raises(ConfigError, match=looser):
        require_policy(replace(config, policy=policy), clients, "node.yaml")


def test_a_larger_mask_of_mitigations_may_still_lack_one():
    def floor(mask):
        return Policy(snp_floor={"Genoa": SnpTcb(5, 5, 5, 5, mitigations=mask)})

    config = plan_of(with_backend(tdx_image()), "node.yaml").config
    require_policy(replace(config, policy=floor(0b11)), floor(0b01), "node.yaml")
    with pytest.raises(ConfigError, match=r"in snp_floor\.Genoa"):
        require_policy(replace(config, policy=floor(0b10)), floor(0b01), "node.yaml")


@pytest.mark.parametrize(
    ("provider", "gpu", "image"),
    [
        ("tdx-guest", False, tdx_image()),
        ("configfs-tsm", False, tdx_image("prod-gcp")),
        ("sev-guest", False, snp_image()),
        ("sev-guest", True, snp_image("gpu_prod")),
    ],
)
def test_only_the_platforms_production_images_are_named(provider, gpu, image):
    assert release(node_compose(provider=provider, gpu=gpu)).images == (image,)


def test_a_dev_image_is_never_released():
    with pytest.raises(ConfigError, match="no production image"):
        release(registry=[tdx_image("dev")])
    with pytest.raises(ConfigError, match=r"version 'v9'; it has v0\.0\.34"):
        release(registry=[*REGISTRY, tdx_image("dev", "v9")], versions=["v9"])


def test_versions_and_templates_choose_rows():
    old, new, large = tdx_image(version="v0.0.9"), tdx_image(), tdx_image(template="large")
    registry = [old, new, new, large, tdx_image(version="v0.0.35-beta.1")]
    assert release(registry=registry).images == (new, large)
    assert release(registry=registry, templates=["large"]).images == (large,)
    assert release(registry=registry, versions=["v0.0.9"]).images == (old,)
    with pytest.raises(ConfigError, match="template 'huge'; it has large, small"):
        release(registry=registry, templates=["small", "huge"])


@pytest.mark.parametrize(
    ("provider", "gpu", "rows"),
    [
        ("tdx-guest", False, {("small", "v0.0.34")}),
        ("tdx-guest", True, {("4xlarge_256GB_gpu", "v0.0.33")}),
        ("configfs-tsm", False, {("large-gcp-tdx", "v0.0.30"), ("xlarge-gcp-tdx", "v0.0.30")}),
    ],
)
def test_the_newest_rows_of_the_real_registry(provider, gpu, rows):
    registry = registries.parse(data_bytes("attestation/secretvm/registry_tdx.csv"), "tdx.csv")
    images = release(node_compose(provider=provider, gpu=gpu), registry).images
    assert {(image.template_name, image.artifacts_ver) for image in images} == rows


def test_a_backends_images_are_production_rows_of_the_registry():
    assert release(with_backend(snp_image())).models[1].backend.images == (snp_image(),)
    with pytest.raises(ConfigError, match=r"node\.yaml: model far: .* not in the registry"):
        release(with_backend(replace(tdx_image(), rootfs_data=digest("own build"))))
    with pytest.raises(ConfigError, match="dev image"):
        release(with_backend(tdx_image("dev")))


def test_a_backend_address_on_which_the_gateway_would_not_start_is_refused():
    with pytest.raises(ConfigError, match="no path"):
        release(with_backend(tdx_image(), "https://backend.example/v1"))


def test_the_name_and_the_commit_are_checked():
    with pytest.raises(ConfigError, match="name"):
        release(name="two words")
    with pytest.raises(ConfigError, match="full Git id"):
        release(source_commit="main")


def test_a_monitor_recomputes_a_release_from_a_later_registry():
    later = [tdx_image(template="large"), *reversed(REGISTRY), tdx_image(version="v0.0.35")]
    recompute(NODE, "node.yaml", later, release())
    with pytest.raises(ConfigError, match="not in the registry"):
        recompute(NODE, "node.yaml", later[:1], release())


@pytest.mark.parametrize(
    ("lie", "reason"),
    [
        ({"images": (tdx_image(), tdx_image("dev"))}, "no production image"),
        ({"images": (snp_image(),)}, "no production image"),
        ({"compose_sha256": digest("other")}, "`compose_sha256`"),
        ({"containers": (GATEWAY_IMAGE,)}, "`containers`"),
        ({"models": (Model("smol:135m", digest("better"), "llama.cpp"),)}, "`models`"),
        ({"gpu": True}, "`gpu`"),
        ({"source_commit": "--output=x"}, "full Git id"),
    ],
)
def test_a_monitor_sees_a_release_that_does_not_follow_from_its_file(lie, reason):
    with pytest.raises(ConfigError, match=reason):
        recompute(NODE, "node.yaml", REGISTRY, replace(release(), **lie))
