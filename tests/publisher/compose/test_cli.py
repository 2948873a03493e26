"""The `compose` and `check-compose` commands."""

import hashlib

import pytest
from typer.testing import CliRunner

from support.compose import COMMIT, GATEWAY_IMAGE, SERVER_IMAGE, backend_compose, digest, read
from support.data import data_path
from underseal_core.errors import ConfigError
from underseal_core.node_file.check import plan_of, releasable
from underseal_core.node_file.common.choices import backend_parallel
from underseal_core.node_file.common.yaml_source import Document
from underseal_core.node_file.release import release_of
from underseal_core.workload.secretvm import registry as registries
from underseal_net.process.command import new_app
from underseal_publisher.compose import cli
from underseal_publisher.compose.weights_digest import weights_digest
from underseal_publisher.log.publisher import Publisher

app = new_app("")
app.command()(cli.compose)
app.command()(cli.check_compose)

LOCAL = {"server_image": SERVER_IMAGE, "weights_url": "https://models.example/smol"}
DIGEST = {"weights_sha256": digest("weights")}


@pytest.fixture(scope="module")
def publisher(tmp_path_factory):
    return Publisher.create(
        tmp_path_factory.mktemp("publisher"),
        origin="log.example",
        relay="https://relay.example",
        nodes=["one"],
        log_url="https://log.example",
    )


