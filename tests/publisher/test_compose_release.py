"""From a compose file and a registry to a release, and back."""

import hashlib

import pytest
from msgspec.structs import replace

from support.compose import (
    COMMIT,
    GATEWAY_IMAGE,
    REGISTRY,
    SERVER_IMAGE,
    digest,
    node_compose,
    snp_image,
    tdx_image,
)
from support.data import data_bytes
from underseal_core.attestation import registry as registries
from underseal_core.errors import ConfigError
from underseal_core.gateway_config import ModelConfig
from underseal_core.manifest import Backend, Model, Release
from underseal_publisher.compose import recompute, release_of

NODE = node_compose()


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


def test_the_digest_is_of_the_bytes_as_they_are():
    saved = b"\xef\xbb\xbf" + NODE.replace(b"\n", b"\r\n")
    assert release(saved) == replace(release(), compose_sha256=hashlib.sha256(saved).hexdigest())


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
    with pytest.raises(ConfigError, match=r"node\.yaml:\d+: .* model far: .* not in the registry"):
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