@pytest.fixture
def compose(publisher):
    def run(*flags, **options):
        options = {
            "platform": "scrt-tdx",
            "server": "llama.cpp",
            "model": "smol:135m",
            "gateway_image": GATEWAY_IMAGE,
            "service": publisher.service_path,
        } | options
        words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        result = CliRunner().invoke(app, ["compose", *flags, *words], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout_bytes

    return run


def test_a_model_and_a_platform_become_a_file_that_passes(compose, publisher, tmp_path):
    (tmp_path / "smol.gguf").write_bytes(b"GGUF and so on")
    flags = "--gpu", "--tokens=sqlite", "--tune=ctx-size=8192", "--tune=embeddings"
    written = compose(*flags, platform="sev-snp", weights=tmp_path / "smol.gguf", **LOCAL)
    plan = plan_of(written, "node.yaml")
    assert plan.config.models[0].weights_sha256 == digest("GGUF and so on")
    assert (plan.config.log.url, plan.config.log.key) == ("https://log.example", publisher.vkey)
    assert (plan.config.hardware.provider, plan.config.hardware.gpu) == ("sev-guest", True)
    assert plan.config.tokens.sqlite
    assert plan.servers[0].tuning == {"--ctx-size": "8192", "--embeddings": None, "--parallel": "4"}

    (tmp_path / "node.yaml").write_bytes(written)
    checked = CliRunner().invoke(app, ["check-compose", str(tmp_path / "node.yaml")])
    assert checked.output == f"{hashlib.sha256(written).hexdigest()}\n"


@pytest.mark.parametrize("platform", ["scrt-tdx", "dstack-tdx"])
def test_a_vision_model_gets_its_second_file(compose, tmp_path, platform):
    (tmp_path / "eyes.gguf").write_bytes(b"GGUF eyes")
    places = LOCAL | {"projector_url": "https://models.example/eyes"}
    if platform == "dstack-tdx":
        places = {"server_image": SERVER_IMAGE, "verity_root": digest("root")}
    written = compose(platform=platform, projector=tmp_path / "eyes.gguf", **places, **DIGEST)
    (model,) = releasable(written, "node").config.models
    assert (model.projector_sha256, "vision" in model.abilities) == (digest("GGUF eyes"), True)
    for word in (b"/weights/mmproj.gguf", b"--projector-sha256"):
        assert word in written
    with pytest.raises(ConfigError, match="--projector-url goes with"):
        compose(projector=tmp_path / "eyes.gguf", **LOCAL, **DIGEST)
    with pytest.raises(ConfigError, match=r"for llama\.cpp"):
        compose(
            server="ollama", platform=platform, projector=tmp_path / "eyes.gguf", **places, **DIGEST
        )


def test_llama_cpps_slots_each_get_a_share_of_the_context(compose):
    written = compose("--tune=ctx-size=8192", **LOCAL, **DIGEST)
    (model,) = releasable(written, "node").config.models
    assert (model.parallel, model.context_length) == (4, 2048)
    with pytest.raises(ConfigError, match="more than the 2,048 tokens"):
        releasable(written.replace(b"context_length = 2048", b"context_length = 8192"), "node")
    with pytest.raises(ConfigError, match="needs --parallel"):
        releasable(written.replace(b'      - --parallel\n      - "4"\n', b""), "node")


def test_a_tokens_cap_leaves_room_for_a_prompt_in_vllms_context(compose, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_text("weights")

    def cap(context, *more):
        tune = f"--tune=max-model-len={context}"
        written = compose(tune, *more, server="vllm", weights=folder, tokens="valkey", **LOCAL)
        return releasable(written, "node").config.models[0].max_output_tokens

    assert [cap(8192), cap(65536), cap(8192, "--max-output-tokens=6000")] == [4096, 8192, 6000]
    with pytest.raises(ConfigError, match="no room"):
        cap(8192, "--max-output-tokens=8192")


def test_a_folders_digest_is_that_of_its_visible_files_in_byte_order(compose, tmp_path):
    folder = tmp_path / "model"
    for name in ("c.json", "B.json", "a/model.safetensors", "a.txt", ".cache/x", ".gitattributes"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "link.json").symlink_to("c.json")
    names = "B.json", "a.txt", "a/model.safetensors", "c.json"
    listing = "".join(f"{digest(name)}  {name}\n" for name in names)
    listing += f"{digest('c.json')}  link.json\n"
    plan = plan_of(compose(server="vllm", weights=folder, **LOCAL), "node.yaml")
    assert plan.servers[0].weights_files == listing
    assert plan.config.models[0].weights_sha256 == digest(listing)


def test_a_second_model_joins_an_earlier_file(compose, tmp_path):
    (tmp_path / "node.yaml").write_bytes(compose("--gpu", "--tune=parallel=4", **LOCAL, **DIGEST))
    options = {"keep_models": tmp_path / "node.yaml", **LOCAL, **DIGEST}
    ollama = {"server": "ollama", "model": "b:1b", "weights_url": "https://m.example/manifests/1b"}
    written = compose("--tune=OLLAMA_NUM_PARALLEL=2", **options | ollama)
    plan = plan_of(written, "node.yaml")
    assert [model.name for model in plan.config.models] == ["smol:135m", "b:1b"]
    assert [s.tuning for s in plan.servers] == [{"--parallel": "4"}, {"OLLAMA_NUM_PARALLEL": "2"}]
    assert [model.parallel for model in plan.config.models] == [4, 2]
    assert plan.config.hardware.gpu
    with pytest.raises(ConfigError, match="same name"):
        compose(**options)


def test_each_gpu_is_named_and_stays_so_in_a_later_file(compose, tmp_path):
    (tmp_path / "node.yaml").write_bytes(compose("--gpu", gpu_count=2, **LOCAL, **DIGEST))
    later = compose(keep_models=tmp_path / "node.yaml", model="b", **LOCAL, **DIGEST)
    names = "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia0", "nvidia1"
    for service in ("model-1", "model-2"):
        assert read(later)["services"][service]["devices"] == [f"/dev/{n}:/dev/{n}" for n in names]


def test_a_model_that_is_split_gets_a_gpu_for_each_part(compose, tmp_path):
    (tmp_path / "model.safetensors").touch()
    options = {"server": "vllm", "weights": tmp_path, "tune": "tensor-parallel-size=4", **LOCAL}
    assert plan_of(compose("--gpu", **options), "node.yaml").gpu_count == 4
    with pytest.raises(ConfigError, match="the node has 2 GPU"):
        compose("--gpu", gpu_count=2, **options)


def test_an_edited_file_is_refused_until_it_is_rewritten(compose, tmp_path):
    clean, path = compose(**LOCAL, **DIGEST), tmp_path / "node.yaml"
    path.write_bytes(b"\xef\xbb\xbf# Ours.\r\n" + clean.replace(b"\n", b"\r\n"))
    assert "--rewrite" in str(CliRunner().invoke(app, ["check-compose", str(path)]).exception)
    assert CliRunner().invoke(app, ["check-compose", "--rewrite", str(path)]).stdout_bytes == clean


def test_a_remote_backend_has_a_gpu_unless_told_otherwise(compose, tmp_path):
    path = data_path("attestation/secretvm/registry_tdx.csv")
    (tmp_path / "backend.yaml").write_bytes(saved := backend_compose().replace(b"\n", b"\r\n"))
    remote = DIGEST | {
        "backend_url": "https://backend.example:21434",
        "backend_compose": tmp_path / "backend.yaml",
        "backend_registry": path,
    }
    registry = registries.parse(path.read_bytes(), "tdx.csv")
    release = release_of(
        compose(**remote), "x", registry, name="a", source_commit=COMMIT, expires=1
    )
    backend = release.models[0].backend
    assert (backend.gpu, backend.pins_weights, release.gpu) == (True, False, False)
    assert backend.compose_sha256 == digest(saved.decode())
    assert {image.template_name for image in backend.images} == {"4xlarge_256GB_gpu"}
    assert release.containers == (GATEWAY_IMAGE,)
    with pytest.raises(ConfigError, match="only if the release attests them"):
        compose("--no-gpu", **remote)
    (tmp_path / "backend.yaml").write_bytes(backend_compose(gpu=False))
    assert not plan_of(compose("--no-gpu", **remote), "x").config.models[0].backend.gpu
    with pytest.raises(ConfigError, match="snp_floor"):
        compose(backend_platform="sev-snp", **remote)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"gateway_image": "gateway:latest"}, "--gateway-image 'gateway:latest': .* its digest"),
        ({"server_image": ""}, "--server-image '': .* its digest"),
        ({"weights_sha256": "abc"}, "weights_sha256"),
        ({"weights": "smol.gguf"}, "give --weights or --weights-sha256"),
        ({"server": "vllm"}, "a local vLLM needs --weights"),
        ({"server": "ollama"}, "must end in /manifests/TAG"),
        ({"tune": "slots"}, "may be given only ctx-size"),
        ({"tune": "ctx-size"}, "takes a value"),
        ({"tune": "embeddings=1"}, "takes no value"),
        ({"backend_url": "https://backend.example"}, "do not mix"),
        ({"log_url": "http://log.example"}, "https://"),
        ({"model": "${HOME}"}, "unmeasured"),
        ({"model": "two words"}, "name"),
        ({"model": "2027-01-02"}, "parsers differ on whether `2027-01-02` is text"),
        ({"weights_url": f"https://models.example/{'a' * 80}:"}, "SecretVM would rewrite"),
        ({"gpu_count": 2}, "needs --gpu"),
    ],
)
def test_what_could_not_be_released_is_not_written(compose, options, reason):
    with pytest.raises(ConfigError, match=reason):
        compose(**LOCAL | DIGEST | options)


def test_weights_of_the_wrong_kind_are_named(compose, tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        compose(weights=tmp_path / "pointer.gguf", **LOCAL)
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ConfigError, match="must be the GGUF file"):
        compose(weights=tmp_path / "pointer.gguf", **LOCAL)
    with pytest.raises(ConfigError, match="must be the model's folder"):
        compose(server="vllm", weights=tmp_path / "pointer.gguf", **LOCAL)


def test_a_linked_folder_is_part_of_the_weights(tmp_path):
    for name in ("model/config.json", "elsewhere/config.json"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("{}")
    (tmp_path / "model/pooling").symlink_to(tmp_path / "elsewhere")
    _, listing = weights_digest("vllm", tmp_path / "model")
    assert listing.split()[1::2] == ["config.json", "pooling/config.json"]


def test_a_backends_file_says_how_many_prompts_it_runs_at_once():
    text = b"services:\n  a: {image: x}\n  b: {command: [serve, --max-num-seqs, '64']}\n"
    found = [backend_parallel(Document(text, "b.yaml"), each) for each in ("vllm", "ollama")]
    assert found == [64, None]
